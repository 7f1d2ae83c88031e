"""What a family of models gives the training loop.

A `Model` holds the settings, says which stored arrays it reads and builds a `Network`. The loop
does the rest: splits, batches, the optimiser, checkpoints and scoring.

Axes: B questions, K candidates, L the padded length of a ragged input, N all rows of a split.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

from reelcache.features.annotations import Annotations, Kind, Per, Question
from reelcache.features.common.rows import Array, Row
from reelcache.features.store import StageRecord
from reelcache.train.runs.scored import Scored
from reelcache.train.settings import TrainSettings

# One tensor for each `Input`, floats as float32 and integers as int64. Its leading axes are
#
#                   per media   per text
#   choices task    (B,)        (B, K)
#   pairs task      (B, 2)      (B,)
#   over classes    (B,)        (B,)
#
# and those of one row follow. A ragged input is padded with zeros and comes with
# "<name>.lengths". The loop adds:
#
#   "answer"  (B,)    -1 when scoring, so that a label cannot reach a score
#   "valid"   (B, K)  False for candidates that only pad; those repeat the first candidate
#   "media"   (B,) or (B, 2)  equal numbers for the same video
Batch: TypeAlias = Mapping[str, Tensor]

Stages: TypeAlias = Mapping[str, StageRecord]
# Of one row, without a ragged first axis. Where scores are over K classes, "classes" is (K,).
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Rows: TypeAlias = Mapping[str, Mapping[str, Row]]  # stage, then media or text id


@dataclass(frozen=True)
class Input:
    """One tensor of a batch, with a row for each video or each text.

    `arrays` name stored arrays, such as "text" or "objects.mask". `convert(item, *arrays)` makes
    the row from them, once if the table fits in memory; `item` is the `Text` or the media id. An
    input per text may also name arrays of its question's video. A ragged row must stay as long
    as the first of its arrays, unless it is `resized` or has none.
    """

    arrays: tuple[str, ...]
    per: Per = "media"
    convert: Callable[..., Array] | None = None
    ragged: bool = False
    resized: bool = False  # `convert` decides the length; all rows are made at once, and kept
    training_only: bool = False  # left out when scoring; given to `explain` where it is at hand
    may_be_absent: bool = False  # an absent row is no gap: if ragged it is empty, and else all NaN


class Network(nn.Module, ABC):
    """The weights and the maths. All randomness must come from torch's global generator."""

    # Whether a step may be replayed as a CUDA graph: it never reads a tensor's values in Python,
    # copies nothing from the host, and does the same work whenever `phase` and shapes are equal.
    capturable = False
    calibrates = False  # whether `calibrate` has anything to set

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Scores (B, K); the highest is the answer. The loop ignores those of padding."""

    @abstractmethod
    def losses(self, batch: Batch, phase: Any) -> Mapping[str, Tensor]:
        """Weighted scalars, under the same names throughout a phase. Their sum is minimised."""

    def phase(self, epoch: int) -> Hashable:
        """All that `losses` needs to know about an epoch, which counts from 0."""
        return None

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Fill buffers from the training rows, before the first epoch."""

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        """What a run keeps of each question: "scores", and any further (B, K) tensors."""
        return {"scores": self(batch)}

    def calibrate(self, selection: Scored) -> Scored:
        """Set buffers, such as τ, on the rows that choose the epoch, and score those again."""
        return selection

    def explain(self, batch: Batch, question: Question, rows: Rows) -> dict[str, Any]:
        """JSON that shows how the one question in `batch` was answered."""
        return {}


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
