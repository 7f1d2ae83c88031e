"""The tasks, and the columns of a table that state each."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from reelcache.features.annotations import Question
from reelcache.features.common.documents import loose
from reelcache.features.common.errors import UsageError, some
from reelcache.features.tables.answers import read_answers, read_labels, repeated_answer_notes
from reelcache.features.tables.table import ANSWER_COLUMNS, Table
from reelcache.features.tasks.interface import OUTSIDE, Figures, Predictions, Target, Task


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
    ) -> Figures:
        return {"unseen_answers": sum(question.answer == OUTSIDE for question in questions)}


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
    ) -> Figures:
        """The confusion matrix has a row for each true class and a column for each predicted."""
        counts = Counter(question.label for question in questions)
        pairs = Counter((q.label, classes[predictions[q.id]]) for q in questions)
        figures: Figures = {
            "classes": {c: round(100 * pairs[c, c] / counts[c], 2) for c in sorted(counts)},
            "class_counts": dict(sorted(counts.items())),
        }
        labels = sorted({*classes, *counts})
        if len(labels) <= _MAX_CONFUSION_CLASSES:
            matrix = [[pairs.get((true, said), 0) for said in labels] for true in labels]
            figures["confusion"] = {"labels": labels, "counts": matrix}
        return figures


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
