"""Accuracy as each dataset defines it, and its sampling error."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.datasets.interface import Unit
from reelcache.features.tasks.interface import Predictions

_RESAMPLES = 2000


def score_predictions(
    kind: Kind, questions: Iterable[Question], predictions: Predictions, classes: Sequence[str] = ()
) -> dict[str, Any]:
    """Accuracy in percent over the labelled questions, overall and by group."""
    labelled = _labelled(list(questions), [predictions])
    right: Counter[str | None] = Counter()
    total: Counter[str | None] = Counter()
    for unit in dataset_kind(kind).units(labelled):
        is_right = unit.is_right(predictions)
        for group in (*unit.groups, None) if unit.overall else unit.groups:
            right[group] += is_right
            total[group] += 1
    if not total[None]:
        raise UsageError("No question can be scored: each answer needs its reason beside it.")
    usual = [group for group in dataset_kind(kind).group_order if group in total]
    groups = usual + sorted(group for group in total if group and group not in usual)
    return {
        "accuracy": round(100 * right[None] / total[None], 2),
        "count": len(labelled),
        "groups": {group: round(100 * right[group] / total[group], 2) for group in groups},
        "counts": {group: total[group] for group in groups},
        **task_of(kind).figures(labelled, predictions, classes),
    }


def bootstrap_interval(
    kind: Kind,
    questions: Iterable[Question],
    predictions: Predictions | Sequence[Predictions],
    baseline: Predictions | Sequence[Predictions] | None = None,
    *,
    group: str | None = None,
) -> tuple[float, float]:
    """The 95% interval of the accuracy, or of its lead in points over `baseline`.

    Questions on one video, object pair or group are not independent, so those are resampled whole.
    Several predictions, as from several seeds, are averaged.
    """
    runs, baseline_runs = _as_runs(predictions), _as_runs(baseline or [])
    every_unit = dataset_kind(kind).units(_labelled(list(questions), [*runs, *baseline_runs]))
    units = [unit for unit in every_unit if (group in unit.groups if group else unit.overall)]
    if not units:
        known = {name for unit in every_unit for name in unit.groups}
        raise unknown("question group", str(group), known)
    points_U = _points(units, runs) - (_points(units, baseline_runs) if baseline_runs else 0)

    # Clusters are numbered in sorted order, so that the order of the rows changes nothing.
    names = [_cluster(unit.questions[0]) for unit in units]
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    if len(numbers) == 1:  # every resample would be the same, and the interval a point
        return (-100.0 if baseline_runs else 0.0), 100.0
    cluster_U = np.array([numbers[name] for name in names])
    points_K, sizes_K = np.bincount(cluster_U, points_U), np.bincount(cluster_U)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(numbers), size=len(numbers)) for _ in range(_RESAMPLES))
    means = [points_K[drawn_K].sum() / sizes_K[drawn_K].sum() for drawn_K in draws]
    low, high = np.percentile(means, [2.5, 97.5])
    return round(float(low), 2), round(float(high), 2)


def _cluster(question: Question) -> str:
    files = sorted(id.partition("#t=")[0] for id in question.media)
    return f"\n{question.group}" if question.group else "\n".join(files)


def _as_runs(predictions: Predictions | Sequence[Predictions]) -> Sequence[Predictions]:
    return [predictions] if isinstance(predictions, Mapping) else predictions


def _points(units: Sequence[Unit], runs: Sequence[Predictions]) -> Array:
    right_RU = np.array([[unit.is_right(run) for unit in units] for run in runs])
    points_U: Array = 100 * right_RU.mean(axis=0)
    return points_U


def _labelled(questions: Sequence[Question], runs: Iterable[Predictions]) -> list[Question]:
    """The questions that have a label, once it is sure that every run answers just these."""
    labelled = [question for question in questions if question.answer is not None]
    if not labelled:
        raise UsageError("None of these questions has a label, so there is nothing to score.")
    ids = {question.id for question in questions}
    for predictions in runs:
        if strays := [id for id in predictions if id not in ids]:
            raise UsageError(
                f"{len(strays):,} predictions are for unknown questions: {some(strays)}. "
                f"The questions have ids such as {questions[0].id}."
            )
        if missing := [question.id for question in labelled if question.id not in predictions]:
            raise UsageError(
                f"Predictions are missing for {len(missing):,} of {len(labelled):,} questions: "
                f"{some(missing)}. A score needs all of them."
            )
    return labelled
