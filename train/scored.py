"""Questions with the scores that a model gave them. Imports without torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, cast

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.tasks.interface import BEST_KEPT, Answer, Figures, Predictions, Task
from reelcache.features.tasks.metrics import (
    SplitGroups,
    bootstrap_interval,
    score_predictions,
    units_by_group,
)
from reelcache.features.tasks.predictions import write_predictions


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

    @property
    def task(self) -> Task:
        return task_of(self.kind)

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
        return dict(zip(ids, self.task.decide(self.scores, self.classes), strict=True))

    @property
    def probabilities(self) -> Array:
        return self.task.probabilities(self.scores)

    def answers(self) -> list[Answer]:
        rows = zip(self.scores, self.questions, strict=True)
        return [self.task.answer(scores_K, self.candidates(q)) for scores_K, q in rows]

    @cached_property
    def errors(self) -> Array:
        """See `Task.errors`. A question without a label has 0."""
        errors_N = self.task.errors(self.scores, self.task.targets(self.questions, self.classes))
        return np.where([question.is_labelled for question in self.questions], errors_N, 0)

    @property
    def correct(self) -> Array:
        return self.errors < 0

    @property
    def is_labelled(self) -> bool:
        return any(question.is_labelled for question in self.questions)

    def accuracy(self, group: str | None = None) -> float:
        """Or whatever the task's metric is, by the dataset's own rules."""
        units = units_by_group(self.kind, [q for q in self.questions if q.is_labelled])[group]
        metric = self.task.metric
        return metric.rounded(metric.value(units, self.predictions, self.classes))

    def interval(self, group: str | None = None) -> list[float]:
        return interval_over([self], group=group)

    def figures(self) -> Figures:
        if not self.is_labelled:
            nothing = cast(Figures, {self.task.metric.name: None})
            return {**nothing, "count": 0, "groups": {}, "unlabelled": len(self.questions)}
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

    def worst_mistakes(self, count: int | None) -> list[int]:
        """The rows that are most surely wrong."""
        rows_N = np.argsort(-self.errors, kind="stable")[:count]
        return list(rows_N[self.errors[rows_N] > 0].tolist())

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "questions": [question._asdict() for question in self.questions],
            "outputs": {
                name: rows.tolist() if self.task.lists_all(rows.shape[1]) else _packed(rows)
                for name, rows in self.outputs.items()
            },
            "classes": list(self.classes),
            "split_groups": self.split_groups,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        fields: Iterable[dict[str, Any]] = (
            {key: tuple(x) if isinstance(x, list) else x for key, x in row.items()}
            for row in document["questions"]
        )
        questions = [Question(**row) for row in fields]
        classes = tuple(document.get("classes", ()))
        outputs = {
            name: _unpacked(rows, len(classes)) for name, rows in document["outputs"].items()
        }
        return cls(document["kind"], questions, outputs, classes, document.get("split_groups"))


def _packed(values_NK: Array) -> Any:
    """The others get one value, which leaves the best their probabilities."""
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
        first.kind,
        first.questions,
        ours,
        baselines,
        group=group,
        together=first.split_groups,
        classes=first.classes,
    )
    return list(found)


def estimate(seeds: Sequence[Scored]) -> Estimate:
    mean = float(np.mean([scored.accuracy() for scored in seeds]))
    return {"accuracy": round(mean, 2), "interval": interval_over(seeds)}


def paired_gain(
    runs: Sequence[Scored], baselines: Sequence[Scored], group: str | None = None
) -> Gain:
    """The lead over the baseline. Seeds are averaged."""
    task = runs[0].task
    answers = {q.id: (q.answer, q.labels, q.target) for q in runs[0].questions}
    for other in (*runs, *baselines):
        if {q.id: (q.answer, q.labels, q.target) for q in other.questions} != answers or (
            task.has_names and not task.is_exclusive and other.classes != runs[0].classes
        ):
            raise UsageError("These runs were scored on different questions and cannot be paired.")
    means = [np.mean([scored.accuracy(group) for scored in side]) for side in (runs, baselines)]
    return {
        "points": task.metric.rounded(task.metric.lead(*map(float, means))),
        "interval": interval_over(runs, [scored.predictions for scored in baselines], group),
    }
