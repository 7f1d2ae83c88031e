"""Finds a video's frames by index, decoding as little as gives the very same pixels."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import av
import numpy as np
from av import VideoFrame

from reelcache.extract.media.colours import Colours
from reelcache.extract.media.container import (
    BROADCAST_FORMATS,
    KEPT_PIXELS,
    check_duration,
    cropping,
    damaged,
    demux,
    format_name,
    main_stream,
    open_media,
    strict_decoder,
)
from reelcache.extract.media.geometry import Geometry
from reelcache.extract.media.packets import PacketIndex
from reelcache.extract.media.readers.interface import Reader
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

Numbered: TypeAlias = Iterator[tuple[int, VideoFrame]]

_READ_THROUGH = 64  # packets: a shorter way is read, not sought


class Cursor:
    """Packets are known from the index, so a seek that lands elsewhere is noticed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        index = PacketIndex(path, "video")
        self.container = index.container
        try:
            deque(index.read(), maxlen=0)
        except BaseException:
            self.close()
            raise
        self.packets, self.file_end = index.packets, index.file_end or 0
        self._attach()
        self.position = len(self.packets)

    def close(self) -> None:
        self.container.close()

    def twin(self) -> Self:
        """Another cursor on the file, with a decoder of its own, that needs no new index."""
        twin = copy(self)
        twin.container = open_media(self._path)
        twin._attach()
        return twin

    def reopen(self) -> None:
        """Start at the first packet, with a decoder that remembers nothing."""
        container = open_media(self._path)
        self.container.close()
        self.container = container
        self._attach()

    def decode(self, first: int, stop: int, skipped: Container[int] = ()) -> Numbered:
        """The frames of packets `first` to `stop`, as shown, each with its packet's number."""
        self._move_to(first)
        codec = self._decoder
        codec.flush_buffers()
        number = first
        try:
            for number in range(first, stop):
                packet = self._read()
                if number not in skipped:
                    packet.pts, packet.dts = number, None  # the frame will carry it back
                    yield from self._checked(codec.decode(packet))
            yield from self._checked(codec.decode(None))
        except av.FFmpegError:
            raise damaged(self.packets.seconds(number)) from None

    def _checked(self, frames: list[VideoFrame]) -> Numbered:
        for frame in frames:
            number = self.position - 1 if frame.pts is None else frame.pts
            if frame.is_corrupt:
                raise damaged(self.packets.seconds(number))
            yield number, frame

    def _attach(self) -> None:
        self.stream = main_stream(self.container, "video")
        if self.stream is None:
            raise _changed()
        self._decoder = strict_decoder(self.stream, self.packets.separate_alpha)
        self._unread = demux(self.container, self.stream)
        self.position = 0

    def _read(self) -> "av.Packet[Any]":
        packet = next(self._unread, None)
        if packet is None or self.packets.offsets[self.position] not in (packet.pos, -1):
            raise _changed()
        self.position += 1
        return packet

    def _move_to(self, number: int) -> None:
        if not 0 <= number - self.position <= _READ_THROUGH and not self._seek_before(number):
            self.reopen()
        while self.position < number:
            self._read()

    def _seek_before(self, number: int) -> bool:
        """Containers seek by one timestamp or the other, and some only roughly."""
        packets = self.packets
        earlier = max(number - _READ_THROUGH, 0)
        for ticks in (packets.pts[number], packets.dts[number], packets.dts[earlier]):
            with suppress(av.FFmpegError, ValueError):  # the latter: no such timestamp
                self.container.seek(int(ticks), stream=self.stream)
                unread = demux(self.container, self.stream)
                for packet in islice(unread, 1):
                    found = packets.numbers_of(packet)
                    if len(found) == 1 and found[0] <= number:
                        self._unread, self.position = chain([packet], unread), found[0]
                        return True
        return False


def _changed() -> MediaError:
    return MediaError("changed while it was being read")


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
    ticks_T, recordings_T = ticks_P[packets_T], packets.recordings[packets_T]
    if not np.isnan(ticks_T).any() and not packets.restarts.any():
        return np.asarray(np.sort(ticks_T) * packets.tick - packets.origin)
    # Joined recordings follow each other, each at its own pace, which a browser's varies.
    times_T = ticks_T[np.lexsort([ticks_T, recordings_T])] * packets.tick - packets.origin
    steps, at_join = np.diff(times_T), np.diff(recordings_T) > 0
    if at_join.any() and not at_join.all() and (steps[~at_join] > 0).all():
        steps[at_join] = np.median(steps[~at_join])
        return np.append(times_T[0], steps).cumsum()
    return np.arange(len(packets_T)) / float(cursor.stream.guessed_rate or 25)


