"""What can be asked of a media file, and what comes back. Every size is (height, width)."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, NamedTuple, TypeAlias

from reelcache.extract.media.sampling import Rate, Sampling, Shared
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Array, Failure

Decoder: TypeAlias = Literal["pyav", "decord"]
Filter: TypeAlias = Literal["fast", "pillow"]
Kernel: TypeAlias = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]
Span: TypeAlias = tuple[float, float | None]  # seconds from the file's start; None is its end


@dataclass(frozen=True)
class ShortSide:
    """A size that keeps the aspect ratio."""

    short: int
    longest: int | None = None  # shrink further if the long side would pass this
    crop: bool = False  # then take the square in the centre

    def __call__(self, full_size: tuple[int, int]) -> tuple[int, int]:
        """The size before any crop. The long side is rounded down, as torchvision does."""
        new, old = self.short, min(full_size)
        if self.longest and max(full_size) * new > self.longest * old:
            new, old = self.longest, max(full_size)
        return max(full_size[0] * new // old, 1), max(full_size[1] * new // old, 1)


Size: TypeAlias = tuple[int, int] | ShortSide | None  # None is the whole upright frame


@dataclass(frozen=True)
class FrameRequest:
    sampling: Sampling
    size: Size = None
    filter: Filter = "fast"
    decoder: Decoder = "pyav"
    span: Span | None = None  # the sampling then sees these frames alone
    kernel: Kernel = "bicubic"

    @property
    def streamed(self) -> bool:
        """Whether the answer may come in several pieces."""
        return isinstance(self.sampling, Rate | Shared)


@dataclass(frozen=True)
class Frames:
    """C clips of F frames. Clips of a short video overlap, so each frame is held only once."""

    pixels: Array  # (U, H, W, 3) uint8 RGB, in the video's order
    positions: Array  # (C, F) into `pixels`
    indices: Array  # (C, F) int32, into the video
    times: Array  # (C, F) seconds from the file's start
    full_size: tuple[int, int]
    moments: Array  # (C,) seconds: where a fixed rate put each clip, else its middle frame's time


@dataclass(frozen=True)
class SoundRequest:
    """Mono sound, cut into consecutive windows. The last may be shorter; none is padded."""

    rate: int
    window: float | None = None  # seconds; None is one window of everything
    max_windows: int | None = None  # of more than this, keep this many, spread from the first
    span: Span | None = None
    streamed: bool = False  # every window, whatever that says, in as many pieces as it takes
    slack: float = 0  # seconds by which an edge between windows moves back, to the quietest moment


@dataclass(frozen=True)
class Sound:
    windows: tuple[Array, ...]  # float32 samples
    times: Array  # (W, 2) start and end, in seconds from the file's start
    rate: int


Request: TypeAlias = FrameRequest | SoundRequest
Decoded: TypeAlias = dict[Request, Frames | Sound | Absent | Failure]


class Piece(NamedTuple):
    """Some results of one span. Its last piece holds whatever is not streamed, and all failures.

    A failure voids that request's earlier pieces.
    """

    span: Span | None
    results: Decoded
    last: bool


def check_decoder(decoder: Decoder) -> None:
    if decoder == "decord" and find_spec("decord") is None:
        raise UsageError("decoder=decord needs decord: pip install decord, or use decoder=pyav.")
