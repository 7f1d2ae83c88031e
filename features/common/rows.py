"""What a stage yields for one item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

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
