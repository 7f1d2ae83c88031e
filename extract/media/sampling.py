"""Which frames to take, as indices of shape (clips, frames).

`Rate` and `Shared` go by timestamps. Every other sampling is a function of the frame count.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from reelcache.features.clips import AUTO_CLIPS, AUTO_FPS
from reelcache.features.common.rows import Array

ROUNDING = 6e-4  # seconds: Matroska rounds its timestamps to milliseconds
WINDOW_SLACK = 0.1  # of a window: a rest that is shorter gets none of its own


@dataclass(frozen=True)
class Clips:
    """HCRN's clips: runs of frames around centres that cut the video into equal stretches."""

    clips: int = 8
    frames: int = 16

    def __call__(self, frame_count: int) -> Array:
        centres_C = np.arange(1, self.clips + 1) * frame_count // (self.clips + 1)
        return _runs(centres_C - self.frames // 2, np.arange(self.frames), frame_count)


@dataclass(frozen=True)
class Segments:
    """TDN's segments: a run of frames from the middle of each."""

    segments: int = 8
    frames: int = 5

    def __call__(self, frame_count: int) -> Array:
        starts_C = _middles(self.segments, max(frame_count - self.frames + 1, 0))
        return _runs(starts_C, np.arange(self.frames), frame_count)


@dataclass(frozen=True)
class Spread:
    """The middle frames of `count` equal stretches."""

    count: int

    def __call__(self, frame_count: int) -> Array:
        return _middles(self.count, frame_count)[:, None]


@dataclass(frozen=True)
class Listed:
    """Frames that are known by index, as from a stored row."""

    indices: tuple[int, ...]

    def __call__(self, frame_count: int) -> Array:
        return _runs(np.array(self.indices), np.arange(1), frame_count)


@dataclass(frozen=True)
class Rate:
    """A run of frames every 1/fps seconds, around the frame that is on screen then."""

    fps: float
    frames: int = 1

    def moments(self, start: float, end: float) -> Array:
        """The middle of each step that is more than half there, or else of what there is."""
        count = math.ceil((end - start - ROUNDING) * self.fps - 0.5)
        if count < 1:
            return np.array([(start + end) / 2])
        return start + (np.arange(count) + 0.5) / self.fps

    def around(self, shown_C: Array, frame_count: int) -> Array:
        return _runs(shown_C - self.frames // 2, np.arange(self.frames), frame_count)


@dataclass(frozen=True)
class Auto(Rate):
    """A rate, except that a short video is cut into `AUTO_CLIPS` equal steps."""

    fps: float = AUTO_FPS
    is_sparse: bool = False  # of a long video's entries too, take only so many

    def moments(self, start: float, end: float) -> Array:
        if (end - start) * self.fps <= AUTO_CLIPS:
            return start + (np.arange(AUTO_CLIPS) + 0.5) * (end - start) / AUTO_CLIPS
        moments_C = super().moments(start, end)
        return moments_C[_middles(AUTO_CLIPS, len(moments_C))] if self.is_sparse else moments_C


@dataclass(frozen=True)
class Windows:
    length: float
    hop: float

    def spans(self, start: float, end: float) -> list[tuple[float, float]]:
        """The last ends with the recording, and may be shorter."""
        last = end - WINDOW_SLACK * self.length
        count = min(last - start - self.length + self.hop, last - start) / self.hop
        return [
            (round(begins, 6), round(min(begins + self.length, end), 6))
            for begins in (start + self.hop * np.arange(max(math.ceil(count), 1))).tolist()
        ]


@dataclass(frozen=True)
class Shared:
    """Each distinct clip that a sampling takes from any of the windows, or each distinct frame."""

    sampling: Clips | Rate
    windows: Windows
    by_frame: bool


Sampling: TypeAlias = Clips | Segments | Spread | Listed | Rate | Shared


def on_screen(times_T: Array, moments_C: Array) -> Array:
    """The latest frame to have appeared at each moment; before the first, the first."""
    return np.maximum(np.searchsorted(times_T, moments_C + ROUNDING, side="right") - 1, 0)


def _middles(stretches: int, length: int) -> Array:
    return (2 * np.arange(stretches) + 1) * length // (2 * stretches)


def _runs(starts_C: Array, steps_F: Array, frame_count: int) -> Array:
    indices_CF: Array = np.clip(starts_C[:, None] + steps_F, 0, frame_count - 1)
    return indices_CF
