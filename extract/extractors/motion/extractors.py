"""The extractors of motion: the papers' two networks, the libraries' and frame differences."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.extractors import locate_image_model
from reelcache.extract.extractors.frames import (
    Count,
    EncodesClips,
    Mean,
    Pixels,
    ReadsFrames,
    SquareNetwork,
    by_clip,
    clip_times,
)
from reelcache.extract.items import Computed
from reelcache.extract.media.requests import Filter, FrameRequest, ShortSide
from reelcache.extract.media.sampling import Segments
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights, locate_torchvision

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime


class FrameDifferences(EncodesClips):
    """An image model, run on the differences between the frames of each clip."""

    stored_as: ClassVar = "differences"

    frames: Annotated[Count, Field(ge=2)] = 16
    differences: Count = 3
    """How many differences between evenly spaced frames are averaged in a clip."""

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.appearance.networks import build_image_network
        from reelcache.extract.extractors.pixels import DifferenceEncoder

        encoder, size, kernel = build_image_network(weights, runtime.device, self.size, (0, 0, 0))
        clips = (max(9 // self.differences, 1), max(256 // self.differences, 1))
        run = runtime.place(DifferenceEncoder(encoder), clips, fixed_shape=True)
        return SquareNetwork(run, size, kernel)

    def prepare(self, model: SquareNetwork, sample: Sample) -> Array:
        steps = np.unique(np.arange(self.differences + 1) * (self.frames - 1) // self.differences)
        clips_CSHW3: Array = sample.frames.pixels[sample.frames.positions[:, steps]]
        return clips_CSHW3


_RESNEXT_SOURCE = "the Google Drive folder linked at github.com/thaolmk54/hcrn-videoqa"


class ResNeXt3D(EncodesClips):
    """The 3D ResNeXt-101 of HCRN and MCR, whose checkpoint you give as `weights`."""

    stored_as: ClassVar = "resnext3d"

    model: Literal["resnext3d-101"]
    mean: Mean = (114.7748, 107.7354, 99.4750)
    """The red, green and blue means to subtract, from 0 to 255."""

    def locate(self, library: Library) -> Weights:
        source = f"{_RESNEXT_SOURCE} (resnext-101-kinetics.pth)"
        return library.checkpoint(self.model, self.weights, source=source)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
        from reelcache.extract.extractors.pixels import ClipEncoder, Normalize
        from reelcache.features.weights.checkpoints import fill

        trunk = fill(resnext3d_101(), weights, unused=["fc."])
        network = ClipEncoder(Normalize(self.mean, (1, 1, 1), scale=1), trunk)
        return SquareNetwork(runtime.place(network, (2, 64), fixed_shape=True), self.size or 112)


_TDN_SOURCE = (
    "the model zoo at github.com/MCG-NJU/TDN (Something-Something-V2, ResNet101, 8 frames)"
)


class TDN(ReadsFrames):
    """The TDN of PACS, whose checkpoint you give as `weights`."""

    stored_as: ClassVar = "tdn"

    model: Literal["tdn-resnet101"]
    segments: Annotated[int, Field(ge=8, le=16, multiple_of=8)] = 8
    """The number of segments that a video is cut into, 8 or 16."""
    size: Annotated[Pixels, Field(ge=64)] = 256
    """The short side of a frame in pixels, and the side of its central square."""
    filter: Filter = "fast"
    """What resizes the frames; `pillow` gives exactly Pillow's pixels."""

    def locate(self, library: Library) -> Weights:
        return library.checkpoint(self.model, self.weights, source=_TDN_SOURCE)

    def load(self, weights: Weights, runtime: "Runtime") -> "Runner":
        from reelcache.extract.extractors.motion.tdn_network import TdnEncoder, TdnTrunk
        from reelcache.features.weights.checkpoints import fill

        unused = ["new_fc.", "conv1_temp."]
        trunk = fill(TdnTrunk(self.segments), weights, prefix="base_model.", unused=unused)
        return runtime.place(TdnEncoder(trunk), (1, 16), fixed_shape=True)

    def request(self, model: "Runner") -> FrameRequest:
        size = ShortSide(self.size, crop=True)
        return FrameRequest(Segments(self.segments, 5), size, self.filter, self.decoder)

    def prepare(self, model: "Runner", sample: Sample) -> Any:
        return by_clip(sample.frames.pixels, sample.frames)

    def extract(self, model: "Runner", samples: Sequence[Sample]) -> Iterator[Computed]:
        videos = [self.prepared(model, sample)[None] for sample in samples]
        for sample, outputs in zip(samples, model.on_device(videos), strict=True):
            yield {"features": outputs["features"][0], "times": clip_times(sample.frames)}


FILES = {
    "r3d_18": "r3d_18-b3b3357e.pth",
    "mc3_18": "mc3_18-a90a0ba3.pth",
    "r2plus1d_18": "r2plus1d_18-91a641e6.pth",
    "s3d": "s3d-d76dad2f.pth",
    "swin3d_t": "swin3d_t-7615ae03.pth",
    "swin3d_s": "swin3d_s-da41c237.pth",
    "swin3d_b": "swin3d_b_1k-24f7c7c6.pth",
}


class TorchvisionMotion(EncodesClips):
    """`r3d_18`, `mc3_18`, `r2plus1d_18`, `s3d`, `swin3d_t`, `swin3d_s` or `swin3d_b`."""

    stored_as: ClassVar = "torchvision_motion"

    def locate(self, library: Library) -> Weights:
        return locate_torchvision(library, self.model, self.weights, FILES)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.networks import build_torchvision_network

        network, size = build_torchvision_network(self.model.removeprefix("torchvision/"), weights)
        return SquareNetwork(runtime.place(network, (2, 32), fixed_shape=True), self.size or size)


_FAMILIES = ("videomae", "timesformer", "vivit", "vjepa2", "xclip")


class TransformersMotion(EncodesClips):
    """VideoMAE, TimeSformer, ViViT, V-JEPA 2 or X-CLIP."""

    stored_as: ClassVar = "transformers_motion"

    def locate(self, library: Library) -> Weights:
        weights = library.folder(self.model, self.weights, PROCESSOR_FILES)
        config, stage = weights.json("config.json"), library.stage
        if config.get("model_type") not in _FAMILIES:
            raise UsageError(
                f"{stage}: {self.model} is none of {', '.join(_FAMILIES)}. To run an image network "
                f"on frame differences, add --set {stage}.extractor=differences."
            )
        frames = config.get("vision_config", config).get("num_frames", self.frames)
        if frames != self.frames:
            raise UsageError(
                f"{stage}: {self.model} takes clips of {frames} frames, not {self.frames}. "
                f"Add --set {stage}.frames={frames}."
            )
        return weights

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.networks import build_transformers_network

        network, size, kernel = build_transformers_network(
            weights, runtime.device, self.frames, self.size
        )
        return SquareNetwork(runtime.place(network, (1, 16), fixed_shape=True), size, kernel)
