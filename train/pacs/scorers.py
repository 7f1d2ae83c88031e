"""The interface of a PACS backbone, and the parts that the built-in ones share.

Axes: B questions, 2 objects, K candidates (the 2 objects, or 18 materials), D and H widths.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.common.settings import Settings
from reelcache.train.data.batches import mean_vector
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
