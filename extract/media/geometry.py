"""How a file's stored pixels are to be shown, and making them upright and of the wanted size."""

import threading
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from av import VideoFrame
from PIL import Image

from reelcache.extract.media.container import check_pixels
from reelcache.extract.media.requests import Filter, Kernel, ShortSide, Size
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array


@dataclass(frozen=True)
class Geometry:
    """How stored pixels are shown: transposed first, then flipped."""

    size: tuple[int, int]  # upright, with square pixels
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: VideoFrame, size: tuple[int, int], pixel_aspect: Fraction | None) -> Self:
        """`size` is what is left of the frame after cropping."""
        height, width = size[0], max(round(size[1] * (pixel_aspect or 1)), 1)
        check_pixels(height, width)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls((height, width))
        # The matrix shows the stored point (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls((width, height), True, b < 0, c < 0)
        return cls((height, width), False, d < 0, a < 0)

    @classmethod
    def of_exif(cls, size: tuple[int, int], orientation: int) -> Self:
        transposed = orientation in (5, 6, 7, 8)
        flips = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        return cls(size[::-1] if transposed else size, transposed, *flips)

    def upright(self, pixels_HWC: Array) -> Array:
        if self.transposed:
            pixels_HWC = pixels_HWC.swapaxes(0, 1)
        return pixels_HWC[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on ARM
    simd = None

# Once glibc has freed a large block, it keeps smaller ones for reuse. Until then it hands each
# frame's copies back to the system, and faulting them in again takes longer than the resizing.
np.empty(30 * 2**20, np.uint8)

MAX_RESULT_GIB = 8

_SIMD_KERNELS = {"bicubic": "catmull_rom", "bilinear": "bilinear"}


class Resizer:
    """Several threads may use one at once. A result is valid until that thread's next call."""

    def __init__(
        self, geometry: Geometry, size: Size, filter: Filter, kernel: Kernel = "bicubic"
    ) -> None:
        self._geometry, self._kernel = geometry, Image.Resampling[kernel.upper()]
        self._size = size(geometry.size) if isinstance(size, ShortSide) else size or geometry.size
        check_pixels(*self._size)
        crop = isinstance(size, ShortSide) and size.crop
        kept = (min(self._size),) * 2 if crop else self._size
        starts = [round((whole - part) / 2) for whole, part in zip(self._size, kept, strict=True)]
        self._crop = tuple(slice(at, at + part) for at, part in zip(starts, kept, strict=True))
        self._kept, self.frame_bytes = kept, kept[0] * kept[1] * 3
        stored_size = self._size[::-1] if geometry.transposed else self._size
        fast = simd and filter == "fast" and kernel in _SIMD_KERNELS
        self._fast = _SimdResizer(*stored_size, _SIMD_KERNELS[kernel]) if fast else None

    def room_for(self, count: int) -> Array:
        height, width = self._kept
        if (gibibytes := count * self.frame_bytes / 2**30) > MAX_RESULT_GIB:
            raise MediaError(
                f"would need {gibibytes:,.0f} GiB for {count:,} frames of {width}×{height}; "
                f"the limit is {MAX_RESULT_GIB} GiB a call, so ask for fewer or smaller frames"
            )
        return np.empty((count, height, width, 3), np.uint8)

    def __call__(self, stored_HWC: Array) -> Array:
        if self._fast:  # turning is cheaper after shrinking
            return self._geometry.upright(self._fast(stored_HWC))[self._crop]
        photo = Image.fromarray(self._geometry.upright(stored_HWC))
        return np.asarray(photo.resize(self._size[::-1], self._kernel))[self._crop]


class _SimdResizer(threading.local):
    """Pillow's kernels (widened to antialias), apart from rounding.

    FFmpeg's own scaler is no faster, and moves ResNet features to a cosine of 0.994.
    """

    def __init__(self, height: int, width: int, kernel: str) -> None:
        self._shape = (height, width, 3)
        self._resizer = simd.Resizer()
        self._target = simd.ImageData(width, height, simd.PixelType.U8x3)
        algorithm = simd.ResizeAlg.convolution(getattr(simd.FilterType, kernel))
        self._options = simd.ResizeOptions(algorithm)

    def __call__(self, pixels_HWC: Array) -> Array:
        if pixels_HWC.shape == self._shape:
            return pixels_HWC
        height, width, _ = pixels_HWC.shape
        source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels_HWC.tobytes())
        self._resizer.resize(source, self._target, self._options)
        return np.frombuffer(self._target.get_buffer(), np.uint8).reshape(self._shape)
