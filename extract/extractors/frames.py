"""What the extractors that read frames share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.items import Computed
from reelcache.extract.media.requests import Decoder, Filter, FrameRequest, Frames, Kernel
from reelcache.extract.media.sampling import Auto, Clips, Rate, Sampling, Shared, Windows
from reelcache.features.clips import AUTO_CLIPS, is_auto
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner


def _one_message(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(given)
    except ValidationError:
        raise ValueError("give a whole number from 1 to 1024, or auto") from None


Count: TypeAlias = Annotated[int, Field(ge=1, le=1024)]
ClipCount: TypeAlias = Annotated[Count | Literal["auto"], WrapValidator(_one_message)]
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
_Windows: TypeAlias = tuple[PositiveFloat, PositiveFloat, Count]  # length, hop, frames of a clip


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

    @model_validator(mode="before")
    @classmethod
    def _fps_in_place_of_auto(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The rows are the same whatever `clips` says, so they share a fingerprint."""
        return {**values, "clips": AUTO_CLIPS} if values.get("fps") and is_auto(values) else values


class ReadsClips(ReadsFrames):
    """Reads clips of whole frames squashed to a square, and keeps a map of each for `objects`."""

    added_later: ClassVar = {"fps": None}
    unstored: ClassVar[tuple[str, ...]] = ("maps",)  # (C, D, H, W)
    takes_single_frames: ClassVar[bool] = True  # else its network takes whole clips

    clips: ClipCount = 8
    """How many evenly spread clips are taken; `auto` is one every 2 seconds, and at least 8."""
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
    windows: Annotated[_Windows | None, Field(exclude_if=lambda given: given is None)] = None
    """Set by `predict --window`, so that a row holds once what overlapping windows share."""

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {"clips": "auto"} if self.clips == "auto" else {}

    def sampling(self) -> Sampling:
        if not self.windows:
            return self._clips(self.frames)
        length, hop, frames = self.windows
        return Shared(self._clips(frames), Windows(length, hop), self.takes_single_frames)

    def _clips(self, frames: int) -> Clips | Rate:
        if self.fps:
            return Rate(self.fps, frames)
        if self.clips == "auto":
            return Auto(frames=frames)
        return (HcrnClips if self.short_videos == "hcrn" else Clips)(self.clips, frames)

    def request(self, model: SquareNetwork) -> FrameRequest:
        size = (model.size, model.size)
        return FrameRequest(self.sampling(), size, self.filter, self.decoder, kernel=model.kernel)


class EncodesClips(ReadsClips):
    """Runs a network that takes whole clips."""

    unstored: ClassVar = ("maps", "frames")
    takes_single_frames: ClassVar = False

    def prepare(self, model: SquareNetwork, sample: Sample) -> Any:
        return by_clip(sample.frames.pixels, sample.frames)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> list[Computed]:
        clips = [self.prepared(model, sample) for sample in samples]
        return [
            {**outputs, "times": clip_times(sample.frames), "frames": sample.frames.indices}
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
