"""The probe: a model that is linear in pooled vectors, their products and their cosines.

Axes: B or N questions, K candidates, D an input's width; the solver names the others.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.annotations import Kind
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.tasks.interface import Task
from reelcache.train.data.batches import Batches, mean_vector
from reelcache.train.data.splits import SplitGroupsOf, Splits
from reelcache.train.interface import Batch, Input, Network, Shapes, Stages
from reelcache.train.model import Model, TrainingData
from reelcache.train.probe import solver
from reelcache.train.runs.checkpoints import save_epoch
from reelcache.train.runs.folder import Epoch, Run
from reelcache.train.settings import TrainSettings, Words

TEXT = "text"
_CONTEXT_AXES, _CANDIDATE_AXES = 64, 128  # principal axes of each vector, where two are multiplied
_MOST_OBSERVED = 4096  # questions, for means and axes
_BATCH = 256


class _Block(nn.Module):
    """Centres a vector, keeps its main axes if it is too wide, and scales it to length 1."""

    mean_D: Tensor
    scale: Tensor
    axes_DA: Tensor | None

    def __init__(self, width: int, most: int | None = None) -> None:
        super().__init__()
        self.width = min(width, most or width)
        self.register_buffer("mean_D", torch.zeros(width))
        self.register_buffer("scale", torch.zeros(self.width))
        self.register_buffer("axes_DA", torch.zeros(width, most) if most and most < width else None)

    def forward(self, vectors: Tensor) -> Tensor:
        """An absent row, which is NaN, says nothing: it counts as the mean."""
        centred = (vectors - self.mean_D).nan_to_num(0)
        return self.scale * (centred if self.axes_DA is None else centred @ self.axes_DA)

    def observe(self, vectors_ND: Tensor) -> None:
        """Overwrites the vectors, whose copies would be the peak of a small run's memory."""
        present = max(1, int(vectors_ND[:, 0].isfinite().sum()))
        self.mean_D.copy_(vectors_ND.nansum(0) / present)
        centred_ND = vectors_ND.sub_(self.mean_D).nan_to_num_(0)
        if self.axes_DA is not None:
            axes_DA = torch.svd_lowrank(centred_ND, min(self.width, len(centred_ND)))[2]
            self.axes_DA[:, : axes_DA.shape[1]] = axes_DA
            centred_ND = centred_ND @ self.axes_DA
        variance = centred_ND.square_().mean(0)
        # Halfway to unit variance in each dimension: none rules, and noise is not blown up.
        scale = (variance + variance.mean()).rsqrt()
        scale /= (variance * scale.square()).sum().sqrt()
        self.scale.copy_(torch.where(variance.sum() > 1e-12, scale, 0))


