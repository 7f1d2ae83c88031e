"""Questions with the scores that a model gave them. Imports without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.features.tasks.predictions import write_predictions

MOST_KEPT, BEST_KEPT = 100, 10  # of over a hundred scores, a file keeps the ten best


def candidate_count(question: Question) -> int:
    return len(question.choices or question.media)


def valid_candidates(questions: Sequence[Question]) -> Array:
    """(N, K), False where a question has fewer than K candidates."""
    counts_N = np.array([candidate_count(question) for question in questions])
    valid_NK: Array = np.arange(counts_N.max()) < counts_N[:, None]
    return valid_NK


@dataclass(frozen=True)
class Scored:
    kind: Kind
    questions: Sequence[Question]
    outputs: Mapping[str, Array]  # each (N, K): "scores", and whatever else the network keeps
    classes: Sequence[str] = ()

    def candidates(self, question: Question) -> Sequence[str]:
        return self.classes or question.choices or question.media

    @cached_property
    def scores(self) -> Array:
        """(N, K), with minus infinity for padding."""
        if self.classes:
            return self.outputs["scores"]
        return np.where(valid_candidates(self.questions), self.outputs["scores"], -np.inf)

    @cached_property
    def predictions(self) -> dict[str, int]:
        ids = (question.id for question in self.questions)
        return dict(zip(ids, self.scores.argmax(1).tolist(), strict=True))

    @cached_property
    def correct(self) -> Array:
        return np.array([self.predictions[q.id] == q.answer for q in self.questions])

    @property
    def is_labelled(self) -> bool:
        return any(question.answer is not None for question in self.questions)

    def accuracy(self, group: str | None = None) -> float:
        """In percent, by the dataset's own metric."""
        figures = self._figures()
        return float(figures["groups"][group] if group else figures["accuracy"])

    def interval(self, group: str | None = None) -> list[float]:
        return list(bootstrap_interval(self.kind, self.questions, self.predictions, group=group))

    def summary(self) -> dict[str, Any]:
        if not self.is_labelled:
            return {"accuracy": None, "count": 0, "groups": {}, "unlabelled": len(self.questions)}
        return {**self._figures(), "interval": self.interval()}

    def _figures(self) -> dict[str, Any]:
        return score_predictions(self.kind, self.questions, self.predictions, self.classes)

    def write_predictions(self, folder: Path, split: str) -> list[Path]:
        rows = dict(zip(self.predictions, self.outputs["scores"], strict=True))
        return write_predictions(self.kind, self.questions, rows, folder, split, self.classes)

    def by_output(self, name: str) -> "Scored":
        """As if that output were the scores."""
        return replace(self, outputs={"scores": self.outputs[name]})

    def take(self, rows: Sequence[int]) -> "Scored":
        questions = [self.questions[row] for row in rows]
        width = max(len(self.candidates(question)) for question in questions)
        outputs = {name: values[list(rows), :width] for name, values in self.outputs.items()}
        return replace(self, questions=questions, outputs=outputs)

    def worst_mistakes(self, count: int) -> list[int]:
        """The rows whose wrong answer leads the right one by most."""
        leads = {
            row: self.scores[row].max() - self.scores[row, question.answer]
            for row, question in enumerate(self.questions)
            if question.answer is not None and question.answer >= 0 and not self.correct[row]
        }
        return sorted(leads, key=lambda row: -leads[row])[:count]

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "questions": [question._asdict() for question in self.questions],
            "outputs": {name: _packed(values) for name, values in self.outputs.items()},
            "classes": list(self.classes),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        questions = [
            Question(**{**row, "media": tuple(row["media"]), "choices": tuple(row["choices"])})
            for row in document["questions"]
        ]
        classes = tuple(document.get("classes", ()))
        outputs = {
            name: _unpacked(rows, len(classes)) for name, rows in document["outputs"].items()
        }
        return cls(document["kind"], questions, outputs, classes)


def joined(parts: Sequence[Scored]) -> Scored:
    width = max(part.scores.shape[1] for part in parts)
    outputs = {
        name: np.concatenate(
            [np.pad(p.outputs[name], ((0, 0), (0, width - p.scores.shape[1]))) for p in parts]
        )
        for name in parts[0].outputs
    }
    return replace(parts[0], questions=[q for p in parts for q in p.questions], outputs=outputs)


def _packed(values_NK: Array) -> Any:
    """The others get one value, which leaves the best their probabilities."""
    if values_NK.shape[1] <= MOST_KEPT:
        return values_NK.tolist()
    rows = []
    for values_K in values_NK:
        # With the answer, however many tie with it.
        best = np.union1d(np.argpartition(values_K, -BEST_KEPT)[-BEST_KEPT:], values_K.argmax())
        others = np.delete(values_K, best)
        rest = others.max() + np.log(np.exp(others - others.max()).mean())
        rows.append({"at": best.tolist(), "values": values_K[best].tolist(), "rest": float(rest)})
    return rows


def _unpacked(rows: Sequence[Any], width: int) -> Array:
    if isinstance(rows[0], list):
        return np.array(rows, float)
    values_NK = np.empty((len(rows), width), np.float32)
    for values_K, row in zip(values_NK, rows, strict=True):
        values_K[:] = row["rest"]
        values_K[row["at"]] = row["values"]
    return values_NK


def paired_gain(
    runs: Sequence[Scored], baselines: Sequence[Scored], group: str | None = None
) -> dict[str, Any]:
    """The lead in points over the baseline, with its 95% interval. Seeds are averaged."""
    kind, questions = runs[0].kind, runs[0].questions
    answers = {question.id: question.answer for question in questions}
    for other in (*runs, *baselines):
        if {question.id: question.answer for question in other.questions} != answers:
            raise UsageError("These runs were scored on different questions and cannot be paired.")
    ours, theirs = ([scored.predictions for scored in side] for side in (runs, baselines))
    means = [np.mean([scored.accuracy(group) for scored in side]) for side in (runs, baselines)]
    return {
        "points": round(float(means[0] - means[1]), 2),
        "interval": list(bootstrap_interval(kind, questions, ours, theirs, group=group)),
    }
