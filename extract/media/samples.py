"""Decodes an audio stream to mono samples on the picture's clock."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from av import AudioFrame

from reelcache.extract.media.container import (
    check_duration,
    clock_origin,
    damaged,
    decode_strictly,
    format_name,
)
from reelcache.extract.media.survey import Survey
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_BLOCK = 2**16  # samples converted at a time
_GAP = 0.1  # seconds: a longer pause in the timestamps is silence; a shorter one is jitter
_RAGGED_END = 2  # packets at either end that may be partial, or tags


class MonoStream:
    def __init__(self, survey: Survey, packets: Iterable["av.Packet[Any]"]) -> None:
        self._container, self._stream, self._packets = survey.container, survey.stream, packets
        decode_strictly(self._stream)
        self.start = 0.0  # of the first sample, in seconds

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Mono float32 samples, with their rate. Broadcasts change channels and rate midway."""
        for (rate, _, _), frames in groupby(
            self._frames(), key=lambda pair: (pair[1].rate, pair[1].layout, pair[1].format.name)
        ):
            # Weights that sum to one: the mean of stereo, and every channel of 5.1 but the LFE.
            mixer = av.AudioResampler("flt", "mono", options={"rematrix_maxval": "1"}, threads=1)
            queue = av.AudioFifo()
            for pause, frame in frames:
                if pause or queue.samples >= _BLOCK:
                    yield from ((rate, samples) for samples in _mix(mixer, queue))
                for start in range(0, pause, _BLOCK):
                    yield rate, _silence(min(_BLOCK, pause - start))
                frame.pts = None
                queue.write(frame)
            yield from ((rate, samples) for samples in _mix(mixer, queue))

    def _frames(self) -> Iterator[tuple[int, AudioFrame]]:
        """Each frame, after the number of silent samples that its timestamp calls for."""
        origin, tick = clock_origin(self._container), float(self._stream.time_base)
        reached: float | None = None
        gapless = format_name(self._container) == "flac"  # its timestamps count samples
        bad_packets = 0
        for packet in chain(self._packets, [None]):
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                bad_packets += 1
                if bad_packets > _RAGGED_END:
                    raise damaged(reached or 0, "has damaged sound") from None
                continue
            for frame in frames:
                if frame.is_corrupt or (bad_packets and reached is not None and packet):
                    raise damaged(reached or 0, "has damaged sound")
                bad_packets = 0
                stamp = (reached or 0) if frame.pts is None else frame.pts * tick - origin
                if reached is None:
                    reached = self.start = max(stamp, 0)
                if gapless and stamp > reached + 1e-3:
                    raise damaged(reached, "has lost data")
                pause = round((stamp - reached) * frame.rate) if stamp - reached > _GAP else 0
                reached += (pause + frame.samples) / frame.rate
                check_duration(reached)
                yield pause, frame


def _mix(mixer: av.AudioResampler, queue: av.AudioFifo) -> Iterator[Array]:
    if queue.samples:
        for frame in mixer.resample(queue.read()):
            samples = frame.to_ndarray()[0]
            if not np.isfinite(samples).all():
                raise MediaError("has sound samples that are not finite numbers")
            yield samples


def _silence(samples: int) -> Array:
    return np.zeros(samples, np.float32)
