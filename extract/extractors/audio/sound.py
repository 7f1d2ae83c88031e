"""What the extractors that read sound share."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Pretrained
from reelcache.extract.extractors.frames import Count, Fps
from reelcache.extract.media.requests import Sound, SoundRequest
from reelcache.features.common.rows import Array, Row

_ROUNDING = 1e-4


class ReadsSound(Pretrained):
    reads: ClassVar = "audio"
    added_later: ClassVar = {"fps": None}

    most_windows: Count = 32  # of a longer sound, so many are taken, evenly spread from its start
    token_seconds: Annotated[float, Field(ge=0.1)] = 1.0  # roughly, of each row of "windows"
    fps: Fps | None = None  # so many entries a second of all the sound, in place of those two

    def windows_of(self, rate: int, seconds: float) -> SoundRequest:
        if not self.fps:
            return SoundRequest(rate, seconds, self.most_windows)
        # No entry straddles two windows, or is longer than one.
        whole_entries = math.floor(seconds * self.fps + _ROUNDING) / self.fps
        return SoundRequest(rate, whole_entries or seconds, streamed=True)

    def entries(self, sound: Sound, steps: Iterable[Array]) -> dict[str, Array]:
        """Averages each window's (T, D) steps in stretches of 1/fps seconds."""
        assert self.fps
        features, times = [], []
        for (start, end), steps_TD in zip(sound.times, steps, strict=True):
            count = max(math.ceil((end - start) * self.fps - _ROUNDING), 1)
            edges = np.minimum(start + np.arange(count + 1) / self.fps, end)
            cuts = ((edges - start) / (end - start) * len(steps_TD)).round().astype(int)
            firsts = cuts[:-1].clip(max=len(steps_TD) - 1)
            ranges = zip(firsts, np.maximum(cuts[1:], firsts + 1), strict=True)
            features += [steps_TD[first:last].mean(0) for first, last in ranges]
            times.append(np.stack([edges[:-1], edges[1:]], axis=1))
        return {"features": np.stack(features), "times": np.concatenate(times)}

    def join(self, rows: Sequence[Row]) -> Row:
        """As with frames, a last entry counts only if more than half of it is there."""
        row = super().join(rows)
        lengths_T = np.diff(row["times"])[:, 0]
        is_stub = len(lengths_T) > 1 and lengths_T[-1] <= lengths_T[0] / 2 + _ROUNDING
        return {name: array[:-1] for name, array in row.items()} if is_stub else row

    def coarse_tokens(self, sound: Sound, steps: Iterable[Array]) -> dict[str, Array]:
        """Averages each window's (T, D) steps, which cover its sound evenly, in equal stretches."""
        tokens, times = [], []
        for (start, end), steps_TD in zip(sound.times, steps, strict=True):
            count = min(max(round((end - start) / self.token_seconds), 1), len(steps_TD))
            cuts = np.arange(count + 1) * len(steps_TD) // count
            tokens += [stretch.mean(0) for stretch in np.split(steps_TD, cuts[1:-1])]
            seconds = start + (end - start) * cuts / len(steps_TD)
            times.append(np.stack([seconds[:-1], seconds[1:]], axis=1))
        return {"windows": np.stack(tokens), "times": np.concatenate(times)}


def mean_over_time(sound: Sound, vectors: Iterable[Array]) -> Array:
    """Of one vector for each window; a short last window counts for less."""
    lengths = [len(window) for window in sound.windows]
    return np.asarray(np.average(list(vectors), axis=0, weights=lengths))


def at_least(samples: Array, length: int) -> Array:
    """Followed by silence, if it is shorter."""
    return np.pad(samples, (0, max(length - len(samples), 0)))
