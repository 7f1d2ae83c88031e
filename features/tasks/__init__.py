"""What is asked of a model, and how its answers are scored."""

from collections.abc import Mapping
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.tables.table import Table
from reelcache.features.tasks.builtin import (
    Choices,
    Classification,
    FeaturesOnly,
    Labels,
    Number,
    OpenAnswer,
    Pairs,
)
from reelcache.features.tasks.interface import Task
from reelcache.features.tasks.measures import Metric

TASKS: dict[str, Task] = {
    kind.name: kind()
    for kind in (Pairs, Choices, OpenAnswer, Classification, Labels, Number, FeaturesOnly)
}


def metric_of(result: Mapping[str, Any]) -> Metric:
    """The one whose value these figures hold."""
    return next(task.metric for task in TASKS.values() if task.metric.name in result)


def task_of_table(table: Table) -> Task:
    """The first task that recognises the columns."""
    for task in TASKS.values():
        if task.recognises(table):
            return task
    raise UsageError(
        f"{table.path} has answers, choices or pairs, but no question column. Name it with "
        "--column question=HEADING. For classes without questions, use --column label=HEADING."
    )
