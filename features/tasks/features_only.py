"""Media without a target: features are extracted, and nothing is trained."""

from reelcache.features.tables.table import ANSWER_COLUMNS, Table
from reelcache.features.tasks.interface import Target, Task


class FeaturesOnly(Task):
    name = "media"
    description = "media without questions or labels"
    has_text = False
    target = None
    answer_columns = ()

    def recognises(self, table: Table) -> bool:
        return table.columns.keys().isdisjoint({"video2", "choices", *ANSWER_COLUMNS})

    def read(self, table: Table) -> list[Target]:
        return [Target()] * len(table.records)
