"""A model's rows, loaded once, and from them a trained network for each seed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from reelcache.features.annotations import Question
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.store import Dataset
from reelcache.train.data.batches import Batches
from reelcache.train.data.reading import Reading
from reelcache.train.data.splits import Splits, counted, links_in, make_folds
from reelcache.train.interface import Input, Model, Network, Shapes
from reelcache.train.loop.fitting import fit, score
from reelcache.train.loop.machine import feature_budget, on_device
from reelcache.train.probe.blend import PREFIX, Blend, probe_part
from reelcache.train.probe.fitting import fit_probe
from reelcache.train.probe.model import Probe
from reelcache.train.runs import checkpoints
from reelcache.train.runs.folder import Run
from reelcache.train.runs.scored import Scored, joined
from reelcache.train.settings import TrainSettings

_CPU = torch.device("cpu")
_TRIALS = 2  # each on half of the rows, so that together they cost one run


class Trainer:
    """Making one loads no tables, and raises if the model refuses the rows' shapes."""

    def __init__(
        self, model: Model, data: Dataset, reading: Reading, splits: Splits, device: torch.device
    ) -> None:
        self._model, self._data, self._reading, self._splits = model, data, reading, splits
        self._device, self._links = device, links_in(data)
        own = {name: spec for name, spec in reading.inputs.items() if not name.startswith(PREFIX)}
        blended = probe_part(reading.inputs)
        self._train = self._rows(splits.train, own, device)
        self._blended = self._rows(splits.training, blended, _CPU)
        self.shapes = self._train.shapes | {PREFIX + n: self._blended.shapes[n] for n in blended}
        self._weights_N = model.sampling_weights(splits.train, data.annotations)
        with on_device(_CPU):
            self._needs_trials = self._build(model.settings.seed).calibrates and not splits.select

    def train(self, run: Run) -> Network:
        """Train the epochs that `run` lacks. Returns the network at the best one."""
        settings = self._model.settings.model_copy(update={"seed": run.settings["seed"]})
        with on_device(self._device, self._train.describe_longest()):
            if len(run.history) == settings.epochs:
                network = self._build(settings.seed).to(self._device)
            elif isinstance(self._model, Probe):
                network = fit_probe(run, self._build(settings.seed), self._loaded[0], self._links)
            else:
                select = self._selection_accuracy if self._splits.select else None
                build = partial(self._calibrated, run, settings)
                train, weights_N = self._loaded[0], self._weights_N
                network, _ = fit(run, build, settings, train, select, weights_N, self._lengths_N)
            checkpoints.load_best(run, network)
        return network

    def _build(self, seed: int) -> Network:
        torch.manual_seed(seed)
        return self._model.build(self.shapes, self._reading.shown)

    def _with_probe(self, seed: int, kept_N: Array | None = None) -> Network:
        """A new network, with any probe in it fitted to the kept rows."""
        network = self._build(seed)
        for part in network.children():
            if isinstance(part, Blend):
                part.probe.solve(self._blended, self._links, kept_N)
        return network.to(self._device)

    def _calibrated(self, run: Run, settings: TrainSettings) -> Network:
        """The network before its first step. Without selecting rows, trial runs calibrate it."""
        if checkpoints.can_resume(run):  # the checkpoint holds all this
            return self._build(settings.seed).to(self._device)
        links = list(map(self._links, self._splits.train)) if self._needs_trials else []
        trials = [self._trial(settings, *rows) for rows in make_folds(links, _TRIALS)]
        network = self._with_probe(settings.seed)
        if trials:
            network.calibrate(joined(trials))
        return network

    def _trial(self, settings: TrainSettings, kept_N: Array, held_N: Array) -> Scored:
        """The held rows, as scored by a network that trained on the kept ones."""
        train = self._loaded[0]
        count = len(train.questions)
        notify(f"A trial run on {len(kept_N):,} of the {counted(train.questions)}.")
        weights_N = np.zeros(count)
        weights_N[kept_N] = 1 if self._weights_N is None else self._weights_N[kept_N]
        # An epoch makes as many draws as there are rows in all.
        epochs = max(1, round(settings.epochs * len(kept_N) / count))
        shorter = settings.model_copy(update={"epochs": epochs})
        build = partial(self._with_probe, settings.seed, kept_N)
        network, _ = fit(None, build, shorter, train, None, weights_N, self._lengths_N)
        return self._score(network, self._to_score([train.questions[row] for row in held_N]))

    def _selection_accuracy(self, network: Network) -> float:
        assert self._loaded[1]
        scored = self._score(network, self._loaded[1])
        if "probe" in scored.outputs and self._model.settings.select_split is None:
            scored = replace(scored, outputs={**scored.outputs, "probe": self._unseen_by_probe_NK})
        return network.calibrate(scored).accuracy()

    @cached_property
    def _unseen_by_probe_NK(self) -> Array:
        """A blend's probe is fitted to the held-out slice too. These scores are a second one's."""
        probe = Blend(self._data.annotations.kind, self.shapes).probe
        stepped = {question.id for question in self._splits.train}
        kept_N = np.flatnonzero([question.id in stepped for question in self._splits.training])
        probe.solve(self._blended, self._links, kept_N)
        inputs, shapes = probe_part(self._reading.inputs), self._blended.shapes
        rows = self._rows(self._splits.select, inputs, _CPU, shapes)
        return self._score(probe, rows).outputs["scores"]

    def _score(self, network: Network, rows: Batches) -> Scored:
        kind, batch_size = self._data.annotations.kind, self._model.settings.batch_size
        return score(network, rows, kind, batch_size, self._model.batch_lengths(rows.questions))

    @cached_property
    def _lengths_N(self) -> Array | None:
        return self._model.batch_lengths(self._splits.train)

    @cached_property
    def _loaded(self) -> tuple[Batches, Batches | None]:
        """The rows that are read every epoch."""
        budget = feature_budget(self._device, self._model.settings.memory_gb)
        budget = self._train.keep_on_device(budget)
        if self._train.streamed:
            notify(f"Too large for memory, so streamed: {', '.join(self._train.streamed)}.")
        if not self._splits.select:
            return self._train, None
        select = self._to_score(self._splits.select)
        select.keep_on_device(budget)
        return self._train, select

    def _to_score(self, questions: Sequence[Question]) -> Batches:
        return self._rows(questions, self._reading.scoring, self._device, self.shapes)

    def _rows(
        self,
        questions: Sequence[Question],
        inputs: Mapping[str, Input],
        device: torch.device,
        shapes: Shapes | None = None,
    ) -> Batches:
        index, classes = self._reading.index, self._model.classes
        return Batches(questions, inputs, self._data, index, device, shapes, classes)
