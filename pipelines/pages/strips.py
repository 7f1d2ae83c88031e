"""A row of stills from one video. Strips decode side by side while the page is being prepared."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import (
    FrameRequest,
    Frames,
    ShortSide,
    Sound,
    SoundRequest,
    Span,
)
from reelcache.extract.media.sampling import Listed
from reelcache.features.common.rows import Absent, Failure
from reelcache.pipelines.pages.charts import spectrogram
from reelcache.pipelines.pages.rendering import embedded_jpeg
from reelcache.pipelines.pages.stills import Still, sampling_of

_SAME_TIME = 0.02  # seconds


class Picture(NamedTuple):
    stills: list[Still]
    aspect: float = 4 / 3
    note: str = ""  # why there are no frames


class Spectrum(NamedTuple):
    image: str = ""
    start: float = 0
    end: float = 0
    note: str = ""  # why there is no image


class Strip:
    def __init__(
        self,
        pool: DecoderPool,
        id: str,
        file: Path | Absent,
        stills: list[Still],
        *,
        longest: int = 400,
        sound: bool = False,
        span: Span | None = None,
    ) -> None:
        self.id, self._stills = id, stills
        sampling = sampling_of(stills)
        within = None if isinstance(sampling, Listed) else span  # stored indices count the file's
        self._frames = FrameRequest(sampling, ShortSide(longest, longest), span=within)
        self._sound = SoundRequest(16000, window=60, most=1, span=span)
        requests = (self._frames, self._sound) if sound else (self._frames,)
        self._source = file if isinstance(file, Absent) else pool.submit(file, requests)

    @cached_property
    def picture(self) -> Picture:
        """Without the video, the stills that have boxes keep them, on empty frames."""
        frames = self._result(self._frames)
        if isinstance(frames, Frames) and not self._on_time(frames):
            frames = Failure("this file is not the one that the features came from")
        if not isinstance(frames, Frames):
            assert not isinstance(frames, Sound)
            return Picture([still for still in self._stills if still.marks], note=frames.reason)
        for at, still in enumerate(self._stills):
            still.index, still.seconds = int(frames.indices[at, 0]), float(frames.times[at, 0])
            still.image = embedded_jpeg(frames.pixels[frames.positions[at, 0]])
        return Picture(self._stills, frames.full_size[1] / frames.full_size[0])

    @cached_property
    def spectrum(self) -> Spectrum:
        sound = self._result(self._sound)
        if not isinstance(sound, Sound):
            assert not isinstance(sound, Frames)
            return Spectrum(note=sound.reason)
        if not sound.windows[0].any():
            return Spectrum(note="digital silence from {:.2f} to {:.2f} s".format(*sound.times[0]))
        return Spectrum(spectrogram(sound.windows[0]), sound.times[0, 0], sound.times[0, 1])

    def _result(self, request: FrameRequest | SoundRequest) -> Frames | Sound | Absent | Failure:
        return self._source if isinstance(self._source, Absent) else self._source.result()[request]

    def _on_time(self, frames: Frames) -> bool:
        return all(
            still.seconds is None or abs(still.seconds - seconds) < _SAME_TIME
            for still, seconds in zip(self._stills, frames.times[:, 0], strict=True)
        )
