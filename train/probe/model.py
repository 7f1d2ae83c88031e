"""The probe: a model that is linear in pooled vectors, their products and their cosines.

Axes: B or N questions, K candidates, V views, D an input's width; the solver names the others.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.annotations import Annotations, Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.store import StageRecord
from reelcache.features.tasks.interface import Task
from reelcache.train.data.batches import Batches, mean_vector
from reelcache.train.data.splits import SplitGroupsOf, Splits
from reelcache.train.interface import Batch, Input, Network, Shapes, Stages
from reelcache.train.model import Model, TrainingData
from reelcache.train.probe import solver, views
from reelcache.train.probe.zero_shot import class_vectors, text_tower_stages
from reelcache.train.runs.checkpoints import save_epoch
from reelcache.train.runs.folder import Epoch, Run
from reelcache.train.scored import Scored
from reelcache.train.settings import TrainSettings, Words

TEXT = "text"
_CONTEXT_AXES, _CANDIDATE_AXES = 64, 128  # principal axes of each vector, where two are multiplied
_MOST_OBSERVED = 4096  # questions, for means and axes
_MOST_WEIGHED, _MOST_WEIGHED_CLASSES = 1200, 100  # of the rows that weigh the views
_MOST_VALUES = 3e7  # questions times width; past it, the lightest views are left out
_UNCENTRED_ROWS = 4  # so many rows of zeros join the mean that zero-shot is centred on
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
        scale = (variance + variance[variance > 0].mean()).rsqrt()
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
        media = [shapes[n][-1] for n in self._media for _ in range(math.prod(shapes[n][:-1]))]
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
        wanted_BA = self._wanted(batch, context_BC)
        if not candidates:  # a class too rare to be fitted is never the answer
            rest_BK = (wanted_BA.amin(1, keepdim=True) - 10).expand_as(batch["valid"])
            return rest_BK.index_copy(1, self.fitted_K, wanted_BA)
        return (candidates[0] * wanted_BA[:, None]).sum(-1) + candidates[1] @ self.gains_S

    @torch.no_grad()
    def solve(self, rows: Batches, split_groups: SplitGroupsOf) -> solver.Solution:
        kept_N, answers_N = np.arange(len(rows.questions)), rows.targets
        if self._target == "class" and self.task.is_exclusive:
            counts_K = np.bincount(answers_N, minlength=len(self.fitted_K))
            fitted_K = np.sort(np.argsort(-counts_K, kind="stable")[: len(self.fitted_K)])
            self.fitted_K.copy_(torch.tensor(fitted_K))
            is_fitted_N = np.isin(answers_N, fitted_K)
            kept_N, answers_N = kept_N[is_fitted_N], fitted_K.searchsorted(answers_N[is_fitted_N])
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._observe(rows, kept_N[:: -(-len(kept_N) // _MOST_OBSERVED)])
        groups = [split_groups(rows.questions[row]) for row in kept_N.tolist()]
        found = self._solve(rows, kept_N, answers_N, groups)
        self.weights_CA = torch.tensor(found.weights_CA)
        self.gains_S.copy_(torch.tensor(found.gains_S))
        self.strength.fill_(found.strength)
        return found

    def _solve(
        self, rows: Batches, kept_N: Array, answers_N: Array, groups: Sequence[tuple[str, ...]]
    ) -> solver.Solution:
        return solver.solve(self._problem(rows, kept_N, answers_N), groups, rows.classes)

    def _problem(self, rows: Batches, kept_N: Array, answers_N: Array) -> solver.Design:
        if len(self.fitted_K):  # all are valid, which need not be stored for each row
            valid_NK = torch.ones(len(self.fitted_K), dtype=torch.bool).expand(len(kept_N), -1)
        else:
            [valid_NK] = _gathered(rows, kept_N, lambda batch: [batch["valid"]])
        parts = (valid_NK, *_gathered(rows, kept_N, self._design))
        return solver.Design(self.task, answers_N, *(part.numpy() for part in parts))

    def _wanted(self, batch: Batch, context_BC: Tensor) -> Tensor:
        return context_BC @ self.weights_CA

    def _observe(self, rows: Batches, seen_N: Array) -> None:
        parts = _gathered(rows, seen_N, lambda batch: [*chain(*self._vectors(batch))])
        blocks = (*self.contexts, *self.candidates, *self.similarities)
        for block, vectors in zip(blocks, parts, strict=True):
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


class ViewsNetwork(ProbeNetwork):
    """Scores classes by the views that cross-validation keeps, and from zero-shot's scores on.

    Each input of video or sound is (V, D), and `names` names its views. `named_by` is the one whose
    model has a text tower.
    """

    shares_V: Tensor
    centre_D: Tensor
    names_KD: Tensor  # the classes' vectors, times the weight of zero-shot
    zero_shot: Tensor

    def __init__(
        self,
        shapes: Shapes,
        task: Task,
        classes: int,
        names: Mapping[str, Sequence[str]],
        named_by: str | None,
    ) -> None:
        super().__init__(shapes, task, "class", classes)
        self.named_by = named_by
        self.class_vectors: Callable[[Sequence[int]], Array | None] = lambda places: None
        self.names: list[str] = []
        usual: list[float] = []
        for stage in self._media:
            own = names[stage][: shapes[stage][0]]
            is_mean_V = np.array([name not in views.OVER_TIME for name in own])
            self.names += [f"{stage} {name}" for name in own]
            usual += list(is_mean_V / is_mean_V.sum())
        self.names += [TEXT] * (TEXT in shapes)
        width = shapes[named_by][-1] if named_by else 0
        self.register_buffer("shares_V", torch.tensor(usual + [1] * (TEXT in shapes)).float())
        self.register_buffer("centre_D", torch.zeros(width))
        self.register_buffer("names_KD", torch.zeros(classes, width))
        self.register_buffer("zero_shot", torch.zeros(()))
        self.register_load_state_dict_pre_hook(ViewsNetwork._make_room)  # type: ignore[no-untyped-call]

    def _make_room(self, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        """Only the views that were kept have weights."""
        self.weights_CA = torch.empty_like(state.get(f"{prefix}weights_CA", self.weights_CA))

    def _solve(
        self, rows: Batches, kept_N: Array, answers_N: Array, groups: Sequence[tuple[str, ...]]
    ) -> solver.Solution:
        few_N = _sample(answers_N)
        if folds := solver.fair_folds(self.task, answers_N[few_N], [groups[n] for n in few_N]):
            targets_NK = solver.as_columns(answers_N[few_N], len(self.fitted_K))
            targets_NK = targets_NK[:, np.argsort(-abs(targets_NK).sum(0))[:_MOST_WEIGHED_CLASSES]]
            blocks = [part.numpy() for part in _gathered(rows, kept_N[few_N], self._blocks)]
            shares_V = views.weigh(blocks, self.shares_V.numpy(), targets_NK.toarray(), folds)
            self.shares_V.copy_(torch.tensor(shares_V))
        heaviest_V = self.shares_V.argsort(descending=True, stable=True)
        widths_V = torch.tensor([block.width for block in self.contexts])[heaviest_V].cumsum(0)
        room = max(int((widths_V * len(kept_N) <= _MOST_VALUES).sum()), len(self._media) + 1)
        self.shares_V[heaviest_V[room:]] = 0

        def zero_shot() -> Array | None:
            vectors_KD = self.class_vectors(self.fitted_K.tolist())
            if vectors_KD is None or vectors_KD.shape[1] > len(self.centre_D):
                return None
            self.names_KD[:, : vectors_KD.shape[1]] = torch.tensor(vectors_KD)
            [units_ND] = _gathered(rows, kept_N, lambda batch: [self._direction(batch)])
            # Some names fit every item of a dataset better than others. Few rows say less of that.
            self.centre_D.copy_(
                units_ND.nansum(0) / (units_ND[:, 0].isfinite().sum() + _UNCENTRED_ROWS)
            )
            return ((units_ND - self.centre_D).nan_to_num(0) @ self.names_KD.T).numpy()

        design = self._problem(rows, kept_N, answers_N)
        found = solver.solve(design, groups, rows.classes, zero_shot)
        self.names_KD *= found.zero_shot
        self.zero_shot.fill_(found.zero_shot)
        return found

    def _direction(self, batch: Batch) -> Tensor:
        return F.normalize(batch[str(self.named_by)][:, 0])

    def _wanted(self, batch: Batch, context_BC: Tensor) -> Tensor:
        scores_BK = context_BC @ self.weights_CA
        if self.zero_shot:
            scores_BK += (self._direction(batch) - self.centre_D).nan_to_num(0) @ self.names_KD.T
        return scores_BK

    def _vectors(self, batch: Batch) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        contexts = [view_BD for name in self._media for view_BD in batch[name].unbind(1)]
        return contexts + ([batch[TEXT]] if TEXT in self.names else []), [], []

    def _blocks(self, batch: Batch) -> list[Tensor]:
        return [b(view) for b, view in zip(self.contexts, self._vectors(batch)[0], strict=True)]

    def _design(self, batch: Batch) -> list[Tensor]:
        kept = zip(self.shares_V.tolist(), self._blocks(batch), strict=True)
        blocks = [math.sqrt(share) * block_BD for share, block_BD in kept if share]
        return [torch.cat([torch.ones_like(blocks[0][:, :1]), *blocks], -1)]


def _sample(answers_N: Array) -> Array:
    """The numbers of some rows. Of very many classes, a few are taken, so that each has several."""
    rows_N = np.arange(len(answers_N))
    if answers_N.ndim == 1:
        commonest = np.argsort(-np.bincount(answers_N), kind="stable")[:_MOST_WEIGHED_CLASSES]
        rows_N = rows_N[np.isin(answers_N, commonest)]
    return np.sort(np.random.default_rng(0).permutation(rows_N)[:_MOST_WEIGHED])


def _gathered(
    rows: Batches, rows_N: Array, make: Callable[[Batch], Sequence[Tensor]]
) -> list[Tensor]:
    """Each tensor made of a batch, for all these rows. `torch.cat` would hold them twice."""
    wholes: list[Tensor] = []
    end = 0
    for parts in map(make, rows.in_order(_BATCH, rows_N)):
        wholes = wholes or [part.new_empty(len(rows_N), *part.shape[1:]) for part in parts]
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

    stages: Words | None = None
    """The stages of video or sound to read; by default the usual ones that are stored."""
    plain: bool = True
    """Reads only the last layer's mean, and does not start from zero-shot."""


