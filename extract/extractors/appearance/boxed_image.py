"""Any image network on an object's middle frame, prepared as the PACS baselines prepare it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.image_model import load_image_model, locate_image_model
from reelcache.extract.extractors.frames import Pixels, ReadsFrames, SquareNetwork
from reelcache.extract.media.requests import FrameRequest, Kernel, ShortSide
from reelcache.extract.media.sampling import Spread
from reelcache.features.annotations import Box
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array, Row
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

_ENLARGEMENT = 1.25
_FRAME_SIDE = 720  # the short side of PACS's frames


class BoxedImage(ReadsFrames):
    stored_as: ClassVar = "image"
    reads: ClassVar = "image"

    outline: bool = True  # draw the box in red
    zoom: bool = True  # keep only a square around the box
    fit: Literal["crop", "squash"] = "crop"  # how a picture that is not square becomes so
    size: Pixels | None = None

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size)

    def request(self, model: SquareNetwork) -> FrameRequest:
        return FrameRequest(Spread(1), decoder=self.decoder)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Row]:
        pictures = [
            self.picture(s.frames.pixels[0], s.box, model.size, model.kernel)[None] for s in samples
        ]
        for sample, outputs in zip(samples, model.run(pictures, keep=["features"]), strict=True):
            yield {"features": outputs["features"][0], "times": sample.frames.times[0]}

    def picture(
        self, frame_HW3: Array, box: Box | None, size: int, kernel: Kernel = "bicubic"
    ) -> Array:
        """What the network sees. Without a box, that is the whole frame."""
        from PIL import Image, ImageDraw

        image = Image.fromarray(frame_HW3)
        if box is not None:
            x0, y0, x1, y1 = _in_pixels(box, *image.size)
            if self.outline:
                # OpenCV's line of thickness 2 covers the edge and one pixel on either side.
                spread = round(min(image.size) / _FRAME_SIDE)
                outer = (x0 - spread, y0 - spread, x1 + spread, y1 + spread)
                ImageDraw.Draw(image).rectangle(outer, outline="red", width=2 * spread + 1)
            if self.zoom:
                side = round(max(x1 - x0, y1 - y0) * _ENLARGEMENT)
                left, right = _slid_inside(x0, x1, side, image.width)
                top, bottom = _slid_inside(y0, y1, side, image.height)
                image = image.crop((left, top, right, bottom))
        height, width = (size, size)
        if self.fit == "crop":
            height, width = ShortSide(size)((image.height, image.width))
        resized_HW3 = np.asarray(image.resize((width, height), Image.Resampling[kernel.upper()]))
        top, left = round((height - size) / 2), round((width - size) / 2)
        return resized_HW3[top : top + size, left : left + size]


def _in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    x0, y0, x1, y1 = (round(v) for v in np.clip(box, 0, 1) * [width, height, width, height])
    if x1 <= x0 or y1 <= y0:
        corners = ", ".join(f"{corner:.3g}" for corner in box)
        raise MediaError(f"its box ({corners}) is empty or outside the frame")
    return x0, y0, x1, y1


def _slid_inside(low: int, high: int, side: int, length: int) -> tuple[int, int]:
    start = max(min((low + high - side) // 2, length - side), 0)
    return start, min(start + side, length)
