"""What the extractors that read sound share."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Pretrained
from reelcache.extract.extractors.frames import Count
from reelcache.extract.media.requests import Sound
from reelcache.features.common.rows import Array


class ReadsSound(Pretrained):
    reads: ClassVar = "audio"

    most_windows: Count = 32  # of a longer sound, so many are taken, evenly spread from its start
    token_seconds: Annotated[float, Field(ge=0.1)] = 1.0  # roughly, of each row of "windows"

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
