"""What a task is: the columns that state it, and its target, loss, decision and metric.

Axes: B or N questions, K candidates.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array
from reelcache.features.tables.table import ANSWER_COLUMNS, Table
from reelcache.features.tasks.measures import Accuracy
from reelcache.features.tasks.measures import Predictions as Predictions

if TYPE_CHECKING:
    from torch import Tensor

OUTSIDE = -1  # the answer of a question whose label is no class, so that every prediction is wrong


class Target(NamedTuple):
    """The fields of a `Question` that its task reads from a table's row."""

    choices: tuple[str, ...] = ()
    answer: int | None = None
    label: str = ""


class Confusion(TypedDict):
    labels: list[str]
    counts: list[list[int]]  # a row for each true class, and a column for each predicted


class Figures(TypedDict, total=False):
    """Of some predictions. A group is a type of question."""

    accuracy: float | None  # each metric under its name; None without labels
    interval: list[float]
    count: int
    unlabelled: int
    groups: dict[str, float]
    counts: dict[str, int]
    classes: dict[str, float]
    class_counts: dict[str, int]
    confusion: Confusion
    unseen_answers: int


class Task:
    """As it stands, one candidate is right. A task with another target overrides what differs."""

    name: str  # also the stored kind of one's own table
    description: str
    like: str = ""  # a task whose stages in a recipe this one takes too
    videos = 1  # a question
    has_text = True
    answer_columns: tuple[str, ...] = ANSWER_COLUMNS  # a labelled table has one of them
    target: Literal["choice", "video", "class"] | None  # what `Question.answer` indexes
    metric = Accuracy()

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
    ) -> Figures:
        """What to report of the labelled questions beside their metric."""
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

    def targets(self, questions: Sequence[Question], classes: Sequence[str]) -> Array:
        """What `loss` compares scores with, a row for each numbered question."""
        return np.array([-1 if q.answer is None else q.answer for q in questions], np.int64)

    def loss(self, scores_BK: "Tensor", valid_BK: "Tensor", targets: "Tensor") -> "Tensor":
        """(B,): the cross-entropy. It calls only the tensors' methods, so as to need no import."""
        log_p_BK = scores_BK.float().where(valid_BK, -np.inf).log_softmax(1)
        return -log_p_BK.gather(1, targets[:, None])[:, 0]

    def decide(self, scores_NK: Array) -> list[Any]:
        """Each question's prediction. Padding has the score minus infinity."""
        return list(scores_NK.argmax(1).tolist())

    def probabilities(self, scores_NK: Array) -> Array:
        p_NK: Array = scipy.special.softmax(scores_NK.astype(float), axis=1)
        return p_NK

    def can_judge(self, fitted: Array, held: Array) -> Array:
        """Which of the `held` targets a model could have learned from the `fitted` ones."""
        return np.isin(held, fitted) if self.target == "class" else np.ones(len(held), bool)

    def majority(self, training: Sequence[Question], asked: Sequence[Question]) -> Predictions:
        """The choice whose words were most often right. Ties go to the commonest position."""
        answered = [(q.choices, q.answer) for q in training if q.answer is not None]
        words = Counter(choices[answer] for choices, answer in answered if choices)
        places = Counter(answer for _, answer in answered)
        [(commonest, _)] = places.most_common(1)

        def guess(choices: Sequence[str]) -> int:
            ranks = [(words[choice], places[place]) for place, choice in enumerate(choices)]
            return ranks.index(max(ranks)) if ranks else commonest

        return {question.id: guess(question.choices) for question in asked}
