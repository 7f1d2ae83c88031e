"""What a stage yields for one item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# Named arrays, the stage's main one first. Only an array's first axis may differ between items.
Row: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Absent:
    """The item has nothing for the stage to read. This is stored, and is not a failure."""

    reason: str


@dataclass(frozen=True)
class Failure:
    """The item could not be computed. Nothing is stored, so a rerun tries it again."""

    reason: str


def layer_name(number: int | str) -> str:
    """Of an array from inside an encoder. It has the leading axes of "features"."""
    return f"layer{number}"


def is_finite(array: Array) -> bool:
    if array.dtype == np.float16:  # NumPy has no fast float16 loop, so look at the exponent bits
        return bool(np.maximum.reduce(array.view(np.uint16) & 0x7FFF, None, initial=0) < 0x7C00)
    return bool(np.isfinite(array).all())
