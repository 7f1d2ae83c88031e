"""Predictions scored as each dataset defines it, and the sampling error of that figure."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

from reelcache.features.annotations import Kind, Media, Question
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.datasets.splitting import split_groups
from reelcache.features.tasks.interface import Figures
from reelcache.features.tasks.measures import Dependence, Predictions, Units

# By question id, what splits keep on one side: any group, then each video's bytes.
SplitGroups: TypeAlias = Mapping[str, Sequence[str]]


def score_predictions(
    kind: Kind, questions: Iterable[Question], predictions: Predictions, classes: Sequence[str] = ()
) -> Figures:
    """The task's metric over the labelled questions, overall and by group."""
    task, labelled = task_of(kind), _labelled(list(questions), [predictions])
    units = units_by_group(kind, labelled)
    values = {
        name: task.metric.rounded(task.metric.value(own, predictions, classes))
        for name, own in units.items()
    }
    usual = [group for group in dataset_kind(kind).group_order if group in units]
    groups = usual + sorted(group for group in units if group and group not in usual)
    return {
        **cast(Figures, {task.metric.name: values[None]}),
        "count": len(labelled),
        "groups": {group: values[group] for group in groups},
        "counts": {group: len(units[group]) for group in groups},
        **task.figures(labelled, predictions, classes),
    }


def bootstrap_interval(
    kind: Kind,
    questions: Iterable[Question],
    predictions: Predictions | Sequence[Predictions],
    baseline: Predictions | Sequence[Predictions] | None = None,
    *,
    group: str | None = None,
    together: SplitGroups | None = None,
    classes: Sequence[str] = (),
) -> tuple[float, float]:
    """The 95% interval of the metric, or of its lead over `baseline`.

    What a split keeps together is resampled whole. Without `together`, videos are told apart
    by name. Several predictions, as from several seeds, are averaged.
    """
    runs, baselines = _as_runs(predictions), _as_runs(baseline or [])
    by_group = units_by_group(kind, _labelled(list(questions), [*runs, *baselines]))
    if group not in by_group:
        raise unknown("question group", str(group), filter(None, by_group))
    dependence = _dependence([unit[0] for unit in by_group[group]], together)
    metric = task_of(kind).metric
    low, high = metric.interval(by_group[group], dependence, runs, baselines, classes)
    return metric.rounded(low), metric.rounded(high)


def units_by_group(kind: Kind, labelled: Sequence[Question]) -> dict[str | None, Units]:
    """Under None are those that count overall."""
    found = defaultdict(list)
    for unit in dataset_kind(kind).units(labelled):
        for group in (*unit.groups, None) if unit.overall else unit.groups:
            found[group].append(unit.questions)
    if None not in found:
        raise UsageError("No question can be scored: each answer needs its reason beside it.")
    return dict(found)


def _dependence(questions: Sequence[Question], together: SplitGroups | None) -> Dependence:
    """Pairs would all chain into one group, so an object that they share does not tie them."""
    ties: list[tuple[Hashable, ...]] = []
    objects = []
    for question in questions:
        keys = together[question.id] if together else _by_name(question)
        videos = keys[-len(question.media) :]
        ties.append((*keys[: -len(videos)], frozenset(videos)))
        objects += [videos] * (len(videos) > 1)
    return Dependence.of(ties, objects)


def _by_name(question: Question) -> Sequence[str]:
    media = {id: Media(id, id.partition("#t=")[0]) for id in question.media}
    return split_groups(question, media, {})


def _as_runs(predictions: Predictions | Sequence[Predictions]) -> Sequence[Predictions]:
    return [predictions] if isinstance(predictions, Mapping) else predictions


def _labelled(questions: Sequence[Question], runs: Iterable[Predictions]) -> list[Question]:
    """The questions that have a label, once it is sure that every run answers just these."""
    labelled = [question for question in questions if question.is_labelled]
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