class Probe(Model):
    settings: ProbeSettings
    settings_type: ClassVar[type[ProbeSettings]] = ProbeSettings

    prefers_folds = True

    def __init__(self, values: Mapping[str, Any], kind: Kind) -> None:
        fixed = {"epochs": 1, "holdout": 0, "device": "cpu"}
        self.settings = self.settings_type.parse({"plain": False, **values, **fixed}, "probe")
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
        if self.target == "class" and self._task.videos == 1 and not self.settings.plain:
            inputs = {n: replace(views.views_input(n, stages), may_be_absent=either) for n in names}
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
        names = {name: views.view_names(name, stages) for name in shapes if len(shapes[name]) > 1}
        if self.target != "class" or not names:
            return ProbeNetwork(shapes, self._task, self.target, fitted)
        towers = [name for name in text_tower_stages(stages) if name in names]
        named_by = towers[0] if towers and self._task.has_names else None
        return ViewsNetwork(shapes, self._task, fitted, names, named_by)

    def adapt_splits(self, splits: Splits) -> Splits:
        selected_on = f"cross-validation by video within {splits.trained_on}"
        return replace(splits, select=[], selected_on=selected_on)

    def fit(self, rows: TrainingData, seed: int, run: Run | None = None) -> ProbeNetwork:
        """It takes no steps, and the whole fit counts as one epoch."""
        started, network = time.perf_counter(), self.build(rows.shapes, rows.plan.shown)
        if isinstance(network, ViewsNetwork) and network.named_by:
            network.class_vectors = partial(self._class_vectors, rows.plan.shown[network.named_by])
        found = network.solve(rows.loaded[0], rows.data.split_groups)
        if run:
            if found.merit is None:
                notify("Too few videos for cross-validation, so the penalty is the default one.")
            epoch = Epoch(
                epoch=1,
                lr=0,
                loss=found.loss,
                losses={"answer": found.loss},
                accuracy=found.merit,
                seconds=time.perf_counter() - started,
                data_wait_seconds=rows.train.wait_seconds,
            )
            save_epoch(run, network, None, [epoch])
        return network

    def _class_vectors(self, record: StageRecord, places: Sequence[int]) -> Array | None:
        try:
            names = [self.classes[place] for place in places]
            return class_vectors(self.embed, record, names) if self.embed else None
        except UsageError as error:
            notify(f"The probe does not start from zero-shot: {error}")
            return None

    def analyse(
        self,
        network: Network,
        report: Scored,
        select: Scored | None,
        training: Sequence[Question],
        data: Annotations,
    ) -> dict[str, Any]:
        if not isinstance(network, ViewsNetwork):
            return {}
        shares = zip(
            network.names, (network.shares_V / network.shares_V.sum()).tolist(), strict=True
        )
        kept = {name: round(share, 2) for name, share in shares if share}
        return {"views": kept, "zero_shot": round(float(network.zero_shot), 2)}


def _question_and_candidate(_: object, row: Array, spans_22: Array | None = None) -> Array:
    """(2, D): the mean token of each. Without their spans, the whole text stands for both."""
    spans = [(0, 0)] * 2 if spans_22 is None or row.ndim == 1 else spans_22.tolist()
    parts = (row[start:end] if end > start else row for start, end in spans)
    return np.array([mean_vector(_, part) for part in parts], row.dtype)
