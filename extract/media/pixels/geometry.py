"""How a file says that its stored pixels are to be shown."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from av import VideoFrame

from reelcache.extract.media.container import check_pixels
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
