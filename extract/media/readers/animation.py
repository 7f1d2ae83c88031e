"""A picture or an animation as a video."""

from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from reelcache.extract.media.container import KEPT_PIXELS, check_duration
from reelcache.extract.media.formats.pictures import images, upright_rgb
from reelcache.extract.media.pixels.geometry import Geometry
from reelcache.extract.media.readers.interface import RATE_WITHOUT_CLOCK, Reader
from reelcache.features.common.errors import MediaError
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
