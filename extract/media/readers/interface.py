"""What every reader of frames offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

from reelcache.extract.media.geometry import Geometry
from reelcache.features.common.rows import Array

RATE_WITHOUT_CLOCK = 25  # frames a second


class Reader(ABC):
    times: Array  # (T,) when each frame appears, in seconds from the file's start
    end: float  # when the last one leaves
    file_end: float  # later than that if the sound goes on
    geometry: Geometry
    has_clock = True  # else its times are a convention

    @abstractmethod
    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """The RGB pixels, as stored, of distinct ascending frames."""

    def independent_runs(self, indices: Array) -> list[Array]:
        """Distinct ascending frames, cut into runs that need nothing of each other."""
        return [indices]

    def twin(self) -> Self:
        """A reader of the same file for another thread, if there are independent runs."""
        return self

    def close(self) -> None:  # noqa: B027 (not every reader holds a file)
        pass
