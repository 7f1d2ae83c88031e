"""Which of two objects fits: `video`, `video2`, `question` and `answer`."""

from reelcache.features.tables.answers import read_answers
from reelcache.features.tables.table import Table
from reelcache.features.tasks.interface import Target, Task


class Pairs(Task):
    name = "pairs"
    description = "questions on two objects"
    videos = 2
    target = "video"

    def recognises(self, table: Table) -> bool:
        return {"video2", "question"} <= table.columns.keys()

    def read(self, table: Table) -> list[Target]:
        for record in table.records:
            if len(record.choices) not in (0, 2):
                raise table.error(record, "a pair's two videos are its choices. Give two or none.")
        return [Target(answer=answer) for answer in read_answers(table)]
