"""Decodes an audio stream to mono samples on the picture's clock."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from av import AudioFrame

from reelcache.extract.media.container import (
    BROADCAST_FORMATS,
    check_duration,
    clock_origin,
    damaged,
    format_name,
    strict_decoder,
)
from reelcache.extract.media.formats.packets import WRAP
from reelcache.extract.media.formats.survey import Survey
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_BLOCK = 2**16  # samples converted at a time
_GAP = 0.1  # seconds: a longer pause in the timestamps is silence; a shorter one is jitter
_AMR_SILENCE = 6  # bytes: phones send such packets between words, and FFmpeg cannot decode them
_RAGGED_END = 2  # packets at either end that may be partial, or tags
_RAGGED_START = 32  # packets: in a recording's first bytes, much looks like a frame's start


class MonoStream:
    def __init__(self, survey: Survey, packets: Iterable["av.Packet[Any]"]) -> None:
        self._container, self._stream, self._packets = survey.container, survey.stream, packets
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
        for frame in self._decoded():
            stamp = (self._reached or 0) if frame.pts is None else frame.pts * tick - origin
            if self._reached is None:
                self._reached = self.start = max(stamp, 0)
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
        for packet in chain(self._packets, [None]):
            if packet and packet.size <= _AMR_SILENCE and self._decoder.name.startswith("amr"):
                continue
            try:
                frames = self._decoder.decode(packet)
                bad = any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames, bad = [], True
            bad_packets += bad
            begun = self._reached is not None
            most = _RAGGED_START if broadcast and not begun else _RAGGED_END
            if bad_packets > most or (bad_packets and begun and packet and frames and not bad):
                raise damaged(self._reached or 0, "has damaged sound")
            if frames and not bad:
                bad_packets = 0
                yield from frames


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
