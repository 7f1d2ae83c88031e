"""Open answers: `video`, `question` and `answer`, scored by exact match."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, some
from reelcache.features.tables.answers import read_labels
from reelcache.features.tables.table import Table
from reelcache.features.tasks.interface import OUTSIDE, Predictions, Target, Task

_NUMBERING = re.compile(r"\d+$|[ _][a-jA-J]$|(?<=[a-z])[A-J]$")


class OpenAnswer(Task):
    name = "open"
    description = "questions with open answers"
    like = "choices"
    target = "class"
    answer_columns = ("answer", "answertext")

    def recognises(self, table: Table) -> bool:
        return "question" in table.columns

    def read(self, table: Table) -> list[Target]:
        labels = read_labels(table, "answertext" if "answertext" in table.columns else "answer")
        stems = Counter(_NUMBERING.sub("", title) for title in table.unused())
        series = [title for title in table.unused() if stems[_NUMBERING.sub("", title)] > 1]
        if series and all(len(label) < 2 for label in labels):
            raise UsageError(
                f"{table.path}: the answers look like positions among {some(series)}. Name those "
                f"as the choices, with --column a0={series[0]} --column a1={series[1]} and so on."
            )
        return [Target(label=label) for label in labels]

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> dict[str, Any]:
        return {"unseen_answers": sum(question.answer == OUTSIDE for question in questions)}