class StreamReader(Reader):
    """It either jumps from keyframe to keyframe, or walks through every frame in order."""

    def __init__(self, path: Path) -> None:
        self.cursor = Cursor(path)
        try:
            self.timeline = read_timeline(self.cursor)
            check_duration(self.timeline.end)
            sample, aspect = self.timeline.sample, self.cursor.stream.sample_aspect_ratio
            self._aperture, size = _aperture(self.cursor, sample)
            self.geometry = Geometry.of(sample, size, aspect)
        except BaseException:
            self.close()
            raise
        self.times = np.maximum(self.timeline.times, 0)
        self.end = self.timeline.end
        self.file_end = max(self.end, self.cursor.file_end)
        # Screen recorders write 32-bit pixels to AVI with the fourth byte left at zero.
        self._new_colours = partial(Colours, format_name(self.cursor.container) == "avi")
        self._colours = self._new_colours()
        self._keyframes = self.timeline.keyframes
        self._walk: Numbered | None = None
        self._upcoming = -1  # the frame after the last one read; `_walk` yields it next

    def close(self) -> None:
        self.cursor.close()

    def twin(self) -> Self:
        twin = copy(self)
        twin.cursor, twin._colours = self.cursor.twin(), self._new_colours()
        twin._walk, twin._upcoming = None, -1
        return twin

    def independent_runs(self, indices: Array) -> list[Array]:
        if self._keyframes is None or self.timeline.kept:
            return [indices]
        return np.split(indices, np.flatnonzero(np.diff(self._keyframes[indices])) + 1)

    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        for index, frame in self._frames(indices.tolist()):
            yield index, self._colours.rgb(frame)[self._aperture]

    def _frames(self, indices: list[int]) -> Numbered:
        if self.timeline.kept:
            yield from ((index, self.timeline.kept[index]) for index in indices)
            return
        pending = deque(indices)
        if pending and self._keyframes is not None:
            # For a caller who reads on and on, each jump would repeat the one before.
            reads_on = indices[0] == self._upcoming and indices[-1] < indices[0] + len(indices)
            frames = self._walk_to(indices) if reads_on else self._jump_to(indices, self._keyframes)
            with suppress(MediaError):
                for found in frames:
                    pending.popleft()
                    yield found
            if pending:  # the keyframes are false or the file is damaged; a walk tells which
                trusted, self._keyframes, self._walk = self._keyframes, None, None
                try:
                    yield from self._walk_to(list(pending))
                except MediaError:
                    self._keyframes = trusted
                    raise
        else:
            yield from self._walk_to(indices)

    def _jump_to(self, indices: list[int], keyframes_T: Array) -> Numbered:
        """Decode from each needed keyframe to its last wanted frame, skipping what none needs."""
        self._walk, self._upcoming = None, indices[-1] + 1
        packets_T = self.timeline.packets
        for keyframe, run in groupby(indices, key=keyframes_T.item):
            wanted = list(run)
            stop = int(packets_T[wanted].max()) + 1
            group_G = np.arange(*np.searchsorted(keyframes_T, [keyframe, stop]))
            group_G = group_G[packets_T[group_G] < stop]
            needed_G = self.cursor.packets.reference[packets_T[group_G]] | np.isin(group_G, wanted)
            frames = self.cursor.decode(keyframe, stop, set(packets_T[group_G[~needed_G]].tolist()))
            remaining = deque(wanted)
            for index, frame in self._verified(frames, group_G[needed_G], keyframe):
                if remaining and index == remaining[0]:
                    yield remaining.popleft(), frame

    def _walk_to(self, indices: list[int]) -> Numbered:
        """Decode every frame in order, going on from the last call where possible."""
        for index in indices:
            walk, self._walk = self._walk, None  # an error or an interrupt ends the walk
            if walk is None or index < self._upcoming:
                walk = self._start_walk(index)
            for _ in range(index - self._upcoming + 1):
                _, frame = next(walk)
            self._walk, self._upcoming = walk, index + 1
            yield index, frame

    def _start_walk(self, index: int) -> Numbered:
        if self._keyframes is None:
            self.cursor.reopen()
            self._upcoming, first = 0, self.timeline.start
        else:
            first = int(self._keyframes[index])
            self._upcoming = int(np.searchsorted(self._keyframes, first))
        frames = self.cursor.decode(first, self.timeline.stop)
        return self._verified(frames, np.arange(self._upcoming, len(self.times)), first)

    def _verified(self, frames: Numbered, indices_N: Array, first: int) -> Numbered:
        """Give the frames from packet `first` on their indices, if none is missing or misplaced."""
        pts_P, jumped = self.cursor.packets.pts, first != self.timeline.start
        if jumped:  # frames shown before the keyframe belong to the group before it
            frames = (found for found in frames if pts_P[found[0]] >= pts_P[first])
        # Damage is flagged on its own frame, but taints those decoded later and shown earlier. So
        # a frame is held until no packet before its own is still to come.
        packets_N = self.timeline.packets[indices_N]
        to_come_N = np.minimum.accumulate(np.append(packets_N[1:], np.inf)[::-1])[::-1]
        held: deque[tuple[int, int, VideoFrame]] = deque()
        for index, packet, to_come in zip(indices_N, packets_N, to_come_N, strict=True):
            number, frame = next(frames, (None, None))
            if frame is None or number != packet:
                raise damaged(self.times[index])
            if jumped and number == first and not frame.key_frame:
                raise damaged(self.times[index])
            held.append((packet, int(index), frame))
            while held and held[0][0] <= to_come:
                yield held.popleft()[1:]


def _aperture(cursor: Cursor, sample: VideoFrame) -> tuple[tuple[slice, slice], tuple[int, int]]:
    """The rows and columns that are shown, and how many. A crop that leaves nothing is ignored."""
    top, bottom, left, right = cropping(cursor.stream)
    size = sample.height - top - bottom, sample.width - left - right
    if min(size) < 1:
        return np.s_[:, :], (sample.height, sample.width)
    return np.s_[top : -bottom or None, left : -right or None], size
