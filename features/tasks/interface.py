"""What a task is: the columns that state it, its target and its figures."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from reelcache.features.annotations import Question
from reelcache.features.tables.table import ANSWER_COLUMNS, Table

Predictions: TypeAlias = Mapping[str, int]  # by question id

OUTSIDE = -1  # the answer of a question whose label is no class, so that every prediction is wrong


class Target(NamedTuple):
    """The fields of a `Question` that its task reads from a table's row."""

    choices: tuple[str, ...] = ()
    answer: int | None = None
    label: str = ""


class Task:
    name: str  # also the stored kind of one's own table
    description: str
    like: str = ""  # a task whose stages in a recipe this one takes too
    videos = 1  # a question
    has_text = True
    answer_columns: tuple[str, ...] = ANSWER_COLUMNS  # a labelled table has one of them
    target: Literal["choice", "video", "class"] | None  # what `Question.answer` indexes

    def recognises(self, table: Table) -> bool:
        raise NotImplementedError

    def read(self, table: Table) -> list[Target]:
        """One for each record."""
        raise NotImplementedError

    def notes(self, table: Table, targets: Sequence[Target]) -> list[str]:
        """What the user should hear of what was read."""
        return []

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> dict[str, Any]:
        """What to report of the labelled questions beside their accuracy."""
        return {}

    def classes(self, training: Iterable[Question]) -> tuple[str, ...]:
        """What a model chooses among, if questions do not bring their own candidates."""
        return tuple(sorted({question.label for question in training} - {""}))

    def numbered(self, questions: Iterable[Question], classes: Sequence[str]) -> list[Question]:
        """The questions, with each label's place among the classes as its answer."""
        places = {name: place for place, name in enumerate(classes)}
        return [
            q._replace(answer=places.get(q.label, OUTSIDE)) if q.label else q for q in questions
        ]
