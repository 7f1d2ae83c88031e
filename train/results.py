"""A result: a model's figures on a split, beside those of chance, the majority and the probe."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reelcache.features.annotations import Question
from reelcache.features.datasets import dataset_kind
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.train.data.splits import Links, labelled
from reelcache.train.runs.folder import Run, best_epoch
from reelcache.train.scored import Scored

RIVALS = {"chance": "chance", "majority": "the majority answer", "probe": "the probe"}


@dataclass(frozen=True)
class Evaluator:
    """`training` are all the questions that the run learned from or chose its epoch on."""

    run: Run
    training: Sequence[Question]
    links: Links
    probe: Mapping[str, int]  # its predictions; empty if there are none

    def figures(self, scored: Scored) -> dict[str, Any]:
        figures = scored.summary()
        if scored.is_labelled:
            figures |= self._beside_rivals(
                scored, figures["accuracy"], figures["interval"][0]
            ) | self._overlap(scored)
        return figures

    def result(
        self,
        split: str,
        figures: Mapping[str, Any],
        dropped: Mapping[str, int],
        warnings: Sequence[str],
    ) -> dict[str, Any]:
        if overlap := figures.get("overlap"):
            warnings = [*warnings, _overlap_warning(split, figures["count"], overlap)]
        return {
            "model": self.run.model,
            "seed": self.run.settings["seed"],
            "split": split,
            **figures,
            "epoch": best_epoch(self.run.history),
            "selected_on": self.run.record.selected_on,
            "trained_on": self.run.record.trained_on,
            "dropped": dict(dropped),
            "warnings": list(warnings),
        }

    def _beside_rivals(self, scored: Scored, accuracy: float, lowest: float) -> dict[str, Any]:
        questions = labelled(scored.questions)
        guesses = {"majority": {question.id: self._majority(question) for question in questions}}
        if all(question.id in self.probe for question in questions):
            guesses["probe"] = {question.id: self.probe[question.id] for question in questions}
        rivals = {"chance": _chance(scored)} | {
            name: score_predictions(scored.kind, questions, said, scored.classes)["accuracy"]
            for name, said in guesses.items()
        }
        figures: dict[str, Any] = {"baselines": rivals}
        figures["verdict"] = verdict(self.run.model, accuracy, rivals)
        is_clear = lowest > max(rivals["chance"], rivals["majority"])
        if "probe" in guesses:
            ours = scored.predictions
            lead = bootstrap_interval(scored.kind, scored.questions, ours, guesses["probe"])
            points = round(accuracy - rivals["probe"], 2)
            figures["over_probe"] = {"points": points, "interval": list(lead)}
            is_clear &= lead[0] > 0
        if accuracy > max(rivals.values()) and not is_clear:
            figures["verdict"] += " The lead is small enough to be luck."
        return figures

    def _majority(self, question: Question) -> int:
        """The choice whose words were most often right. Ties go to the commonest position."""
        words, places = self._times_right
        if not question.choices:
            return self._commonest
        ranks = [(words[choice], places[place]) for place, choice in enumerate(question.choices)]
        return ranks.index(max(ranks))

    @cached_property
    def _commonest(self) -> int:
        return self._times_right[1].most_common(1)[0][0]

    @cached_property
    def _times_right(self) -> tuple[Counter[str], Counter[int]]:
        answered = [(q.choices, q.answer) for q in self.training if q.answer is not None]
        words = Counter(choices[answer] for choices, answer in answered if choices)
        return words, Counter(answer for _, answer in answered)

    def _overlap(self, scored: Scored) -> dict[str, Any]:
        if scored.questions[0].split == self.run.settings["train_split"]:
            return {}
        rows = {row: q for row, q in enumerate(scored.questions) if q.answer is not None}
        apart = [row for row, q in rows.items() if self._trained_links.isdisjoint(self.links(q))]
        if len(apart) == len(rows):
            return {}
        overlap: dict[str, Any] = {"count": len(rows) - len(apart), "accuracy_without": None}
        if apart:
            rest = scored.take(apart)
            overlap |= {"accuracy_without": rest.accuracy(), "interval_without": rest.interval()}
        return {"overlap": overlap}

    @cached_property
    def _trained_links(self) -> set[str]:
        return {link for question in self.training for link in self.links(question)}


def verdict(model: str, accuracy: float, rivals: Mapping[str, float]) -> str:
    unbeaten = [RIVALS[name] for name, theirs in rivals.items() if theirs >= accuracy]
    if unbeaten:
        return f"{model} does not beat {_listed(unbeaten, 'or')}."
    return f"{model} beats {_listed([RIVALS[name] for name in rivals], 'and')}."


def _listed(names: Sequence[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _chance(scored: Scored) -> float:
    """An answer that is no class cannot be guessed."""
    units = dataset_kind(scored.kind).units(labelled(scored.questions))
    odds = [
        np.prod([((q.answer or 0) >= 0) / len(scored.candidates(q)) for q in unit.questions])
        for unit in units
        if unit.overall
    ]
    return round(100 * float(np.mean(odds)), 2)


def _overlap_warning(split: str, count: int, overlap: Mapping[str, Any]) -> str:
    without = overlap["accuracy_without"]
    return (
        f"{overlap['count']:,} of the {count:,} {split} questions share a video or a group with "
        "the training questions. "
    ) + (
        "So this accuracy says nothing of new videos."
        if without is None
        else f"Without them the accuracy is {without:.2f}%."
    )
