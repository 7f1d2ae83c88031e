"""Turns a decoded frame into upright RGB pixels of the wanted size."""

import threading
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from av import VideoFrame
from av.video.reformatter import VideoReformatter
from PIL import Image

from reelcache.extract.media.container import check_pixels
from reelcache.extract.media.requests import Filter, ShortSide, Size
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on ARM
    simd = None

MAX_RESULT_GIB = 8


@dataclass(frozen=True)
class Geometry:
    """How stored pixels are shown: transposed first, then flipped."""

    size: tuple[int, int]  # upright, with square pixels
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: VideoFrame, pixel_aspect: Fraction | None) -> Self:
        height, width = frame.height, max(round(frame.width * (pixel_aspect or 1)), 1)
        check_pixels(height, width)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls((height, width))
        # The matrix shows the stored point (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls((width, height), True, b < 0, c < 0)
        return cls((height, width), False, d < 0, a < 0)

    def upright(self, pixels_HWC: Array) -> Array:
        if self.transposed:
            pixels_HWC = pixels_HWC.swapaxes(0, 1)
        return pixels_HWC[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


class Colours:
    """Converts to RGB by the frame's own matrix and range, as the ffmpeg program does."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def rgb(self, frame: VideoFrame) -> Array:
        converted = self._reformatter.reformat(
            frame, format="rgb24", interpolation="BICUBIC", threads=1
        )
        return converted.to_ndarray()


class Canvas:
    """Room for `count` upright frames of one size. Several threads may paint at once."""

    def __init__(self, geometry: Geometry, count: int, size: Size, filter: Filter) -> None:
        self._geometry = geometry
        self._size = size(geometry.size) if isinstance(size, ShortSide) else size or geometry.size
        crop = isinstance(size, ShortSide) and size.crop
        kept = (min(self._size),) * 2 if crop else self._size
        starts = [round((whole - part) / 2) for whole, part in zip(self._size, kept, strict=True)]
        self._crop = tuple(slice(at, at + part) for at, part in zip(starts, kept, strict=True))
        check_pixels(*self._size)
        gibibytes = count * kept[0] * kept[1] * 3 / 2**30
        if gibibytes > MAX_RESULT_GIB:
            raise MediaError(
                f"would need {gibibytes:,.0f} GiB for {count:,} frames of {kept[1]}×{kept[0]}; "
                f"the limit is {MAX_RESULT_GIB} GiB a call, so ask for fewer or smaller frames"
            )
        self.pixels = np.empty((count, *kept, 3), np.uint8)
        stored_size = self._size[::-1] if geometry.transposed else self._size
        self._fast = _SimdResizer(*stored_size) if simd and filter == "fast" else None

    def paint(self, position: int | Array, stored_HWC: Array) -> None:
        if self._fast:  # turning is cheaper after shrinking
            upright_HWC = self._geometry.upright(self._fast(stored_HWC))
        else:
            upright_HWC = _resize_with_pillow(self._geometry.upright(stored_HWC), *self._size)
        self.pixels[position] = upright_HWC[self._crop]


def _resize_with_pillow(pixels_HWC: Array, height: int, width: int) -> Array:
    return np.asarray(Image.fromarray(pixels_HWC).resize((width, height), Image.Resampling.BICUBIC))


class _SimdResizer(threading.local):
    """Pillow's kernel (Catmull-Rom, widened to antialias), apart from rounding.

    FFmpeg's own scaler is no faster, and moves ResNet features to a cosine of 0.994.
    """

    def __init__(self, height: int, width: int) -> None:
        self._shape = (height, width, 3)
        self._resizer = simd.Resizer()
        self._target = simd.ImageData(width, height, simd.PixelType.U8x3)
        self._options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom))

    def __call__(self, pixels_HWC: Array) -> Array:
        if pixels_HWC.shape == self._shape:
            return pixels_HWC
        height, width, _ = pixels_HWC.shape
        source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels_HWC.tobytes())
        self._resizer.resize(source, self._target, self._options)
        return np.frombuffer(self._target.get_buffer(), np.uint8).reshape(self._shape)
