"""Reads a file's sound as mono windows on the picture's clock."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np
import soxr

from reelcache.extract.media.container import ffmpeg_errors, naming
from reelcache.extract.media.formats.survey import NoStreamError, Survey
from reelcache.extract.media.passes.spans import bounds, check_inside, describe
from reelcache.extract.media.readers.opening import may_have_sound
from reelcache.extract.media.readers.sound import MonoStream
from reelcache.extract.media.requests import Sound, SoundRequest, Span
from reelcache.features.common.errors import AbsentError, MediaError
from reelcache.features.common.rows import Array

_IN_MEMORY = 2**25  # bytes of samples; longer sound waits in a temporary file
_PIECE_SAMPLES = 2**22


def read_sound(
    path: str | Path,
    rate: int,
    window: float | None = None,
    most: int | None = None,
    span: Span | None = None,
) -> Sound:
    """See `SoundRequest`. Raises `AbsentError` for a file without sound."""
    request = SoundRequest(rate, window, most, span)
    with naming(Path(path)), closing(Soundtrack(Path(path), [request])) as track:
        try:
            return next(track.cut(request))
        except NoStreamError as error:
            raise AbsentError(f"{path} {error}.") from None


class Soundtrack:
    """The sound at each rate that is asked for, decoded once and as far as the requests reach."""

    def __init__(self, path: Path, requests: Sequence[SoundRequest]) -> None:
        rates = {request.rate for request in requests}
        self._spools = {rate: SpooledTemporaryFile(_IN_MEMORY) for rate in rates}  # noqa: SIM115
        self._start = 0.0  # of the first sample, in seconds
        self._file_end: float | None = None  # if the container vouches for what was decoded
        self._error: MediaError | None = None  # what ended decoding early
        if requests:
            try:
                with ffmpeg_errors():
                    self._read(path, until=max(bounds(r.span)[1] for r in requests))
            except MediaError as error:
                self._error = error

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()

    def cut(self, request: SoundRequest) -> Iterator[Sound]:
        """One piece, unless the request is streamed."""
        first, stop = self._extent(request.span, request.rate)
        length = max(round(request.window * request.rate), 1) if request.window else stop - first
        starts_W = np.arange(first, stop, length)
        if not request.streamed and request.most is not None and len(starts_W) > request.most:
            starts_W = starts_W[np.arange(request.most) * len(starts_W) // request.most]
        bounds_W2 = np.stack([starts_W, np.minimum(starts_W + length, stop)], axis=1)
        step = max(_PIECE_SAMPLES // length, 1) if request.streamed else len(bounds_W2)
        for piece_W2 in np.split(bounds_W2, range(step, len(bounds_W2), step)):
            windows = tuple(self._samples(request.rate, *pair) for pair in piece_W2.tolist())
            yield Sound(windows, self._start + piece_W2 / request.rate, request.rate)

    def _read(self, path: Path, until: float) -> None:
        if not may_have_sound(path):
            raise NoStreamError("has no audio stream")
        survey = Survey(path, "audio")
        with survey.container, closing(survey.read()) as packets:
            try:
                self._decode(MonoStream(survey, packets), until)
            except MediaError as error:
                self._error = error
            deque(packets, maxlen=0)
        self._file_end = survey.file_end

    def _decode(self, stream: MonoStream, until: float) -> None:
        for native, blocks in groupby(stream.blocks(), key=lambda block: block[0]):
            resamplers = {rate: soxr.ResampleStream(native, rate, 1) for rate in self._spools}
            for _, samples in blocks:
                self._start = stream.start
                for rate, spool in self._spools.items():
                    spool.write(resamplers[rate].resample_chunk(samples).tobytes())
                if all(self._reached(rate) > until for rate in self._spools):
                    return
            for rate, spool in self._spools.items():
                rest = resamplers[rate].resample_chunk(np.zeros(0, np.float32), last=True)
                spool.write(rest.tobytes())

    def _count(self, rate: int) -> int:
        return self._spools[rate].seek(0, 2) // 4

    def _reached(self, rate: int) -> float:
        return self._start + self._count(rate) / rate

    def _extent(self, span: Span | None, rate: int) -> tuple[int, int]:
        """The span's first sample, and the one past its last."""
        (start, end), count = bounds(span), self._count(rate)
        if self._error and (self._file_end is None or end >= self._reached(rate)):
            raise self._error.with_traceback(None)
        if count == 0:
            raise NoStreamError("has an audio stream without samples")
        check_inside(span, max(self._file_end or 0, self._reached(rate)))
        first, stop = (round(min(max((t - self._start) * rate, 0), count)) for t in (start, end))
        if first == stop:
            raise NoStreamError(f"has no sound in {describe(span)}")
        return first, stop

    def _samples(self, rate: int, first: int, stop: int) -> Array:
        self._spools[rate].seek(4 * first)
        return np.frombuffer(self._spools[rate].read(4 * (stop - first)), np.float32).copy()
