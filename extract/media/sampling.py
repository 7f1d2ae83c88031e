"""Which frames to take. Each sampling maps a frame count to indices of shape (clips, frames)."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from reelcache.features.common.rows import Array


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


Sampling: TypeAlias = Clips | Segments | Spread | Listed


def _middles(stretches: int, length: int) -> Array:
    return (2 * np.arange(stretches) + 1) * length // (2 * stretches)


def _runs(starts_C: Array, steps_F: Array, frame_count: int) -> Array:
    indices_CF: Array = np.clip(starts_C[:, None] + steps_F, 0, frame_count - 1)
    return indices_CF
