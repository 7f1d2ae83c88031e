"""A folder of frames as a video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reelcache.extract.media.formats.pictures import first_frame
from reelcache.extract.media.pixels.geometry import Geometry
from reelcache.extract.media.readers.interface import RATE_WITHOUT_CLOCK, Reader
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets.files import frame_files


class FolderReader(Reader):
    has_clock = False

    def __init__(self, folder: Path) -> None:
        try:
            self._files = frame_files(folder)
        except UsageError:
            raise MediaError("is a folder that cannot be listed") from None
        if not self._files:
            raise MediaError("is neither a regular file nor a folder with pictures in it")
        self.times = np.arange(len(self._files)) / RATE_WITHOUT_CLOCK
        self.end = self.file_end = len(self._files) / RATE_WITHOUT_CLOCK
        self.geometry = Geometry(self._frame(0).shape[:2])

    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        return ((index, self._frame(index)) for index in indices.tolist())

    def independent_runs(self, indices: Array) -> list[Array]:
        return np.split(indices, range(1, len(indices)))

    def _frame(self, index: int) -> Array:
        try:
            return first_frame(self._files[index])
        except MediaError as error:
            raise MediaError(f"has a frame, {self._files[index].name}, that {error}") from None
