"""The interface of a PACS backbone, and the parts that the built-in ones share.

Axes: B questions, 2 objects, K candidates (the 2 objects, or 18 materials), D and H widths.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.rows import Array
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
    return Input((array,), convert=_mean_vector)


def question_vector(array: str, stages: Stages) -> Input:
    """One vector a question, pooled as its encoder intends."""
    by_mean = array in stages and stages[array].info.get("pooling") == "mean"
    return Input((array,), per="text", convert=_mean_vector if by_mean else _first_vector)


def first_present(stages: Stages, *names: str) -> str:
    """The first of the stages that the dataset has; the last, if it has none."""
    return next((name for name in names if name in stages), names[-1])


def _mean_vector(_: object, row: Array) -> Array:
    vector_D: Array = row.reshape(-1, row.shape[-1]).mean(0, dtype=np.float32)
    return vector_D


def _first_vector(_: object, row: Array) -> Array:
    vector_D: Array = row.reshape(-1, row.shape[-1])[0].astype(np.float32)
    return vector_D


class Standardise(nn.Module):
    """Centres the input `name` on the training rows and gives it unit variance as a whole.

    Encoders differ a hundredfold in scale. Unlike batch norm this is right after a few steps, and
    leaves a nearly constant feature small.
    """

    mean_D: Tensor
    scale: Tensor

    def __init__(self, name: str, shapes: Shapes) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("mean_D", torch.zeros(shapes[name][-1]))
        self.register_buffer("scale", torch.ones(()))
        self._sums: Tensor | int = 0  # of ones, values and squares

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.name] - self.mean_D) * self.scale

    def observe(self, batch: Batch) -> None:
        values = batch[self.name]
        if (lengths := batch.get(f"{self.name}.lengths")) is not None:
            values = values[~padding_mask(values, lengths)]
        values_ND = values.flatten(0, -2).double()
        self._sums += torch.stack([(values_ND**power).sum(0) for power in range(3)])
        count_D, sum_D, squares_D = self._sums
        self.mean_D.copy_(sum_D / count_D)
        variance = (squares_D / count_D - (sum_D / count_D) ** 2).mean()
        self.scale.copy_(torch.where(variance > 1e-12, variance.rsqrt(), 1))


def padding_mask(tokens: Tensor, lengths: Tensor) -> Tensor:
    """True for padding. `tokens` is (..., L, D) and `lengths` is (...)."""
    return torch.arange(tokens.shape[-2], device=tokens.device) >= lengths[..., None]
