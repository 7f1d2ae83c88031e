"""Any image network of timm or transformers: on each clip's frames, or on a boxed object."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import model_validator

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.extractors.frames import (
    Layers,
    Mean,
    Pixels,
    ReadsClips,
    ReadsFrames,
    SquareNetwork,
    Std,
    by_clip,
)
from reelcache.extract.items import Computed
from reelcache.extract.media.requests import FrameRequest, Kernel, ShortSide
from reelcache.extract.media.sampling import Spread
from reelcache.features.annotations import Box
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.rows import Array, layer_name
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights, is_folder

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

# The check at load would refuse these too, but could not name a model to use instead.
_REFUSED = {
    "vit_mae": "hides random patches; use timm/vit_base_patch16_224.mae instead",
    "xclip": (
        "takes a batch for the frames of one video, so a row would depend on its neighbours; use "
        "CLIP or SigLIP here, and this model as `motion`"
    ),
}


def locate_image_model(extractor: Pretrained, library: Library) -> Weights:
    model, weights = extractor.model, extractor.weights
    if model.startswith("timm/") and weights is not None and not is_folder(weights):
        return library.checkpoint(model, weights)  # timm knows its own networks without the hub
    found = library.folder(model, weights, PROCESSOR_FILES)
    if cause := _REFUSED.get(str(found.json("config.json").get("model_type"))):
        raise UsageError(f"{library.stage}: {model} {cause}.")
    return found


def load_image_model(
    weights: Weights,
    runtime: "Runtime",
    size: int | None,
    layers: Layers,
    mean: Mean | None = None,
    std: Std | None = None,
) -> SquareNetwork:
    from reelcache.extract.extractors.appearance.networks import build_image_network

    network, size, kernel = build_image_network(weights, runtime.device, size, mean, std, layers)
    return SquareNetwork(runtime.place(network, (8, 256), fixed_shape=True), size, kernel)


class Appearance(ReadsClips):
    """An image model of timm (`timm/…`) or transformers, run on each frame."""

    stored_as: ClassVar = "appearance"
    added_later: ClassVar = {"fps": None, "layers": ()}

    mean: Mean | None = None
    """The red, green and blue means to subtract, from 0 to 1; by default the model's."""
    std: Std | None = None
    """The red, green and blue deviations to divide by; by default the model's."""
    layers: Layers = ()
    """Inner layers to store too, counted from 1, as in `3,6`."""

    @model_validator(mode="before")
    @classmethod
    def _one_frame_an_entry(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("fps") is None else {**values, "frames": 1}

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size, self.layers, self.mean, self.std)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Computed]:
        # Each distinct frame runs once, and only the clips' centres keep their maps.
        videos = [sample.frames for sample in samples]
        centres = [video.positions[:, self.frames // 2].tolist() for video in videos]
        encoded = model.run.on_device([video.pixels for video in videos], picks={"maps": centres})
        for video, outputs in zip(videos, encoded, strict=True):
            yield {
                "features": by_clip(outputs["features"], video),
                "times": video.moments[:, None] if self.fps else video.times,
                "frames": video.indices,
                "maps": outputs["maps"],
                **{name: by_clip(outputs[name], video) for name in map(layer_name, self.layers)},
            }


_ENLARGEMENT = 1.25
_FRAME_SIDE = 720  # the short side of PACS's frames


class BoxedImage(ReadsFrames):
    """An image model, run on the middle frame with the annotated object marked."""

    stored_as: ClassVar = "image"
    reads: ClassVar = "image"
    added_later: ClassVar = {"layers": ()}

    outline: bool = True
    """Whether the object's box is drawn in red."""
    zoom: bool = True
    """Whether only a square around the box is kept."""
    fit: Literal["crop", "squash"] = "crop"
    """How a picture that is not square becomes so."""
    size: Pixels | None = None
    """The side of the picture in pixels; by default the model's."""
    layers: Layers = ()
    """Inner layers to store too, counted from 1, as in `3,6`."""

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size, self.layers)

    def request(self, model: SquareNetwork) -> FrameRequest:
        return FrameRequest(Spread(1), decoder=self.decoder)

    def prepare(self, model: SquareNetwork, sample: Sample) -> Array:
        return self.picture(sample.frames.pixels[0], sample.box, model.size, model.kernel)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Computed]:
        pictures = [self.prepared(model, sample)[None] for sample in samples]
        encoded = model.run.on_device(pictures, keep=["features", *map(layer_name, self.layers)])
        for sample, outputs in zip(samples, encoded, strict=True):
            yield {name: own[0] for name, own in outputs.items()} | {
                "times": sample.frames.times[0]
            }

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
