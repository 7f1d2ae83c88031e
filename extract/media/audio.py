"""Reads a file's sound as mono windows on the picture's clock."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import av
import numpy as np
import soxr
from av import AudioFrame

from reelcache.extract.media.container import (
    BROADCAST_FORMATS,
    check_duration,
    clock_origin,
    damaged,
    ffmpeg_errors,
    format_name,
    naming,
    strict_decoder,
)
from reelcache.extract.media.packets import WRAP, NoStreamError, PacketIndex
from reelcache.extract.media.readers.opening import may_have_sound
from reelcache.extract.media.requests import Sound, SoundRequest, Span
from reelcache.extract.media.spans import bounds, check_inside, describe
from reelcache.features.common.errors import AbsentError, MediaError
from reelcache.features.common.rows import Array

_BLOCK = 2**16  # samples converted at a time
_GAP = 0.1  # seconds: a longer pause in the timestamps is silence; a shorter one is jitter
_AMR_SILENCE = 6  # bytes: phones send such packets between words, and FFmpeg cannot decode them
_RAGGED_END = 2  # packets at either end that may be partial, or tags
_RAGGED_START = 32  # packets: in a recording's first bytes, much looks like a frame's start
_ID3_TAGS = re.compile(rb"(TAG.{125})?(?:ID3...(?P<size>....))?", re.DOTALL)  # versions 1 and 2


class MonoStream:
    def __init__(self, index: PacketIndex, packets: Iterable["av.Packet[Any]"]) -> None:
        self._container, self._stream, self._packets = index.container, index.stream, packets
        self._decoder = strict_decoder(self._stream)
        self.start = 0.0  # of the first sample, in seconds
        self._reached: float | None = None  # the end of the latest

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Mono float32 samples, with their rate. Broadcasts change channels and rate midway."""
        for (rate, _, _), frames in groupby(
            self._frames(), key=lambda pair: (pair[1].rate, pair[1].layout, pair[1].format.name)
        ):
            mixer, queue = _Mixer(), av.AudioFifo()
            for pause, frame in frames:
                if pause or queue.samples >= _BLOCK:
                    yield from ((rate, samples) for samples in mixer.drain(queue))
                for start in range(0, pause, _BLOCK):
                    yield rate, np.zeros(min(_BLOCK, pause - start), np.float32)
                frame.pts = None
                queue.write(frame)
            yield from ((rate, samples) for samples in mixer.drain(queue))

    def _frames(self) -> Iterator[tuple[int, AudioFrame]]:
        """Each frame, after the number of silent samples that its timestamp calls for."""
        origin, tick = clock_origin(self._container), float(self._stream.time_base)
        gapless = format_name(self._container) == "flac"  # its timestamps count samples
        stamp = 0.0
        for frame in self._decoded():
            before = stamp
            stamp = (self._reached or 0) if frame.pts is None else frame.pts * tick - origin
            if self._reached is None:
                self._reached = self.start = max(stamp, 0)
            elif stamp < _GAP < before - stamp:  # a joined recording, whose clock starts again
                origin, stamp = origin + stamp - self._reached, self._reached
            gap = stamp - self._reached
            if gapless and gap > 1e-3:
                raise damaged(self._reached, "has lost data")
            pause = round(gap * frame.rate) if _GAP < gap < WRAP else 0
            self._reached += (pause + frame.samples) / frame.rate
            check_duration(self._reached)
            yield pause, frame

    def _decoded(self) -> Iterator[AudioFrame]:
        """Bad packets are dropped at either end of the stream, and are damage in between."""
        broadcast = format_name(self._container) in BROADCAST_FORMATS
        bad_packets = 0
        tagged = format_name(self._container) == "mp3"
        for packet in chain(_without_tags(self._packets) if tagged else self._packets, [None]):
            if packet and packet.size <= _AMR_SILENCE and self._decoder.name.startswith("amr"):
                continue
            try:
                frames = self._decoder.decode(packet)
                bad = any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames, bad = [], True
            bad_packets += bad
            begun = self._reached is not None
            allowed = _RAGGED_START if broadcast and not begun else _RAGGED_END
            if bad_packets > allowed or (bad_packets and begun and packet and frames and not bad):
                raise damaged(self._reached or 0, "has damaged sound")
            if frames and not bad:
                bad_packets = 0
                yield from frames


