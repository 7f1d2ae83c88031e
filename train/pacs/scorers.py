"""The interface of a PACS backbone, and the parts that the built-in ones share.

Axes: B questions, 2 objects, K candidates (the 2 objects, or 18 materials), D and H widths.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.common.settings import Settings
from reelcache.train.data.columns import mean_vector
from reelcache.train.interface import Batch, Input, Shapes, Stages
from reelcache.train.pacs.settings import Modality, PacsSettings


@dataclass(frozen=True)
class Setup:
    """What a scorer is built for. The visual branch of CF-PACR has no "audio" in `modalities`."""

    settings: PacsSettings
    stages: Stages
    modalities: tuple[Modality, ...]
    classes: int | None  # of the first object's material; None to choose between the two objects


class Scorer(nn.Module, ABC):
    """Gives each candidate one raw logit. Subclass it for a backbone of your own."""

    hears: ClassVar[bool] = True  # whether it can use audio at all
    capturable: ClassVar[bool] = False  # as `Network.capturable`
    defaults: ClassVar[Mapping[str, object]] = {}  # settings, when it trains alone
    settings_mixin: ClassVar[type[Settings] | None] = None  # further settings of its own

    @classmethod
    def derived_settings(cls, settings: Any, questions: int) -> dict[str, Any]:
        """Defaults that follow the number of training questions, also behind CF-PACR."""
        return {}

    @classmethod
    @abstractmethod
    def inputs(cls, setup: Setup) -> Mapping[str, Input]:
        """What it reads. Media inputs arrive as (B, 2, ...), text inputs as (B, ...)."""

    @abstractmethod
    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """(B, K)."""

    def loss(self, scores_BK: Tensor, answer_B: Tensor) -> Tensor:
        """When it trains alone."""
        return F.cross_entropy(scores_BK, answer_B)

    @classmethod
    def warnings(cls, setup: Setup) -> list[str]:
        return []


def object_vector(array: str) -> Input:
    """One vector an object: the mean over any clips and frames."""
    return Input((array,), convert=mean_vector)


def question_vector(array: str, stages: Stages) -> Input:
    """One vector a question, pooled as its encoder intends."""
    pooling = stages[array].info.get("pooling", "first") if array in stages else "first"
    if pooling not in _POOLINGS:
        raise UsageError(
            f"The model of {array} does not say how to pool its tokens. Extract again with "
            f"--set {array}.pooling=mean (or first, or last) and --replace."
        )
    return Input((array,), per="text", convert=_POOLINGS[pooling])


def first_present(stages: Stages, *names: str) -> str:
    """The first of the stages that the dataset has; the last, if it has none."""
    return next((name for name in names if name in stages), names[-1])


def _token(place: int, _: object, row: Array) -> Array:
    vector_D: Array = row.reshape(-1, row.shape[-1])[place].astype(np.float32)
    return vector_D


_POOLINGS: dict[str, Callable[..., Array]] = {
    "mean": mean_vector,
    "first": partial(_token, 0),
    "last": partial(_token, -1),
}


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
