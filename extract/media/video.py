"""Random access to the frames of a video file."""

import operator
import os
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Self, SupportsIndex, get_args

import numpy as np

from reelcache.extract.media.container import naming
from reelcache.extract.media.picture import Canvas
from reelcache.extract.media.reader import Reader
from reelcache.extract.media.requests import Filter, Size
from reelcache.features.errors import UsageError, unknown
from reelcache.features.rows import Array


class FrameIndexError(UsageError, IndexError):
    """The video has no such frame."""


class Video:
    """The frames that really decode, upright and in RGB. Raises `MediaError` for a broken file.

    `threads` decode together; 0 is one for each core.
    """

    def __init__(self, path: str | Path, threads: int = 0) -> None:
        self.path = Path(path)
        self._open = partial(Reader, self.path.absolute(), threads)
        with naming(self.path):
            reader = self._open()
        # By process. A forked child shares its parent's file position and lacks its threads.
        self._readers = {os.getpid(): reader}
        self._lock = threading.Lock()
        self._closed = False
        self.times = reader.times  # of each frame, in seconds from the file's start
        self.size = reader.geometry.size  # height, width

    def __len__(self) -> int:
        return len(self.times)

    def frames(
        self, indices: Iterable[SupportsIndex], size: Size = None, filter: Filter = "fast"
    ) -> Array:
        """(frames, height, width, 3) uint8. `size` is (height, width), and squashes the frame."""
        if filter not in get_args(Filter):
            raise unknown("filter", filter, get_args(Filter))
        wanted_N = np.array([self._resolve(index) for index in indices], np.int64)
        order_N = np.argsort(wanted_N)
        distinct_U, starts_U = np.unique(wanted_N[order_N], return_index=True)
        positions = iter(np.split(order_N, starts_U[1:]))
        with self._lock, naming(self.path):
            if self._closed:
                raise UsageError(f"{self.path} is closed; read frames inside the `with` block.")
            reader = self._readers[os.getpid()] = self._readers.get(os.getpid()) or self._open()
            canvas = Canvas(reader.geometry, len(wanted_N), _checked(size), filter)
            for _, stored_HWC in reader.read(distinct_U):
                canvas.paint(next(positions), stored_HWC)
        return canvas.pixels

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if reader := self._readers.pop(os.getpid(), None):
                reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _resolve(self, index: SupportsIndex) -> int:
        try:
            return range(len(self))[operator.index(index)]
        except IndexError:
            raise FrameIndexError(
                f"{self.path} has frames 0 to {len(self) - 1}, and no frame {index}."
            ) from None
        except TypeError:
            raise UsageError(f"A frame index is a whole number, not {index!r}.") from None


def _checked(size: Size) -> Size:
    if size is None or callable(size):
        return size
    sides = np.asarray(size)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise UsageError(f"size is (height, width) in whole pixels, not {size!r}.")
    return int(sides[0]), int(sides[1])
