"""A model: its settings, the stored arrays that it reads, its network, and how that is fitted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reelcache.features.annotations import Annotations, Kind, Question
from reelcache.features.common.rows import Array
from reelcache.train.interface import Input, Network, Shapes, Stages
from reelcache.train.scored import Scored
from reelcache.train.settings import TrainSettings


class Model(ABC):
    """A backbone, alone or behind a method, with its settings."""

    settings: TrainSettings
    classes: Sequence[str] = ()  # set by the loop, where the task has them

    @abstractmethod
    def inputs(self, stages: Stages) -> Mapping[str, Input]:
        """What a batch holds, by name. The loop reports stages that `stages` lacks.

        A finished run passes only the stages that were named here, and must get the same answer.
        """

    @abstractmethod
    def build(self, shapes: Shapes, stages: Stages) -> Network:
        """A freshly initialised network on the CPU; `shapes` has one entry an input."""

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

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> dict[str, Any]:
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
