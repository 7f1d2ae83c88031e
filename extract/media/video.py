"""Random access to the frames of a video file."""

import operator
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, SupportsIndex, get_args

import numpy as np

from reelcache.extract.media.container import naming
from reelcache.extract.media.geometry import Resizer
from reelcache.extract.media.pool import usable_cores
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.readers.opening import open_reader
from reelcache.extract.media.requests import Filter, Size
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.rows import Array

_MOST_THREADS = 8


class FrameIndexError(UsageError, IndexError):
    """The video has no such frame."""


class Video:
    """The frames that really decode, upright and in RGB. Raises `MediaError` for a broken file.

    Up to `threads` groups of pictures are decoded at once; 0 is one for each core.
    """

    def __init__(self, path: str | Path, threads: int = 0) -> None:
        self.path = Path(path)
        self._open = partial(open_reader, self.path.absolute())
        self._threads = threads or min(usable_cores(), _MOST_THREADS)
        with naming(self.path):
            reader = self._open()
        # By process. A forked child shares its parent's file position and lacks its threads.
        self._readers = {os.getpid(): [reader]}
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
        positions = dict(zip(distinct_U.tolist(), np.split(order_N, starts_U[1:]), strict=False))
        with self._lock, naming(self.path):
            if self._closed:
                raise UsageError(f"{self.path} is closed; read frames inside the `with` block.")
            readers = self._readers[os.getpid()] = self._readers.get(os.getpid()) or [self._open()]
            resizer = Resizer(readers[0].geometry, _checked(size), filter)
            pixels = resizer.room_for(len(wanted_N))

            def resize_into(index: int, stored_HWC: Array) -> None:
                pixels[positions[index]] = resizer(stored_HWC)

            runs = readers[0].independent_runs(distinct_U) if self._threads > 1 else [distinct_U]
            threads = min(self._threads, len(runs))
            readers += [readers[0].twin() for _ in range(threads - len(readers))]
            _read(resize_into, runs, readers[:threads])
        return pixels

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for reader in self._readers.pop(os.getpid(), ()):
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


def _read(
    resize_into: Callable[[int, Array], None], runs: list[Array], readers: list[Reader]
) -> None:
    """Each reader takes runs of frames, on a thread of its own, until none is left."""
    pending = iter(runs)

    def work(reader: Reader) -> None:
        try:
            for run in pending:
                for index, stored_HWC in reader.read(run):
                    resize_into(index, stored_HWC)
        finally:
            runs.clear()  # after an error or an interrupt, the others stop too

    with ThreadPoolExecutor(len(readers)) as pool:
        others = pool.map(work, readers[1:])
        work(readers[0])
        list(others)


def _checked(size: Size) -> Size:
    if size is None or callable(size):
        return size
    sides = np.asarray(size)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise UsageError(f"size is (height, width) in whole pixels, not {size!r}.")
    return int(sides[0]), int(sides[1])
