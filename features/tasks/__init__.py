"""What is asked of a model, and how its answers are scored. Each task has one file."""

from reelcache.features.tasks.choices import Choices
from reelcache.features.tasks.classification import Classification
from reelcache.features.tasks.features_only import FeaturesOnly
from reelcache.features.tasks.interface import Task
from reelcache.features.tasks.open_answer import OpenAnswer
from reelcache.features.tasks.pairs import Pairs

# A table's task is the first that recognises it.
TASKS: dict[str, Task] = {
    task.name: task for task in (Pairs(), Choices(), OpenAnswer(), Classification(), FeaturesOnly())
}
