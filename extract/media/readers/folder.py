"""A folder of frames as a video."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reelcache.extract.media.formats.pictures import first_frame
from reelcache.extract.media.pixels.geometry import Geometry
from reelcache.extract.media.readers.interface import RATE_WITHOUT_CLOCK, Reader
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets.files import RATE_FILE, frame_files, is_timed


class FolderReader(Reader):
    def __init__(self, folder: Path) -> None:
        try:
            self._files = frame_files(folder)
        except UsageError:
            raise MediaError("is a folder that cannot be listed") from None
        if not self._files:
            raise MediaError("is neither a regular file nor a folder with pictures in it")
        self.has_clock = is_timed(self._files)
        rate = _stated_rate(self._files.pop()) if self.has_clock else RATE_WITHOUT_CLOCK
        if self.has_clock:
            _check_even(self._files)
        self.times = np.arange(len(self._files)) / rate
        self.end = self.file_end = len(self._files) / rate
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


def _stated_rate(file: Path) -> float:
    try:
        frames, _, seconds = file.read_text("utf-8-sig").replace(",", ".").partition("/")
        rate = float(frames) / float(seconds or 1)
    except (OSError, ValueError, ArithmeticError):
        rate = 0
    if not 0 < rate < math.inf:
        raise MediaError(
            f"has a {RATE_FILE} that cannot be read as frames a second; "
            "write just a number such as 3, 29.97 or 30000/1001, as UTF-8"
        )
    return rate


def _check_even(frames: list[Path]) -> None:
    """After a gap in the numbering, every frame would get too early a time."""
    numbers = [re.findall("[0-9]{1,18}", frame.stem) for frame in frames]
    steps_T = np.diff([int(found[-1]) for found in numbers if found])
    if len(steps_T) == len(frames) - 1 > 0 and steps_T.max() > 1.5 * steps_T.min() > 0:
        raise MediaError(
            f"lacks frames after {frames[steps_T.argmax()].name}, so one rate cannot time them; "
            f"restore them, or remove its {RATE_FILE}"
        )
