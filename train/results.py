"""A result: a model's figures on a split, beside those of its rivals. Imports without torch."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from reelcache.features.annotations import Question
from reelcache.features.datasets import task_of
from reelcache.features.tasks.interface import Predictions
from reelcache.features.tasks.metrics import units_by_group
from reelcache.train.data.splits import SplitGroupsOf, labelled
from reelcache.train.runs.folder import Overlap, Result, Run, best_epoch, headline, title
from reelcache.train.scored import Scored, interval_over

BASELINES = {"chance": "chance", "majority": "the majority answer", "probe": "the probe"}
_DOUBT = re.compile(r"(does not beat .*|beats .* luck\.)$")
_SAME_FOR_ALL_SEEDS = ("model", "form", "split", "count", "selected_on", "trained_on", "dropped")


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
    """`training` are all the questions that the run learned from or chose its epoch on."""

    run: Run
    training: Sequence[Question]
    split_groups: SplitGroupsOf
    rivals: Mapping[str, Predictions]

    def figures(self, scored: Scored) -> Result:
        figures = cast(Result, scored.figures())
        if not scored.is_labelled:
            return figures
        task, questions = task_of(scored.kind), labelled(scored.questions)
        units = units_by_group(scored.kind, questions)[None]
        guesses = task.guesses(self.training, questions)
        guesses |= _answering(scored, self.rivals)
        values = {"chance": task.metric.chance(units, scored.classes)}
        values |= {
            name: task.metric.value(units, said, scored.classes) for name, said in guesses.items()
        }
        figures["baselines"] = {
            n: task.metric.rounded(x) for n, x in values.items() if x is not None
        }
        figures |= _judgement(self.run.names | figures, [scored], self.rivals)
        if overlap := self._overlap(scored):
            figures["overlap"] = overlap
        return figures

    def result(
        self, split: str, figures: Result, dropped: Mapping[str, int], warnings: Sequence[str]
    ) -> Result:
        if overlap := figures.get("overlap"):
            warnings = [*warnings, _overlap_warning(split, figures["count"], overlap)]
        return {
            **self.run.names,
            "seed": self.run.settings["seed"],
            "split": split,
            **figures,
            "epoch": best_epoch(self.run.history),
            "selected_on": self.run.record.selected_on,
            "trained_on": self.run.record.trained_on,
            "dropped": dict(dropped),
            "warnings": list(warnings),
        }

    def _overlap(self, scored: Scored) -> Overlap | None:
        if scored.questions[0].split == self.run.settings["train_split"]:
            return None
        rows = {row: q for row, q in enumerate(scored.questions) if q.is_labelled}
        apart = [
            row for row, q in rows.items() if self._trained_groups.isdisjoint(self.split_groups(q))
        ]
        if len(apart) == len(rows):
            return None
        overlap: Overlap = {"count": len(rows) - len(apart), "accuracy_without": None}
        if apart:
            rest = scored.take(apart)
            overlap |= {"accuracy_without": rest.accuracy(), "interval_without": rest.interval()}
        return overlap

    @cached_property
    def _trained_groups(self) -> set[str]:
        return {group for question in self.training for group in self.split_groups(question)}


def over_seeds(seeds: Sequence[Evaluation]) -> Result:
    """The means, judged as one run is, with each seed's own result under "runs"."""
    results, scored = [seed.result for seed in seeds], [seed.scored for seed in seeds]
    first, metric = results[0], task_of(scored[0].kind).metric.name
    shared = {key: first.get(key) for key in (*_SAME_FOR_ALL_SEEDS, "baselines") if key in first}
    averaged = {
        key: _mean([result.get(key) for result in results])
        for key in (metric, "groups", "classes", "alone", "without_cf", "backbone")
        if key in first
    }
    combined = cast(Result, shared | averaged) | {"deviation": None}
    if scored[0].is_labelled:
        if len(seeds) > 1:
            combined["deviation"] = round(statistics.stdev(s.accuracy() for s in scored), 2)
        combined["interval"] = interval_over(scored)
    if "baselines" in combined:
        combined |= _judgement(combined, scored, seeds[0].rivals)
    warnings = dict.fromkeys(warning for result in results for warning in result["warnings"])
    return combined | {"warnings": list(warnings), "runs": results}


def _mean(values: Sequence[Any]) -> Any:
    """Of numbers, or of each entry of like figures. The mean of intervals would be no interval."""
    if isinstance(values[0], dict):
        keys = [key for key, value in values[0].items() if not isinstance(value, list)]
        return {key: _mean([value[key] for value in values]) for key in keys}
    return None if values[0] is None else round(statistics.fmean(values), 2)


def _answering(scored: Scored, rivals: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """The rivals that answer all the labelled questions, with just those answers."""
    ids = [question.id for question in labelled(scored.questions)]
    return {n: {id: said[id] for id in ids} for n, said in rivals.items() if said.keys() >= {*ids}}


def _judgement(
    result: Result, seeds: Sequence[Scored], rivals: Mapping[str, Predictions]
) -> Result:
    """The paired lead over each rival model, and the one sentence that says whom it beats."""
    metric, value = task_of(seeds[0].kind).metric, headline(result) or 0
    leads = {name: metric.lead(value, theirs) for name, theirs in result["baselines"].items()}
    least = {
        name: min(metric.lead(end, theirs) for end in result["interval"])
        for name, theirs in result["baselines"].items()
    }
    gains = {}
    for name, said in _answering(seeds[0], rivals).items():
        interval = interval_over(seeds, [said])
        gains[f"over_{name}"] = {"points": round(leads[name], 2), "interval": interval}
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


def _overlap_warning(split: str, count: int, overlap: Overlap) -> str:
    without = overlap["accuracy_without"]
    return (
        f"{overlap['count']:,} of the {count:,} {split} questions share a video or a group with "
        "the training questions. "
    ) + (
        "So this accuracy says nothing of new videos."
        if without is None
        else f"Without them the accuracy is {without:.2f}%."
    )
