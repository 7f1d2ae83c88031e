"""A model: its settings, the stored arrays that it reads, its network, and how that is fitted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch

from reelcache.features.annotations import Annotations, Kind, Question
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.store import Dataset, StageRecord
from reelcache.train.data.batches import Batches
from reelcache.train.data.plan import InputPlan
from reelcache.train.data.splits import Splits
from reelcache.train.interface import Input, Network, Shapes, Stages
from reelcache.train.loop.fitting import fit, score
from reelcache.train.loop.machine import feature_budget
from reelcache.train.runs.folder import Result, Run
from reelcache.train.scored import Scored
from reelcache.train.settings import TrainSettings

Embed: TypeAlias = Callable[[StageRecord, Sequence[str]], Array]


class TrainingData:
    """A model's rows, loaded once for all seeds. Making this loads no tables."""

    def __init__(
        self, model: "Model", data: Dataset, plan: InputPlan, splits: Splits, device: torch.device
    ) -> None:
        self._model, self.data, self.plan, self.splits = model, data, plan, splits
        self.device, self.task = device, task_of(data.annotations.kind)
        self.train = self.batches(splits.train, plan.inputs, device)
        self.shapes = self.train.shapes

    def batches(
        self,
        questions: Sequence[Question],
        inputs: Mapping[str, Input],
        device: torch.device,
        shapes: Shapes | None = None,
    ) -> Batches:
        index, classes = self.plan.index, self._model.classes
        return Batches(questions, inputs, self.data, index, device, shapes, classes, self.task)

    @cached_property
    def loaded(self) -> tuple[Batches, Batches | None]:
        """The training and selecting rows, on the device as far as they fit."""
        budget = feature_budget(self.device, self._model.settings.memory_gb)
        budget = self.train.keep_on_device(budget)
        if self.train.streamed:
            notify(f"Too large for memory, so streamed: {', '.join(self.train.streamed)}.")
        if not self.splits.select:
            return self.train, None
        select = self.batches(self.splits.select, self.plan.scoring, self.device, self.shapes)
        select.keep_on_device(budget)
        return self.train, select


class Model(ABC):
    """A backbone, alone or behind a method, with its settings."""

    settings: TrainSettings
    classes: Sequence[str] = ()  # set by the loop, where the task has them
    embed: Embed | None = None  # the stages' text towers, set likewise
    read_before: frozenset[str] = frozenset()  # the stages of a run that goes on, likewise
    prefers_folds = False  # whether it fits so quickly that small data is cross-validated

    @abstractmethod
    def inputs(self, stages: Stages) -> Mapping[str, Input]:
        """What a batch holds, by name. The loop reports stages that `stages` lacks.

        A finished run passes only the stages that were named here, and must get the same answer.
        """

    @abstractmethod
    def build(self, shapes: Shapes, stages: Stages) -> Network:
        """A freshly initialised network on the CPU; `shapes` has one entry an input."""

    def fit(self, rows: TrainingData, seed: int, run: Run | None = None) -> Network:
        """By the training loop. It keeps its epochs in any `run`, and resumes from there."""
        settings, (train, select) = self.settings.model_copy(update={"seed": seed}), rows.loaded
        annotations = rows.data.annotations

        def selection_accuracy(network: Network) -> float:
            assert select
            lengths_N = self.batch_lengths(select.questions)
            scored = score(network, select, annotations.kind, settings.batch_size, lengths_N)
            return rows.task.metric.lead(network.calibrate(scored).accuracy(), 0)

        return fit(
            run,
            lambda: self.initial_network(rows, seed).to(rows.device),
            settings,
            train,
            selection_accuracy if select else None,
            self.sampling_weights(train.questions, annotations),
            self.batch_lengths(train.questions),
        )[0]

    def initial_network(self, rows: TrainingData, seed: int) -> Network:
        """As the first step finds it."""
        torch.manual_seed(seed)
        return self.build(rows.shapes, rows.plan.shown)

    def adapt_splits(self, splits: Splits) -> Splits:
        """Which rows do what, if `fit` does not choose an epoch."""
        return splits

    def questions(self, annotations: Annotations) -> list[Question]:
        """The rows of the task, of all splits."""
        return list(annotations.questions.values())

    def pose(self, question: Question) -> Question:
        """A user's new question in the form of those rows."""
        return question

    def sampling_weights(self, questions: Sequence[Question], data: Annotations) -> Array | None:
        """How often to draw each training row. None draws each once an epoch."""
        return None

    def batch_lengths(self, questions: Sequence[Question]) -> Array | None:
        """A length for each training row, if batches should hold like lengths."""
        return None

    def derived_settings(self, training: Sequence[Question], stages: Stages) -> dict[str, Any]:
        """Defaults that follow the data, for a new run. They must not change `inputs`."""
        return {}

    def warnings(self, stages: Stages) -> list[str]:
        """What every result must say, such as that a stand-in was used."""
        return []

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> Result:
        """Figures to report beside a split's accuracy."""
        return {}

    def analyse(
        self,
        network: Network,
        report: Scored,
        select: Scored | None,
        training: Sequence[Question],
        data: Annotations,
    ) -> dict[str, Any]:
        """JSON for the run's report. The questions whose ids are under "cases" get explained."""
        return {}


@dataclass(frozen=True)
class Family:
    """The models of one task. MODEL is `[method+]backbone[+backbone]`.

    A backbone is one of `backbones` or, written `file.py:Class`, a subclass of `backbone_type`.
    `create(method, backbones, values, kind)` parses the user's `values` into settings.
    """

    methods: tuple[str, ...]
    backbones: Mapping[str, type[Any]]
    backbone_type: type[Any]
    create: Callable[[str | None, Sequence[type[Any]], Mapping[str, Any], Kind], Model]
    probe: Callable[[Mapping[str, Any], Kind], Model] | None = None  # if not the usual one
