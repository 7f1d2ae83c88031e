"""A result: a model's figures on a split, beside those of its rivals. Imports without torch."""

import re
import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, cast

from reelcache.features.tasks import metric_of
from reelcache.features.tasks.interface import Predictions
from reelcache.features.tasks.measures import Metric
from reelcache.features.tasks.metrics import units_by_group
from reelcache.train.data.splits import Fold, NearCopies, SplitGroupsOf, labelled
from reelcache.train.runs.folder import Mistake, Overlap, Result, Run, best_epoch, headline, title
from reelcache.train.scored import Scored, interval_over

BASELINES = {
    "chance": "chance",
    "majority": "the majority answer",
    "probe": "the probe",
    "zero-shot": "zero-shot",
    "median": "the training median",
}
_DOUBT = re.compile(r"(does not beat .*|beats .* luck\.)$")
_SAME_FOR_ALL_SEEDS = (
    *("model", "form", "split", "count", "selected_on", "trained_on", "dropped", "baselines"),
    "folds",
)
_AVERAGED = ("groups", "classes", "balanced_accuracy", "by_fold", "alone", "without_cf", "backbone")
_MANY_COPIES = 0.05  # of the reported rows; a few are found in most honest splits too
_EXAMPLES = 10


class Evaluation(NamedTuple):
    """A result, with the answers behind it."""

    result: Result
    scored: Scored
    rivals: Mapping[str, Predictions]  # of other models, by name

    @classmethod
    def of(cls, run: Run) -> "Evaluation":
        return cls(run.result, run.scored(), run.rival_predictions)


@dataclass(frozen=True)
class Evaluator:
    """A fold's `training` are all the rows that its model learned from or chose an epoch on."""

    run: Run
    folds: Sequence[Fold]
    split_groups: SplitGroupsOf
    rivals: Mapping[str, Predictions]
    copies: NearCopies | None

    def figures(self, scored: Scored) -> Result:
        figures = cast(Result, scored.figures())
        if not scored.is_labelled:
            return figures
        figures["baselines"] = baselines(scored, self.folds, self.rivals)
        figures |= _judgement(self.run.names | figures, [scored], self.rivals)
        if len(self.folds) > 1:
            row_of = {question.id: row for row, question in enumerate(scored.questions)}
            parts = {
                name: scored.take([row_of[q.id] for q in held]) for name, _, held in self.folds
            }
            figures["folds"] = len(parts)
            figures["by_fold"] = {name: part.accuracy() for name, part in parts.items()}
        if scored.questions[0].split == self.run.settings["train_split"]:
            return figures
        return figures | leaks(scored, self.folds, self.split_groups, self.copies)

    def result(
        self, split: str, figures: Result, dropped: Mapping[str, int], warnings: Sequence[str]
    ) -> Result:
        warnings = [*warnings, *overlap_warnings(figures, split)]
        shared = figures.get("overlap", {}).get("count", 0)
        copied = figures.get("near_copies", {}).get("count", 0)
        # Without classes, clips of one rare kind cannot be told from clips of one recording.
        if "balanced_accuracy" in figures and copied - shared >= _MANY_COPIES * figures["count"]:
            warnings.append(
                f"{near_copies_line(figures)} A group column keeps a recording's clips together."
            )
        return {
            **self.run.names,
            "seed": self.run.settings["seed"],
            "split": split,
            **figures,
            "epoch": best_epoch(self.run.history),
            "selected_on": self.run.record.selected_on,
            "trained_on": self.run.record.trained_on,
            "dropped": dict(dropped),
            "warnings": warnings,
        }


def baselines(
    scored: Scored, folds: Sequence[Fold], rivals: Mapping[str, Predictions]
) -> dict[str, float]:
    task, metric = scored.task, scored.task.metric
    guesses: dict[str, dict[str, Any]] = {}
    if len(folds) > 1 and task.target == "class":
        # What most of a fold's training has is what its held rows lack, so that falls below chance.
        folds = [Fold("", list(scored.questions), list(scored.questions))]
    for _, training, held in folds:
        for name, said in task.guesses(training, held).items():
            guesses.setdefault(name, {}).update(said)
    units = units_by_group(scored.kind, labelled(scored.questions))[None]
    values = {"chance": metric.chance(units, scored.classes)} | {
        name: metric.value(units, said, scored.classes)
        for name, said in _answering(scored, {**guesses, **rivals}).items()
    }
    return {name: metric.rounded(value) for name, value in values.items() if value is not None}


def _without(scored: Scored, ids: Container[str]) -> Overlap:
    rows = {row: q.id for row, q in enumerate(scored.questions) if q.is_labelled}
    apart = [row for row, id in rows.items() if id not in ids]
    found: dict[str, Any] = {"count": len(rows) - len(apart)}
    found[f"{scored.task.metric.name}_without"] = scored.take(apart).accuracy() if apart else None
    if apart and found["count"]:
        found["interval_without"] = scored.take(apart).interval()
    return cast(Overlap, found)


def leaks(
    scored: Scored, folds: Sequence[Fold], split_groups: SplitGroupsOf, copies: NearCopies | None
) -> Result:
    """The reported rows that their fold's training has seen in some way."""
    found: Result = {}
    shared: set[str] = set()
    for _, training, held in folds:
        trained = {group for question in training for group in split_groups(question)}
        shared |= {q.id for q in held if not trained.isdisjoint(split_groups(q))}
    if (overlap := _without(scored, shared))["count"]:
        found["overlap"] = overlap
    if copies:
        stage, originals = copies
        copied = {q.id for q in scored.questions if not originals.keys().isdisjoint(q.media)}
        shown = [id for q in scored.questions for id in q.media if id in originals][:_EXAMPLES]
        examples = {id: originals[id] for id in shown}
        found["near_copies"] = {**_without(scored, copied), "stage": stage, "examples": examples}
    return found


