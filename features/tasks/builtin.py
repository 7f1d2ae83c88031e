"""The tasks, and the columns of a table that state each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.annotations import Question
from reelcache.features.common.documents import loose
from reelcache.features.common.errors import some
from reelcache.features.common.rows import Array
from reelcache.features.tables.answers import (
    read_answers,
    read_label_sets,
    read_labels,
    read_targets,
    repeated_answer_notes,
)
from reelcache.features.tables.table import ANSWER_COLUMNS, Table
from reelcache.features.tasks.interface import OUTSIDE, Answer, Figures, Predictions, Target, Task
from reelcache.features.tasks.measures import (
    MeanAbsoluteError,
    MeanAveragePrecision,
    multi_hot,
    precision_points,
)

if TYPE_CHECKING:
    from torch import Tensor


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
        recalls = [100 * pairs[name, name] / count for name, count in counts.items()]
        figures: Figures = {
            "balanced_accuracy": round(float(np.mean(recalls)), 2),
            "classes": {c: round(100 * pairs[c, c] / counts[c], 2) for c in sorted(counts)},
            "class_counts": dict(sorted(counts.items())),
        }
        labels = sorted({*classes, *counts})
        if len(labels) <= _MAX_CONFUSION_CLASSES:
            matrix = [[pairs.get((true, said), 0) for said in labels] for true in labels]
            figures["confusion"] = {"labels": labels, "counts": matrix}
        return figures


class _Graded(Task):
    """Each score has a target of its own, so targets are floats (N, K)."""

    like = "media"
    has_text = False
    target = "class"
    is_exclusive = False

    def recognises(self, table: Table) -> bool:
        return self.answer_columns[0] in table.columns and "video2" not in table.columns

    def can_judge(self, fitted: Array, held: Array) -> Array:
        return np.ones(len(held), bool)


class Labels(_Graded):
    """A score is the logit of one label, and a prediction the probabilities of all."""

    name = "labels"
    description = "videos or sounds with several labels each"
    answer_columns = ("labels",)
    metric: MeanAveragePrecision = MeanAveragePrecision()

    def read(self, table: Table) -> list[Target]:
        return [Target(labels=labels) for labels in read_label_sets(table)]

    def classes(self, training: Iterable[Question]) -> tuple[str, ...]:
        return tuple(sorted({name for question in training for name in question.labels or ()}))

    def targets(self, questions: Sequence[Question], classes: Sequence[str]) -> Array:
        return multi_hot(questions, classes).astype(np.float32)

    def loss(self, scores_BK: "Tensor", valid_BK: "Tensor", targets: "Tensor") -> "Tensor":
        """The binary cross-entropy, summed over the labels."""
        scores_BK = scores_BK.float()
        return (scores_BK.logaddexp(scores_BK.new_zeros(())) - targets * scores_BK).sum(1)

    def decide(self, scores_NK: Array, classes: Sequence[str] = ()) -> list[Any]:
        return list(self.probabilities(scores_NK))

    def probabilities(self, scores_NK: Array) -> Array:
        p_NK: Array = scipy.special.expit(scores_NK.astype(float))
        return p_NK

    def merit(self, scores_NK: Array, targets: Array, classes: Sequence[str]) -> float:
        return self.metric.rounded(precision_points(scores_NK, targets > 0).mean())

    def errors(self, scores_NK: Array, targets: Array) -> Array:
        errors_N: Array = np.where(targets, -scores_NK, scores_NK).max(1)
        return errors_N

    def truth(self, question: Question) -> Any:
        return list(question.labels or ())

    def answer(self, scores_K: Array, names: Sequence[str]) -> Answer:
        return {
            "prediction": [name for name, score in zip(names, scores_K, strict=True) if score > 0],
            "choices": list(names),
            # Fixed decimals would tie all the items of a rare label.
            "probabilities": [float(f"{p:.9g}") for p in self.probabilities(scores_K)],
        }

    def text(self, prediction: Any) -> Any:
        return ";".join(prediction)

    def guesses(
        self, training: Sequence[Question], asked: Sequence[Question]
    ) -> dict[str, Predictions]:
        """None: an answer that is the same for all items ranks them no better than chance."""
        return {}

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> Figures:
        names, said_NK, has_NK = self.metric.table([[q] for q in questions], predictions, classes)
        return {
            "classes": {
                n: self.merit(said_NK[:, [k]], has_NK[:, [k]], ()) for k, n in enumerate(names)
            },
            "class_counts": dict(zip(names, has_NK.sum(0).tolist(), strict=True)),
        }


class Number(_Graded):
    """The one score is the standardised number z, so that any unit trains alike.

    Its class is named by the line that undoes this, such as "3.5 + 1.2 z".
    """

    name = "number"
    description = "videos or sounds with a number each"
    answer_columns = ("target",)
    has_names = False
    metric = MeanAbsoluteError()

    def read(self, table: Table) -> list[Target]:
        return [Target(target=target) for target in read_targets(table)]

    def classes(self, training: Iterable[Question]) -> tuple[str, ...]:
        values = [question.target for question in training if question.target is not None]
        return (f"{np.mean(values):.12g} + {np.std(values):.6g} z",) if len({*values}) > 1 else ()

    def targets(self, questions: Sequence[Question], classes: Sequence[str]) -> Array:
        mean, deviation = self._line(classes)
        values_N1 = np.array([[mean if q.target is None else q.target] for q in questions])
        return np.asarray((values_N1 - mean) / deviation, np.float32)

    def loss(self, scores_BK: "Tensor", valid_BK: "Tensor", targets: "Tensor") -> "Tensor":
        """Pseudo-Huber: half the square of a small error, and the size of an outlier's."""
        return (((scores_BK.float() - targets).square() + 1).sqrt() - 1).sum(1)

    def decide(self, scores_NK: Array, classes: Sequence[str] = ()) -> list[Any]:
        mean, deviation = self._line(classes)
        return [mean + deviation * z for z in scores_NK[:, 0].tolist()]

    def merit(self, scores_NK: Array, targets: Array, classes: Sequence[str]) -> float:
        return -self.metric.rounded(self._line(classes)[1] * np.abs(scores_NK - targets).mean())

    def errors(self, scores_NK: Array, targets: Array) -> Array:
        """A prediction counts as right within half a deviation of the training numbers."""
        errors_N: Array = np.abs(scores_NK - targets)[:, 0] - 0.5
        return errors_N

    def truth(self, question: Question) -> Any:
        return question.target

    def answer(self, scores_K: Array, names: Sequence[str]) -> Answer:
        places = 6 - int(np.log10(self._line(names)[1]))
        return {"prediction": round(self.decide(scores_K[None], names)[0], places)}

    def realigned(self, scores_NK: Array, own: Sequence[str], classes: Sequence[str]) -> Array:
        mean, deviation = self._line(classes)
        return np.array([[(x - mean) / deviation] for x in self.decide(scores_NK, own)])

    def guesses(
        self, training: Sequence[Question], asked: Sequence[Question]
    ) -> dict[str, Predictions]:
        """No other constant has a smaller absolute error in training."""
        median = float(np.median([q.target for q in training if q.target is not None]))
        return {"median": {question.id: median for question in asked}}

    def _line(self, classes: Sequence[str]) -> tuple[float, float]:
        mean, _, deviation, _ = classes[0].split()
        return float(mean), float(deviation)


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