def _without_tags(packets: Iterable["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
    """Where MP3 files are joined, FFmpeg hands on their tags and cover pictures as sound."""
    tag_bytes = 0
    for packet in packets:
        if tag_bytes <= 0 and (tags := _ID3_TAGS.match(bytes(packet))):
            digits = enumerate(reversed(tags["size"] or b""))
            tag_bytes = tags.end() + sum(digit << 7 * place for place, digit in digits)
        if tag_bytes <= 0:
            yield packet
        tag_bytes -= packet.size


class _Mixer:
    """Weights that sum to one: the mean of stereo, and every channel of 5.1 but the LFE."""

    def __init__(self) -> None:
        self._resampler = av.AudioResampler(
            "flt", "mono", options={"rematrix_maxval": "1"}, threads=1
        )
        self._knows_layout = True

    def drain(self, queue: av.AudioFifo) -> Iterator[Array]:
        if block := queue.read():
            for samples in self._mix(block):
                if not np.isfinite(samples).all():
                    raise MediaError("has sound samples that are not finite numbers")
                yield samples

    def _mix(self, block: AudioFrame) -> list[Array]:
        if self._knows_layout:
            try:
                return [frame.to_ndarray()[0] for frame in self._resampler.resample(block)]
            except av.FFmpegError:
                self._knows_layout = False
        channels_CN = _channels(block)
        # The first channel of ambisonics is the sound from all around; the others are directions.
        return [channels_CN[0] if "ambisonic" in block.layout.name else channels_CN.mean(0)]


def _channels(block: AudioFrame) -> Array:
    """As float32 from -1 to 1."""
    stored = block.to_ndarray()
    stored_CN = stored if block.format.is_planar else stored.reshape(block.samples, -1).T
    channels_CN: Array = stored_CN.astype(np.float32)
    if stored.dtype.kind == "f":
        return channels_CN
    channels_CN /= 2 ** (8 * stored.itemsize - 1)
    return channels_CN - 1 if stored.dtype.kind == "u" else channels_CN


_IN_MEMORY = 2**25  # bytes of samples; longer sound waits in a temporary file
_PIECE_SAMPLES = 2**22


def read_sound(
    path: str | Path,
    rate: int,
    window: float | None = None,
    max_windows: int | None = None,
    span: Span | None = None,
) -> Sound:
    """See `SoundRequest`. Raises `AbsentError` for a file without sound."""
    request = SoundRequest(rate, window, max_windows, span)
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
        limit = None if request.streamed else request.max_windows
        if limit is not None and len(starts_W) > limit:
            starts_W = starts_W[np.arange(limit) * len(starts_W) // limit]
        bounds_W2 = np.stack([starts_W, np.minimum(starts_W + length, stop)], axis=1)
        if request.slack:
            edges = [self._quietest(request, edge) for edge in starts_W[1:].tolist()]
            bounds_W2[1:, 0] = bounds_W2[:-1, 1] = edges
        step = max(_PIECE_SAMPLES // length, 1) if request.streamed else len(bounds_W2)
        for piece_W2 in np.split(bounds_W2, range(step, len(bounds_W2), step)):
            windows = tuple(self._samples(request.rate, *pair) for pair in piece_W2.tolist())
            yield Sound(windows, self._start + piece_W2 / request.rate, request.rate)

    def _quietest(self, request: SoundRequest, edge: int) -> int:
        """The middle of the quietest quarter of a second within the slack before `edge`."""
        first, width = edge - round(request.slack * request.rate), request.rate // 4
        energy_N = np.square(self._samples(request.rate, first, edge), dtype=float).cumsum()
        return first + int((energy_N[width:] - energy_N[:-width]).argmin()) + width // 2

    def _read(self, path: Path, until: float) -> None:
        if not may_have_sound(path):
            raise NoStreamError("has no audio stream")
        index = PacketIndex(path, "audio")
        with index.container, closing(index.read()) as packets:
            try:
                self._decode(MonoStream(index, packets), until)
            except MediaError as error:
                self._error = error
            deque(packets, maxlen=0)
        self._file_end = index.file_end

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
