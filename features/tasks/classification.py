"""Classification: `video` and `label`."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from reelcache.features.annotations import Question
from reelcache.features.common.documents import loose
from reelcache.features.common.errors import some
from reelcache.features.tables.answers import read_labels
from reelcache.features.tables.table import Table
from reelcache.features.tasks.interface import Predictions, Target, Task

_MAX_CONFUSION_CLASSES = 1000  # the matrix grows with their square


class Classification(Task):
    name = "classification"
    description = "labelled videos or sounds"
    like = "media"
    has_text = False
    target = "class"
    answer_columns = ("label",)

    def recognises(self, table: Table) -> bool:
        return "label" in table.columns and "video2" not in table.columns

    def read(self, table: Table) -> list[Target]:
        return [Target(label=label) for label in read_labels(table, "label")]

    def notes(self, table: Table, targets: Sequence[Target]) -> list[str]:
        labels = sorted({target.label for target in targets}, key=lambda name: (loose(name), name))
        twins = [f"{a} and {b}" for a, b in pairwise(labels) if loose(a) == loose(b)]
        note = f"{table.path.name}: labels that differ only in case are two classes: {some(twins)}."
        return [note] * bool(twins)

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> dict[str, Any]:
        """The confusion matrix has a row for each true class and a column for each predicted."""
        counts = Counter(question.label for question in questions)
        pairs = Counter((q.label, classes[predictions[q.id]]) for q in questions)
        figures: dict[str, Any] = {
            "classes": {c: round(100 * pairs[c, c] / counts[c], 2) for c in sorted(counts)},
            "class_counts": dict(sorted(counts.items())),
        }
        labels = sorted({*classes, *counts})
        if len(labels) <= _MAX_CONFUSION_CLASSES:
            matrix = [[pairs.get((true, said), 0) for said in labels] for true in labels]
            figures["confusion"] = {"labels": labels, "counts": matrix}
        return figures
