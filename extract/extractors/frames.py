"""What the extractors that read frames share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.items import Computed
from reelcache.extract.media.requests import Decoder, Filter, FrameRequest, Frames, Kernel
from reelcache.extract.media.sampling import Clips, Rate
from reelcache.features.common.rows import Array

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner

Count: TypeAlias = Annotated[int, Field(ge=1, le=1024)]
Fps: TypeAlias = Annotated[float, Field(gt=0, le=240)]  # entries a second
Pixels: TypeAlias = Annotated[int, Field(ge=32, le=4096)]
Mean: TypeAlias = tuple[float, float, float]  # of red, green and blue, on a scale of 0 to 1
Std: TypeAlias = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Layers: TypeAlias = Annotated[  # of an encoder, counted from 1
    tuple[PositiveInt, ...],
    BeforeValidator(
        lambda given: given if isinstance(given, list | tuple) else str(given).split(",")
    ),
    AfterValidator(lambda numbers: tuple(sorted(set(numbers)))),
]


class SquareNetwork(NamedTuple):
    run: "Runner"
    size: int  # of its input's sides
    kernel: Kernel = "bicubic"  # that resizes to it


@dataclass(frozen=True)
class HcrnClips(Clips):
    """HCRN pads a clip that overruns both ends at its front, and loses the video's last frame."""

    def __call__(self, frame_count: int) -> Array:
        indices_CF = super().__call__(frame_count)
        centres_C = Clips(self.clips, 1)(frame_count)[:, 0]
        half = self.frames // 2
        overruns_C = (centres_C <= half) & (centres_C + half > frame_count)
        indices_CF[overruns_C] = np.arange(-self.frames, 0).clip(1 - frame_count) + frame_count - 1
        return indices_CF


class ReadsFrames(Pretrained):
    decoder: Decoder = "pyav"
    """What decodes the frames; `decord` is slower, and serves to match other work."""


class ReadsClips(ReadsFrames):
    """Reads clips of whole frames squashed to a square, and keeps a map of each for `objects`."""

    added_later: ClassVar = {"fps": None}
    unstored: ClassVar = ("maps",)  # (C, D, H, W)

    clips: Count = 8
    """How many evenly spread clips are taken from a video."""
    fps: Fps | None = None
    """Takes this many clips a second, in place of `clips`."""
    frames: Count = 16
    """The number of consecutive frames in a clip."""
    size: Pixels | None = None
    """Frames are squashed to a square with this side; by default the model's."""
    filter: Filter = "fast"
    """What resizes the frames; `pillow` gives exactly Pillow's pixels."""
    short_videos: Literal["clamp", "hcrn"] = "clamp"
    """How a clip is filled in a video that is too short; `hcrn` follows HCRN's code."""

    def request(self, model: SquareNetwork) -> FrameRequest:
        spread = HcrnClips if self.short_videos == "hcrn" else Clips
        sampling = Rate(self.fps, self.frames) if self.fps else spread(self.clips, self.frames)
        size = (model.size, model.size)
        return FrameRequest(sampling, size, self.filter, self.decoder, kernel=model.kernel)


class EncodesClips(ReadsClips):
    """Runs a network that takes whole clips."""

    def prepare(self, model: SquareNetwork, sample: Sample) -> Any:
        return by_clip(sample.frames.pixels, sample.frames)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> list[Computed]:
        clips = [self.prepared(model, sample) for sample in samples]
        return [
            {**outputs, "times": clip_times(sample.frames)}
            for sample, outputs in zip(samples, model.run.on_device(clips), strict=True)
        ]


def by_clip(distinct: Any, frames: Frames) -> Any:
    """An array or tensor (U, …) as (C, F, …). It is copied only if the clips overlap."""
    if np.array_equal(frames.positions.ravel(), np.arange(len(distinct))):
        return distinct.reshape(*frames.positions.shape, *distinct.shape[1:])
    if isinstance(distinct, np.ndarray):
        return distinct[frames.positions]
    from reelcache.extract.engine.device import to_device

    return distinct[to_device(frames.positions, distinct.device)]


def clip_times(frames: Frames) -> Array:
    """The times of each clip's first and last frame."""
    return frames.times[:, [0, -1]]
