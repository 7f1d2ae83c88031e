"""Open answers: `video`, `question` and `answer`, scored by exact match."""

from collections.abc import Sequence
from typing import Any

from reelcache.features.annotations import Question
from reelcache.features.tasks.interface import OUTSIDE, Predictions, Target, Task
from reelcache.features.tasks.table import Table


class OpenAnswer(Task):
    name = "open"
    description = "questions with open answers"
    like = "choices"
    target = "class"

    def recognises(self, table: Table) -> bool:
        return "question" in table.columns

    def read(self, table: Table) -> list[Target]:
        return [Target(label=record.cells.get("answer", "")) for record in table.records]

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> dict[str, Any]:
        return {"unseen_answers": sum(question.answer == OUTSIDE for question in questions)}
