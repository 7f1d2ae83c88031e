"""Multiple choice: `video`, `question`, choices and `answer`."""

from collections.abc import Sequence

from reelcache.features.tables.answers import read_answers, repeated_answer_notes
from reelcache.features.tables.table import Table
from reelcache.features.tasks.interface import Target, Task


class Choices(Task):
    name = "choices"
    description = "multiple-choice questions on one video"
    target = "choice"

    def recognises(self, table: Table) -> bool:
        return table.has_choices and "question" in table.columns

    def read(self, table: Table) -> list[Target]:
        for record in table.records:
            if len(record.choices) < 2:
                raise table.error(record, "it needs two or more choices.")
        choices = (record.choices for record in table.records)
        return list(map(Target, choices, read_answers(table)))

    def notes(self, table: Table, targets: Sequence[Target]) -> list[str]:
        return repeated_answer_notes(table)
