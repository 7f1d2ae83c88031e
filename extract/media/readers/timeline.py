"""Which packet shows which frame, and when: from reliable timestamps, or else by decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import av
import numpy as np
from av import VideoFrame

from reelcache.extract.media.container import BROADCAST_FORMATS, KEPT_PIXELS, format_name
from reelcache.extract.media.readers.cursor import Cursor
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

# These store when each frame is shown, and these codecs show exactly one frame for each packet.
_TIMED_FORMATS = {"mov", "matroska", "mpegts", "flv"}
_REGULAR_CODECS = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "dnxhd", "ffv1", "rawvideo"}
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders: unknown, progressive
_PLACEHOLDER = 20  # bytes: an MPEG-4 packet this short may hold no frame
_ORDER_PROBE = 24  # packets


@dataclass(frozen=True)
class Timeline:
    """T frames in the order shown."""

    times: Array  # (T,) seconds
    end: float  # when the last frame leaves the screen
    packets: Array  # (T,) the packet that shows each frame
    start: int  # the packets that are decoded, first and past the last
    stop: int
    sample: VideoFrame  # the first frame
    keyframes: Array | None = None  # (T,) the packet to start from, if it is safe to jump
    kept: Sequence[VideoFrame] = ()  # every frame, or none


def read_timeline(cursor: Cursor) -> Timeline:
    return (_is_regular(cursor) and _from_timestamps(cursor)) or _by_decoding(cursor)


def _is_regular(cursor: Cursor) -> bool:
    """Whether each packet is one frame, and its timestamp says when it is shown."""
    packets, codec = cursor.packets, cursor.stream.codec_context
    container, name = format_name(cursor.container), codec.codec.canonical_name
    never_reordered = name not in ("h264", "hevc") and not codec.has_b_frames
    return bool(
        (container in _TIMED_FORMATS or (container == "avi" and never_reordered))
        and (name in _REGULAR_CODECS or (name == "mpeg4" and packets.sizes.min() > _PLACEHOLDER))
        and codec.field_order in _PROGRESSIVE  # else a packet may be half a frame
        and packets.key[0]
        and not packets.corrupt.any()
        and packets.pts.min() == packets.pts[0]  # else the first frames may lack what they need
        and not packets.restarts.any()
        and len(np.unique(packets.pts)) == len(packets)
    )


def _from_timestamps(cursor: Cursor) -> Timeline | None:
    packets, codec = cursor.packets, cursor.stream.codec_context
    stop = len(packets)
    keys_K = np.flatnonzero(packets.key)
    # A transport stream states no length, and a recording may stop inside a frame.
    if format_name(cursor.container) == "mpegts" and not _decodes(cursor, keys_K[-1], stop):
        if keys_K[-1] < stop - 1 and not _decodes(cursor, keys_K[-1], stop - 1):
            return None
        stop -= 1
    order_P = np.argsort(packets.pts[:stop])
    packets_T = order_P[~packets.hidden[order_P]]
    if not len(packets_T):
        return None
    # Remuxing a raw stream can stamp reordered frames in decoding order. Only decoding tells.
    doubtful = codec.has_b_frames and (np.diff(order_P) > 0).all()
    probe_stop = min(packets_T[0] + (_ORDER_PROBE if doubtful else 1), stop)
    probe = list(cursor.decode(0, probe_stop))
    if [number for number, _ in probe] != packets_T[packets_T < probe_stop].tolist():
        return None
    # In an open group of pictures, frames shown before a keyframe need the previous one.
    latest_T = np.searchsorted(packets.pts[keys_K], packets.pts[packets_T], side="right") - 1
    keyframes_T = keys_K[latest_T]
    jumps = not packets.parameters_change and (keyframes_T <= packets_T).all()
    times_T = packets.pts[packets_T] * packets.tick - packets.origin
    end, sample = _end(cursor, times_T), probe[0][1]
    return Timeline(times_T, end, packets_T, 0, stop, sample, keyframes_T if jumps else None)


def _decodes(cursor: Cursor, first: int, stop: int) -> bool:
    try:
        return stop - 1 in [number for number, _ in cursor.decode(first, stop)]
    except MediaError:
        return False


def _by_decoding(cursor: Cursor) -> Timeline:
    packets, name = cursor.packets, format_name(cursor.container)
    start = int(packets.key.argmax())  # a recording may begin between keyframes
    stop = len(packets)
    try:
        return _count(cursor, start, stop)
    except MediaError:
        if name not in BROADCAST_FORMATS or cursor.position < stop:
            raise
        return _count(cursor, start, stop - 1)  # it stops inside its last frame


def _count(cursor: Cursor, start: int, stop: int) -> Timeline:
    numbers, kept, pixels = [], [], 0
    cursor.reopen()
    for number, frame in cursor.decode(start, stop):
        numbers.append(number)
        kept.append(frame)
        pixels += frame.width * frame.height
        if pixels > KEPT_PIXELS:
            del kept[1:]
    if not numbers:
        raise MediaError("has no frame that can be decoded")
    packets_T = np.array(numbers)
    everything = kept if len(kept) == len(numbers) else ()
    times_T = _times(cursor, packets_T)
    end = _end(cursor, times_T)
    return Timeline(times_T, end, packets_T, start, stop, kept[0], kept=everything)


def _end(cursor: Cursor, times_T: Array) -> float:
    """Where the last frame states no duration, it lasts as long as the one before."""
    last_step = times_T[-1] - times_T[-2] if len(times_T) > 1 else 0
    end = float(times_T[-1] + (cursor.packets.last_duration or last_step))
    container, stream = cursor.container, cursor.stream
    match format_name(container):  # these hold their last frame without a packet to say so
        case "avi" if stream.frames < 2**30:
            return max(end, stream.frames * cursor.packets.tick)
        case "asf" | "flv" if len(container.streams) == 1:
            return max(end, (container.duration or 0) / av.time_base - cursor.packets.origin)
    return end


def _times(cursor: Cursor, packets_T: Array) -> Array:
    packets = cursor.packets
    # AVI stores no times of showing. FFmpeg's guesses at them are late where frames are reordered.
    ticks_P = packets.dts if format_name(cursor.container) == "avi" else packets.pts
    times_T: Array = np.sort(ticks_P[packets_T]) * packets.tick - packets.origin
    if np.isnan(times_T).any() or packets.restarts.any():
        rate = float(cursor.stream.guessed_rate or 25)
        return np.arange(len(packets_T)) / rate
    return times_T