class ProbeNetwork(Network):
    """`target` is what the scores are over, as a task names it. So many `classes` are fitted."""

    weights_CA: Tensor
    gains_S: Tensor
    fitted_K: Tensor

    def __init__(self, shapes: Shapes, task: Task, target: str, classes: int) -> None:
        super().__init__()
        self.task, self._target = task, target
        self._media = sorted(shapes.keys() - {TEXT, "classes"})
        media = [shapes[name][-1] for name in self._media]
        text = [shapes[TEXT][-1]] if TEXT in shapes else []
        contexts, candidates = {
            "class": (media + text, []),
            "choice": (media + text, text),
            "video": (text, media),
        }[target]
        axes = _CONTEXT_AXES if candidates else None
        self.contexts = nn.ModuleList(_Block(width, axes) for width in contexts)
        self.candidates = nn.ModuleList(_Block(width, _CANDIDATE_AXES) for width in candidates)
        alike = sum(ours == theirs for ours in contexts for theirs in candidates)
        self.similarities = nn.ModuleList(_Block(1) for _ in range(2 * alike))
        rows = 1 + sum(min(width, axes or width) for width in contexts)
        columns = sum(min(width, _CANDIDATE_AXES) for width in candidates) or classes
        self.register_buffer("weights_CA", torch.zeros(rows, columns))
        self.register_buffer("gains_S", torch.zeros(2 * alike))
        self.register_buffer("fitted_K", torch.arange(0 if candidates else columns))
        self.strength = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, batch: Batch) -> Tensor:
        context_BC, *candidates = self._design(batch)
        wanted_BA = context_BC @ self.weights_CA
        if not candidates:  # a class too rare to be fitted is never the answer
            rest_BK = (wanted_BA.amin(1, keepdim=True) - 10).expand_as(batch["valid"])
            return rest_BK.index_copy(1, self.fitted_K, wanted_BA)
        return (candidates[0] * wanted_BA[:, None]).sum(-1) + candidates[1] @ self.gains_S

    @torch.no_grad()
    def solve(self, rows: Batches, split_groups: SplitGroupsOf) -> solver.Solution:
        kept_N, answers_N = np.arange(len(rows.questions)), rows.targets
        if self._target == "class":
            counts_K = np.bincount(answers_N, minlength=len(self.fitted_K))
            fitted_K = np.sort(np.argsort(-counts_K, kind="stable")[: len(self.fitted_K)])
            self.fitted_K.copy_(torch.tensor(fitted_K))
            is_fitted_N = np.isin(answers_N, fitted_K)
            kept_N, answers_N = kept_N[is_fitted_N], fitted_K.searchsorted(answers_N[is_fitted_N])
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._observe(rows, kept_N[:: -(-len(kept_N) // _MOST_OBSERVED)])
        parts = (
            (batch["valid"][:, : len(self.fitted_K) or None], *self._design(batch))
            for batch in rows.in_order(_BATCH, kept_N)
        )
        design = (part.numpy() for part in _end_to_end(parts, len(kept_N)))
        groups = [split_groups(rows.questions[row]) for row in kept_N.tolist()]
        found = solver.solve(solver.Design(self.task, answers_N, *design), groups)
        self.weights_CA.copy_(torch.tensor(found.weights_CA))
        self.gains_S.copy_(torch.tensor(found.gains_S))
        self.strength.fill_(found.strength)
        return found

    def _observe(self, rows: Batches, seen_N: Array) -> None:
        parts = ([*chain(*self._vectors(batch))] for batch in rows.in_order(_BATCH, seen_N))
        blocks = (*self.contexts, *self.candidates, *self.similarities)
        for block, vectors in zip(blocks, _end_to_end(parts, len(seen_N)), strict=True):
            block.observe(vectors.flatten(0, -2))

    def _vectors(self, batch: Batch) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Contexts (B, D), candidates (B, K, D), and the cosines of those that are equally wide."""
        media, text = [batch[name] for name in self._media], batch.get(TEXT)
        if self._target == "choice" and text is not None:
            shares_BK1 = F.normalize(batch["valid"].float(), 1, 1)[..., None]
            contexts = [*media, (text[:, :, 0] * shares_BK1).sum(1)]
            candidates = [text[:, :, 1]]
        elif self._target == "video":
            contexts, candidates = [] if text is None else [text], media
        else:  # the class of a pair is its first object's
            contexts = [vectors[:, 0] if vectors.ndim > 2 else vectors for vectors in media]
            contexts, candidates = contexts + ([] if text is None else [text]), []
        cosines = []
        for context_BD in contexts:
            for candidates_BKD in candidates:
                if context_BD.shape[-1] == candidates_BKD.shape[-1]:
                    cosines_BK = F.cosine_similarity(context_BD[:, None], candidates_BKD, -1)
                    cosines += [cosines_BK[..., None], cosines_BK[..., None].square()]
        return contexts, candidates, cosines

    def _design(self, batch: Batch) -> list[Tensor]:
        """The context (B, C) and, unless these are classes, (B, K, A) and (B, K, S)."""
        groups = (self.contexts, self.candidates, self.similarities)
        contexts, candidates, cosines = (
            [block(vectors) for block, vectors in zip(blocks, group, strict=True)]
            for blocks, group in zip(groups, self._vectors(batch), strict=True)
        )
        context_BC = torch.cat([torch.ones_like(batch["valid"][:, :1]).float(), *contexts], -1)
        if not candidates:
            return [context_BC]
        return [
            context_BC,
            torch.cat(candidates, -1),
            torch.cat([candidates[0][..., :0], *cosines], -1),
        ]


def _end_to_end(batches: Iterable[Sequence[Tensor]], count: int) -> list[Tensor]:
    """Each tensor of the batches, with all `count` rows. `torch.cat` would hold them twice."""
    wholes: list[Tensor] = []
    end = 0
    for parts in batches:
        wholes = wholes or [part.new_empty(count, *part.shape[1:]) for part in parts]
        start, end = end, end + len(parts[0])
        for whole, part in zip(wholes, parts, strict=True):
            whole[start:end] = part
    return wholes


PROBE = "probe"
_ROLES = ("appearance", "motion", "image", "audio")
_NOT_VECTORS = ("objects", "tags")  # these have rows that only pad
_MOST_ANSWERS = 1000  # of an open question's; rarer ones are too rare to learn


class ProbeSettings(TrainSettings):
    """It takes the loop's settings, so that a sweep can set them for every row, and needs none."""

    stages: Words | None = None  # of video or sound; by default `_ROLES`, or else all there are


class Probe(Model):
    settings: ProbeSettings
    settings_type: ClassVar[type[ProbeSettings]] = ProbeSettings

    def __init__(self, values: Mapping[str, Any], kind: Kind) -> None:
        fixed = {"epochs": 1, "holdout": 0, "device": "cpu"}
        self.settings = self.settings_type.parse({**values, **fixed}, "probe")
        self._task = task = task_of(kind)
        self.target, self.has_text = str(task.target), task.has_text

    def inputs(self, stages: Stages) -> dict[str, Input]:
        if not self.suffice(inputs := self.pooled(stages)):
            raise UsageError(
                "probe needs a stage of video or sound features, and this dataset has none. "
                "Add one with `reelcache extract`, or name it with --set stages=NAME."
            )
        return inputs

    def pooled(self, stages: Stages) -> dict[str, Input]:
        own = [
            name
            for name, record in stages.items()
            if record.per == "media" and f"{name}.features" in stages and name not in _NOT_VECTORS
        ]
        names = self.settings.stages
        if names is None:
            names = tuple(name for name in _ROLES if name in own) or tuple(own)
        either = "audio" in names and len(names) > 1  # a file may lack picture or sound, not both
        inputs = {name: Input((name,), convert=mean_vector, may_be_absent=either) for name in names}
        if self.target == "choice":
            arrays = (TEXT, f"{TEXT}.spans") if f"{TEXT}.spans" in stages else (TEXT,)
            return inputs | {TEXT: Input(arrays, "text", _question_and_candidate)}
        if self.has_text and TEXT in stages:
            inputs[TEXT] = Input((TEXT,), "text", mean_vector)
        return inputs

    def suffice(self, inputs: Mapping[str, Input]) -> bool:
        """Whether anything tells the candidates apart."""
        needed = {"choice": {TEXT}, "video": inputs.keys() - {TEXT}}.get(self.target, inputs)
        return not inputs.keys().isdisjoint(needed)

    def build(self, shapes: Shapes, stages: Stages) -> ProbeNetwork:
        classes = shapes.get("classes", (0,))[0]
        fitted = min(classes, _MOST_ANSWERS) if self.has_text else classes
        return ProbeNetwork(shapes, self._task, self.target, fitted)

    def adapt_splits(self, splits: Splits) -> Splits:
        selected_on = f"cross-validation by video within {splits.trained_on}"
        return replace(splits, select=[], selected_on=selected_on)

    def fit(self, rows: TrainingData, seed: int, run: Run | None = None) -> ProbeNetwork:
        """It takes no steps, and the whole fit counts as one epoch."""
        started, network = time.perf_counter(), self.build(rows.shapes, rows.plan.shown)
        found = network.solve(rows.loaded[0], rows.data.split_groups)
        if run:
            if found.accuracy is None:
                notify("Too few videos for cross-validation, so the penalty is the default one.")
            epoch = Epoch(
                epoch=1,
                lr=0,
                loss=found.loss,
                losses={"answer": found.loss},
                accuracy=found.accuracy,
                seconds=time.perf_counter() - started,
                data_wait_seconds=rows.train.wait_seconds,
            )
            save_epoch(run, network, None, [epoch])
        return network


def _question_and_candidate(_: object, row: Array, spans_22: Array | None = None) -> Array:
    """(2, D): the mean token of each. Without their spans, the whole text stands for both."""
    spans = [(0, 0)] * 2 if spans_22 is None or row.ndim == 1 else spans_22.tolist()
    parts = (row[start:end] if end > start else row for start, end in spans)
    return np.array([mean_vector(_, part) for part in parts], row.dtype)
