"""Questions with the scores that a model gave them. Imports without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.tasks.interface import Figures, Predictions
from reelcache.features.tasks.metrics import (
    SplitGroups,
    bootstrap_interval,
    score_predictions,
    units_by_group,
)
from reelcache.features.tasks.predictions import write_predictions

MOST_KEPT, BEST_KEPT = 100, 10  # of over a hundred scores, a file keeps the ten best


class Estimate(TypedDict):
    accuracy: float
    interval: list[float]


class Gain(TypedDict):
    points: float
    interval: list[float]  # paired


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
    split_groups: SplitGroups | None = None  # for intervals; runs before version 0.3 kept none

    def candidates(self, question: Question) -> Sequence[str]:
        return self.classes or question.choices or question.media

    @cached_property
    def scores(self) -> Array:
        """(N, K), with minus infinity for padding."""
        if self.classes:
            return self.outputs["scores"]
        return np.where(valid_candidates(self.questions), self.outputs["scores"], -np.inf)

    @cached_property
    def predictions(self) -> dict[str, Any]:
        ids = (question.id for question in self.questions)
        return dict(zip(ids, task_of(self.kind).decide(self.scores), strict=True))

    @property
    def probabilities(self) -> Array:
        return task_of(self.kind).probabilities(self.scores)

    @cached_property
    def correct(self) -> Array:
        return np.array([self.predictions[q.id] == q.answer for q in self.questions])

    @property
    def is_labelled(self) -> bool:
        return any(question.is_labelled for question in self.questions)

    def accuracy(self, group: str | None = None) -> float:
        """Or whatever the task's metric is, by the dataset's own rules."""
        units = units_by_group(self.kind, [q for q in self.questions if q.is_labelled])[group]
        return round(task_of(self.kind).metric.value(units, self.predictions), 2)

    def interval(self, group: str | None = None) -> list[float]:
        return interval_over([self], group=group)

    def figures(self) -> Figures:
        if not self.is_labelled:
            return {"accuracy": None, "count": 0, "groups": {}, "unlabelled": len(self.questions)}
        figures = score_predictions(self.kind, self.questions, self.predictions, self.classes)
        return {**figures, "interval": self.interval()}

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
            "split_groups": self.split_groups,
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
        return cls(document["kind"], questions, outputs, classes, document.get("split_groups"))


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


def interval_over(
    seeds: Sequence[Scored], baselines: Sequence[Predictions] = (), group: str | None = None
) -> list[float]:
    """Of the mean over the seeds, or of its lead over any `baselines`."""
    first, ours = seeds[0], [scored.predictions for scored in seeds]
    found = bootstrap_interval(
        first.kind, first.questions, ours, baselines, group=group, together=first.split_groups
    )
    return list(found)


def estimate(seeds: Sequence[Scored]) -> Estimate:
    mean = float(np.mean([scored.accuracy() for scored in seeds]))
    return {"accuracy": round(mean, 2), "interval": interval_over(seeds)}


def paired_gain(
    runs: Sequence[Scored], baselines: Sequence[Scored], group: str | None = None
) -> Gain:
    """The lead over the baseline. Seeds are averaged."""
    answers = {question.id: question.answer for question in runs[0].questions}
    for other in (*runs, *baselines):
        if {question.id: question.answer for question in other.questions} != answers:
            raise UsageError("These runs were scored on different questions and cannot be paired.")
    means = [np.mean([scored.accuracy(group) for scored in side]) for side in (runs, baselines)]
    return {
        "points": round(task_of(runs[0].kind).metric.lead(*map(float, means)), 2),
        "interval": interval_over(runs, [scored.predictions for scored in baselines], group),
    }
