"""Media without a target: features are extracted, and nothing is trained."""

from reelcache.features.tasks.interface import Target, Task
from reelcache.features.tasks.table import Table


class FeaturesOnly(Task):
    name = "media"
    description = "media without questions or labels"
    has_text = False
    target = None
    loss = None

    def recognises(self, table: Table) -> bool:
        return True

    def read(self, table: Table) -> list[Target]:
        return [Target()] * len(table.records)
