"""What a network is given, and what it gives the training loop.

Axes: B questions, K candidates, L the padded length of a ragged input, N all rows of a split.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Per, Question
from reelcache.features.common.rows import Array, Row
from reelcache.features.store import StageRecord
from reelcache.features.tasks.interface import Task
from reelcache.train.scored import Scored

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
#   "answer"  (B,)    the task's targets; -1 when scoring, so that a label cannot reach a score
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
    task = Task()  # whose loss it minimises

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Scores (B, K); the task decides by them, and ignores those of padding."""

    def losses(self, batch: Batch, phase: Any) -> Mapping[str, Tensor]:
        """Weighted scalars, under the same names throughout a phase. Their sum is minimised."""
        return {"answer": self.task.loss(self(batch), batch["valid"], batch["answer"]).mean()}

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

    def explain(self, batch: Batch, question: Question, rows: Rows) -> Mapping[str, object]:
        """How the one question in `batch` was answered, as a `runs.folder.Explanation`."""
        return {}


class Standardise(nn.Module):
    """Concatenates the named inputs, each centred and of unit variance as a whole in training.

    Encoders differ a hundredfold in scale. Unlike batch norm this is right from the first step,
    and leaves a nearly constant feature small.
    """

    scale_D: Tensor
    shift_D: Tensor
    _sums_2D: Tensor  # of the values and of their squares

    def __init__(self, names: Sequence[str], shapes: Shapes) -> None:
        super().__init__()
        self.names, self._widths = names, [shapes[name][-1] for name in names]
        self.width = sum(self._widths)
        self.register_buffer("scale_D", torch.ones(self.width))
        self.register_buffer("shift_D", torch.zeros(self.width))
        self._count = 0
        self.register_buffer("_sums_2D", torch.zeros(2, self.width).double(), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        return torch.addcmul(self.shift_D, self._joined(batch), self.scale_D)

    def observe(self, batch: Batch) -> None:
        values = self._joined(batch)
        if (lengths := batch.get(f"{self.names[0]}.lengths")) is not None:
            values = values[~padding_mask(values, lengths)]
        values_ND = values.flatten(0, -2).double()
        self._count += len(values_ND)
        self._sums_2D += torch.stack([values_ND.sum(0), values_ND.square().sum(0)])

    def settle(self) -> None:
        """Take the statistics of all that was observed."""
        mean_D, squares_D = self._sums_2D / max(1, self._count)
        variance_D = squares_D - mean_D.square()
        whole_D = torch.cat(
            [part.mean().expand_as(part) for part in variance_D.split(self._widths)]
        )
        self.scale_D.copy_(torch.where(whole_D > 1e-10, whole_D.rsqrt(), 1))
        self.shift_D.copy_(-mean_D * self.scale_D)

    def _joined(self, batch: Batch) -> Tensor:
        parts = [batch[name] for name in self.names]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def padding_mask(tokens: Tensor, lengths: Tensor) -> Tensor:
    """True for padding. `tokens` is (..., L, D) and `lengths` is (...)."""
    return torch.arange(tokens.shape[-2], device=tokens.device) >= lengths[..., None]