def overlap_warnings(result: Mapping[str, Any], split: str) -> list[str]:
    if not (overlap := result.get("overlap")):
        return []
    return [
        f"{overlap['count']:,} of the {result['count']:,} {split} questions share a video or a "
        f"group with the training questions. {_rest(result, overlap)}"
    ]


def _rest(result: Mapping[str, Any], overlap: Mapping[str, Any]) -> str:
    metric = metric_of(result)
    if (without := overlap[f"{metric.name}_without"]) is None:
        return f"So this {metric.title} says nothing of new videos."
    return f"Without them the {metric.title} is {metric.text(without)}{metric.unit}."


def near_copies_line(result: Mapping[str, Any]) -> str | None:
    if not (copies := result.get("near_copies", {})).get("count"):
        return None
    return (
        f"{copies['count']:,} of the {result['count']:,} reported rows have a near copy in "
        f"training, by their {copies['stage']} features. {_rest(result, copies)}"
    )


def likely_wrong_labels(scored: Scored, folds: Sequence[Fold]) -> list[Mistake]:
    """The mistakes, surest first, less those in a class that their fold could not learn."""
    task, learnable = scored.task, set()
    for _, training, held in folds:
        judged = task.can_judge(*(task.targets(rows, scored.classes) for rows in (training, held)))
        learnable |= {question.id for question in compress(held, judged)}
    rows = ((scored.questions[row], scored.scores[row]) for row in scored.worst_mistakes(None))
    return [
        {
            "id": question.id,
            "label": task.truth(question),
            "prediction": task.answer(scores_K, scored.candidates(question))["prediction"],
        }
        for question, scores_K in rows
        if question.id in learnable
    ]


def over_seeds(seeds: Sequence[Evaluation]) -> Result:
    """The means, judged as one run is, with each seed's own result under "runs"."""
    results, scored = [seed.result for seed in seeds], [seed.scored for seed in seeds]
    first, metric = results[0], scored[0].task.metric
    shared = {key: first.get(key) for key in _SAME_FOR_ALL_SEEDS if key in first}
    averaged = {
        key: _mean([result.get(key) for result in results], metric)
        for key in (metric.name, *_AVERAGED)
        if key in first
    }
    combined = cast(Result, shared | averaged) | {"deviation": None}
    if scored[0].is_labelled:
        if len(seeds) > 1:
            combined["deviation"] = metric.rounded(statistics.stdev(s.accuracy() for s in scored))
        combined["interval"] = interval_over(scored)
    if all("near_copies" in result for result in results):
        key = f"{metric.name}_without"
        without = _mean([result["near_copies"].get(key) for result in results], metric)
        same = {name: first["near_copies"].get(name) for name in ("count", "stage", "examples")}
        combined["near_copies"] = cast(Overlap, same | {key: without})
    if "baselines" in combined:
        combined |= _judgement(combined, scored, seeds[0].rivals)
    warnings = dict.fromkeys(warning for result in results for warning in result["warnings"])
    return combined | {"warnings": list(warnings), "runs": results}


def _mean(values: Sequence[Any], metric: Metric) -> Any:
    """Of numbers, or of each entry of like figures. The mean of intervals would be no interval."""
    if isinstance(values[0], dict):
        keys = [key for key, value in values[0].items() if not isinstance(value, list)]
        return {key: _mean([value[key] for value in values], metric) for key in keys}
    return None if values[0] is None else metric.rounded(statistics.fmean(values))


def _answering(scored: Scored, rivals: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """The rivals that answer all the labelled questions, with just those answers."""
    ids = [question.id for question in labelled(scored.questions)]
    return {n: {id: said[id] for id in ids} for n, said in rivals.items() if said.keys() >= {*ids}}


def _judgement(
    result: Result, seeds: Sequence[Scored], rivals: Mapping[str, Predictions]
) -> Result:
    """The paired lead over each rival model, and the one sentence that says whom it beats."""
    metric, value = seeds[0].task.metric, headline(result) or 0
    leads = {name: metric.lead(value, theirs) for name, theirs in result["baselines"].items()}
    least = {
        name: min(metric.lead(end, theirs) for end in result["interval"])
        for name, theirs in result["baselines"].items()
    }
    gains = {}
    for name, said in _answering(seeds[0], rivals).items():
        interval = interval_over(seeds, [said])
        gains[f"over_{name.replace('-', '_')}"] = {
            "points": metric.rounded(leads[name]),
            "interval": interval,
        }
        least[name] = interval[0]
    if unbeaten := [name for name, lead in leads.items() if lead <= 0]:
        verdict = f"does not beat {_listed(unbeaten, 'or')}."
    else:
        luck = " The lead is small enough to be luck." * (min(least.values()) <= 0)
        verdict = f"beats {_listed(list(leads), 'and')}.{luck}"
    return cast(Result, gains) | {"verdict": f"{title(result)} {verdict}"}


def doubt(result: Result, name: str | None = None) -> str | None:
    """The verdict, unless it is a clear win. `name` stands in for the model's own."""
    verdict = result.get("verdict", "")
    found = _DOUBT.search(verdict)
    return f"{title(result, name)} {found[0]}" if found else None


def _listed(baselines: Sequence[str], word: str) -> str:
    names = [BASELINES[name] for name in baselines]
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
