"""A picture, an animation or a folder of frames as a video."""

import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from reelcache.extract.media.container import KEPT_PIXELS, check_duration
from reelcache.extract.media.geometry import Geometry
from reelcache.extract.media.pictures import first_frame, images, upright_rgb
from reelcache.extract.media.readers.interface import RATE_WITHOUT_CLOCK, Reader
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.media_files import RATE_FILE, frame_files, is_timed
from reelcache.features.common.rows import Array

# Seconds for which a frame without a delay is shown, as FFmpeg has them; 0.1 in other formats.
_DEFAULT_DELAYS = {"PNG": 1 / 15, "TIFF": 1 / RATE_WITHOUT_CLOCK}


class AnimationReader(Reader):
    """Only decoding tells the frames' delays, so opening decodes them all."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._kept: list[Array] = []  # the first frames
        self._walk: Generator[Image.Image, None, None] | None = None
        self._upcoming = 0  # the frame that `_walk` yields next
        delays, pixels = [], 0
        for image in images(path):
            stated = image.info.get("duration", 0) / 1000
            delays.append(stated or _DEFAULT_DELAYS.get(str(image.format), 0.1))
            if pixels <= KEPT_PIXELS:
                self._kept.append(upright_rgb(image))
            pixels += image.width * image.height
            self.has_clock = len(delays) == 1 or image.format != "TIFF"
        if not delays:
            raise MediaError("has no frame that can be decoded")
        self.times = np.cumsum([0.0, *delays[:-1]]).round(6)
        self.end = self.file_end = sum(delays)
        check_duration(self.end)
        self.geometry = Geometry(self._kept[0].shape[:2])

    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        for index in indices.tolist():
            yield index, self._kept[index] if index < len(self._kept) else self._walk_to(index)

    def close(self) -> None:
        if self._walk:
            self._walk.close()

    def _walk_to(self, index: int) -> Array:
        walk, self._walk = self._walk, None  # an error or an interrupt ends the walk
        if walk is None or index < self._upcoming:
            walk, self._upcoming = images(self._path), 0
        for _ in range(index - self._upcoming + 1):
            if (image := next(walk, None)) is None:
                raise MediaError("changed while it was being read")
        assert image
        self._walk, self._upcoming = walk, index + 1
        return upright_rgb(image)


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
