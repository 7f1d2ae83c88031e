"""Lists a stream's packets without decoding, and refuses files that are cut off or damaged.

That finds most overwritten stretches, also among frames that nobody asks for, and tells which
pictures no other refers to.
"""

import math
import os
import re
import struct
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard

from reelcache.extract.media.container import (
    BROADCAST_FORMATS,
    MAX_PACKETS,
    check_duration,
    check_pixels,
    clock_origin,
    damaged,
    demux,
    format_name,
    has_separate_alpha,
    logged,
    main_stream,
    open_file,
    open_media,
)
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_START_CODE = b"\0\0\1"
# The codecs escape every third zero in a row, so these can only be padding at a unit's end.
_ZEROS = bytes(32)


class BrokenUnitError(ValueError):
    pass


class UnitInspector:
    def __init__(self, codec: str, header: bytes) -> None:
        self._hevc = codec == "hevc"
        self._header = header
        # MP4 and Matroska put a length before each unit; transport streams put a start code.
        at = 21 if self._hevc else 4
        self._length_bytes = (header[at] & 3) + 1 if len(header) > at and header[0] == 1 else 0
        self.parameters_change = False  # a packet redefined the header's parameter sets
        self.layered = False  # higher temporal layers may refer to "non-reference" pictures

    def is_reference(self, packet: bytes) -> bool:
        """Whether later packets may need this one."""
        needed = pictured = False
        units = self._by_length(packet) if self._length_bytes else _by_start_code(packet)
        for start, end in units:
            first = packet[start]
            kind = (first >> 1) & 63 if self._hevc else first & 31
            if kind < 32 if self._hevc else 1 <= kind <= 5:  # a slice of a picture
                pictured = True
                needed |= (kind > 14 or kind % 2 == 1) if self._hevc else first >> 5 != 0
                self.layered |= self._hevc and packet[start + 1 : start + 2] != b"\1"
                zeros = packet.find(_ZEROS, start, end)
                if zeros >= 0 and any(packet[zeros:end]):
                    raise BrokenUnitError
            elif kind in ((32, 33, 34) if self._hevc else (7, 8)):
                needed = True
                self.parameters_change |= packet[start:end].rstrip(b"\0") not in self._header
        return needed or not pictured

    def _by_length(self, packet: bytes) -> Iterator[tuple[int, int]]:
        end = 0
        while (start := end + self._length_bytes) < len(packet):
            length = int.from_bytes(packet[end:start])
            if length == 0 and end > 0 and not any(packet[end:]):
                return  # padding
            end = start + length
            if not start < end <= len(packet):
                raise BrokenUnitError
            yield start, end


def _by_start_code(packet: bytes) -> Iterator[tuple[int, int]]:
    code = packet.find(_START_CODE)
    while 0 <= code < len(packet) - len(_START_CODE):
        start = code + len(_START_CODE)
        code = packet.find(_START_CODE, start)
        yield start, len(packet) if code < 0 else code


# Seconds. FFmpeg takes a transport stream's clock that starts again for one that has wrapped
# round, and adds 26 hours.
WRAP = 12 * 3600


@dataclass(frozen=True)
class Packets:
    """One stream's P packets in decoding order. Timestamps are in ticks, NaN if missing."""

    pts: Array
    dts: Array
    offsets: Array  # in the file; -1 if unknown
    sizes: Array  # bytes
    key: Array
    hidden: Array  # decoded but not shown, by an edit list
    corrupt: Array
    reference: Array  # false if it is certain that no other frame needs it
    tick: float  # seconds
    origin: float  # seconds; see `clock_origin`
    parameters_change: bool  # keyframes may then need parameters from earlier packets
    separate_alpha: bool
    last_duration: float  # seconds, of the packet that is shown last; 0 if unknown
    last_end: float  # of the packets of all streams that were read, in seconds from the origin

    def __len__(self) -> int:
        return len(self.pts)

    def seconds(self, packet: int) -> float:
        ticks = np.fmax(self.pts[packet], self.dts[packet])
        return float(np.nan_to_num(ticks * self.tick - self.origin))

    def numbers_of(self, packet: "av.Packet[Any]") -> list[int]:
        """Those with its timestamp and its place in the file."""
        if packet.pts is None:
            return []
        order_P, sorted_P = self._by_pts
        first, stop = sorted_P.searchsorted([packet.pts - 0.5, packet.pts + 0.5])
        same = order_P[first:stop]
        return list(map(int, same[self.offsets[same] == packet.pos]))

    @cached_property
    def restarts(self) -> Array:
        """(P - 1,) whether the clock starts again after each packet, as in joined recordings."""
        steps = np.diff(self.dts) * self.tick
        return np.asarray((steps < 0) | (steps > WRAP))

    @cached_property
    def recordings(self) -> Array:
        """(P,) which recording each packet is of, counting from 0 in a file of joined ones."""
        steps = np.diff(self.pts) * self.tick
        return np.append(0, self.key[1:] & ((steps < 0) | (steps > WRAP))).cumsum()

    @cached_property
    def _by_pts(self) -> tuple[Array, Array]:
        order_P = np.argsort(self.pts).astype(np.int32)
        return order_P, self.pts[order_P]


_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_SIZE = b"\0\x08filesize\0"
_LOST_START = (0.25, 30)  # seconds: a clock that starts later than this was simply running
_SEAM = 0.25  # seconds between parts of one recording, as sound pads each
_NEW_RECORDING = 10  # seconds; a shorter gap between joined parts is a missing part
_TS_PACKET = 188  # bytes
_NEXT_SEGMENT = "ID 0x18538067"  # FFmpeg complains of a joined Matroska file, and reads on

# How a file begins, in the formats whose readers stop at the end of the first of joined files.
_HEADERS = {
    "mov": rb"\0\0\0[\x10-\x40]ftyp(?!hei|avi|mif)",  # those are cover pictures
    "wav": rb"RIFF....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\0\x01\0\0",
    "flv": rb"FLV\x01[\x01\x04\x05]\0\0\0\x09",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
}
_TRAILER = 2**26  # bytes after a file's last packet, for its index and its other streams


def check_complete(
    path: Path,
    container: InputContainer,
    stream: Any,
    packets: Packets,
    indexed: int,
    skipped: bool,
) -> None:
    """Compare with what the header promises, where it promises anything.

    `indexed` packets were listed at opening. `skipped` says that the reader passed over data.
    """
    promised, end = (container.duration or 0) / av.time_base, packets.origin + packets.last_end
    match format_name(container):
        case "mov":
            entries = stream.index_entries
            last = entries[len(entries) - 1] if len(entries) else None
            cut = last is not None and last.pos + last.size > (container.size or 0)
        case "avi" if stream.type == "video":  # it counts the frames that repeat without a packet
            promised = stream.frames * packets.tick
            frame_ticks = np.diff(packets.dts).max(initial=1)
            cut = packets.dts.max(initial=0) + frame_ticks < stream.frames < 2**30
            cut = cut and not (indexed == len(packets) and _has_stated_size(path))
        case "matroska":
            cut = skipped and end < promised - 0.1
        case "flv" | "asf":  # their last frame may stay on screen for long
            cut = end < promised - 1 and (skipped or not _has_stated_size(path))
        case "flac":
            cut = end < promised - 1
        case _:
            cut = False
    if cut:
        raise MediaError(
            f"is cut off or has lost data: it holds {max(packets.last_end, 0):.1f} s of the "
            f"{promised:.1f} s that its header promises; copy it again"
        )
    if not len(packets):
        raise MediaError(f"has an empty {stream.type} stream")


def check_no_hole(packets: Packets) -> None:
    """For a file whose reader passed over data: was any of it this stream's?"""
    for pts_P in np.split(packets.pts, np.flatnonzero(np.diff(packets.recordings)) + 1):
        if len(pts_P) <= 2:
            continue
        starts_P = np.concatenate([[0], np.sort(pts_P)])
        steps_P = np.diff(starts_P)
        holes = np.flatnonzero(steps_P > 1.5 * np.median(steps_P))
        lost_start = _LOST_START[0] < steps_P[0] * packets.tick < _LOST_START[1]
        holes = holes[(holes > 0) | lost_start]
        if len(holes):
            raise damaged(starts_P[holes[0]] * packets.tick - packets.origin, "has lost data")


def check_no_second_file(path: Path, container: InputContainer, packets: Packets) -> None:
    """Otherwise files that were joined with `cat` would pass for the first of them."""
    if header := _HEADERS.get(format_name(container)):
        with open_file(path) as file:
            file.seek(packets.offsets[~packets.hidden].max(initial=1))
            if re.search(header, file.read(_TRAILER), re.DOTALL):
                raise MediaError(
                    "is several files joined end to end, and in this format only the first could "
                    "be read; keep them apart, or join them with ffmpeg's concat"
                )


def check_flagged(path: Path, container: InputContainer, stream: Any, packets: Packets) -> None:
    """The reader flags a packet that lost data, but also where recordings stop or are joined."""
    flagged = np.flatnonzero(packets.corrupt[:-1]).tolist()
    if format_name(container) in BROADCAST_FORMATS:
        # The last unit of a recording may hold many packets. Only its first has an offset.
        last_unit = np.flatnonzero(packets.offsets >= 0).max(initial=0)
        flagged = [number for number in flagged if number < last_unit - 1]
    for number in flagged:
        if _is_seam(path, stream, packets, number):
            packets.corrupt[number] = False
        elif not packets.restarts[number : number + 3].any():
            raise damaged(packets.seconds(number), "has lost data")


def _has_stated_size(path: Path) -> bool:
    """Whether an AVI, ASF or FLV file is as long as its header says."""
    with open_file(path) as file:
        head, size = file.read(2**16), os.fstat(file.fileno()).st_size
    if head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little") + 8
    elif head.startswith(b"FLV"):
        after = head.partition(_FLV_SIZE)[2]
        stated = struct.unpack(">d", after[:8])[0] if len(after) >= 8 else 0
    else:
        stated = int.from_bytes(head.partition(_ASF_PROPERTIES)[2][24:32], "little")
    return 0 < stated <= size


def _is_seam(path: Path, stream: Any, packets: Packets, flagged: int) -> bool:
    """Whether a transport stream's packet counter merely starts again, at a keyframe."""
    keys = flagged + 1 + np.flatnonzero(packets.key[flagged + 1 : flagged + 3])
    if not len(keys) or not 0 <= packets.offsets[flagged] < packets.offsets[keys[0]]:
        return False
    steps = np.diff(packets.dts[max(flagged - 8, 0) : keys[0] + 1]) * packets.tick
    if not (0 < steps[-1] <= steps[:-1].max(initial=0) + _SEAM or steps[-1] > _NEW_RECORDING):
        return False
    with open_file(path) as file:
        file.seek(packets.offsets[flagged])
        data = file.read(packets.offsets[keys[0]] - packets.offsets[flagged] + _TS_PACKET)
    if len(data) % _TS_PACKET:
        return False
    sync_N, high_N, low_N, flags_N = np.frombuffer(data, np.uint8).reshape(-1, _TS_PACKET).T[:4]
    carries_N = ((high_N.astype(int) & 31) << 8 | low_N == stream.id) & (flags_N & 16 > 0)
    counters = flags_N[carries_N] % 16
    counts_on = (np.diff(counters[:-1]) % 16 == 1).all()
    return bool((sync_N == 0x47).all() and len(counters) and counts_on and counters[-1] <= 1)


class NoStreamError(MediaError):
    """The file has no stream of the kind that was asked for."""


class PacketIndex:
    """An open file and its main stream of one kind. `packets` is known once `read` has ended."""

    packets: Packets
    file_end: float | None = None  # in seconds, once `read` has found the file whole

    def __init__(self, path: Path, kind: Literal["video", "audio"]) -> None:
        self._path = path
        with logged(av.logging.ERROR) as self._errors, ExitStack() as on_error:
            self.container = on_error.enter_context(open_media(path))
            self.stream = main_stream(self.container, kind)
            if self.stream is None:
                raise NoStreamError(f"has no {kind} stream")
            if format_name(self.container) not in BROADCAST_FORMATS:  # whose length is a guess
                # Some headers count from zero, however late the clock starts.
                stated = (self.container.duration or 0) / av.time_base
                check_duration(stated - max(clock_origin(self.container), 0))
            if kind == "video":
                check_pixels(self.stream.codec_context.height, self.stream.codec_context.width)
            on_error.pop_all()

    def read(self) -> Generator["av.Packet[Any]", None, None]:
        """The stream's packets. After the last, raises if the file is not whole."""
        container, stream, name = self.container, self.stream, format_name(self.container)
        indexed = len(stream.index_entries)
        # These readers skip what they cannot parse, and say so only in FFmpeg's log.
        skips = name in ("matroska", "flv", "ogg", "asf")
        with ExitStack() as stack:
            errors = stack.enter_context(logged(av.logging.ERROR)) if skips else []
            yield from self._scan()
        errors = self._errors + errors if skips else []
        complaints = [
            message
            for _, component, message in errors
            if component == container.format.name and _NEXT_SEGMENT not in message
        ]
        check_no_second_file(self._path, container, self.packets)
        check_complete(self._path, container, stream, self.packets, indexed, bool(complaints))
        # A recording that merely stops short may have holes of its own, from a variable rate.
        if any("ended prematurely" not in text for text in complaints):
            check_no_hole(self.packets)
        check_flagged(self._path, container, stream, self.packets)
        # Of an MP4, only one stream was read.
        stated = (container.duration or 0) / av.time_base if name == "mov" else 0
        self.file_end = max(self.packets.last_end, stated)

    def _scan(self) -> Iterator["av.Packet[Any]"]:
        container, codec, wanted = self.container, self.stream.codec_context, self.stream.index
        if format_name(container) == "mov":  # its index tells whether it is whole
            for stream in container.streams:
                stream.discard = Discard.default if stream.index == wanted else Discard.all
        units = UnitInspector(codec.name, codec.extradata or b"")
        inspects, origin = codec.name in ("h264", "hevc"), clock_origin(container)
        ticks = [float(stream.time_base or 0) for stream in container.streams]
        stamps, offsets, sizes, flags = array("d"), array("q"), array("i"), bytearray()
        end, latest, last_duration = 0.0, -math.inf, 0.0
        new_header = separate_alpha = False
        for packet in demux(container):
            index, pts, dts = packet.stream_index, packet.pts, packet.dts
            seconds = ((dts or 0) if pts is None else pts) * ticks[index]
            duration = (packet.duration or 0) * ticks[index]
            end = max(end, seconds + duration)
            if index != wanted:
                continue
            if seconds >= latest and not packet.is_discard:
                latest, last_duration = seconds, duration
            corrupt, key = packet.is_corrupt, packet.is_keyframe
            try:
                reference = corrupt or not inspects or units.is_reference(bytes(packet))
            except BrokenUnitError:
                raise damaged(seconds - origin) from None
            if not sizes:
                separate_alpha = has_separate_alpha(self.stream, packet)
            new_header |= key and packet.has_sidedata("new_extradata")
            stamps.extend((math.nan if pts is None else pts, math.nan if dts is None else dts))
            offsets.append(packet.pos or -1)
            sizes.append(packet.size)
            flags.extend((key, packet.is_discard, corrupt, reference))
            if len(sizes) > MAX_PACKETS:
                raise MediaError(f"has more than {MAX_PACKETS:,} frames, the limit, so split it")
            yield packet
        pts_P, dts_P = np.frombuffer(stamps).reshape(-1, 2).T
        key_P, hidden_P, corrupt_P, reference_P = np.frombuffer(flags, bool).reshape(-1, 4).T
        self.packets = Packets(
            pts=pts_P,
            dts=dts_P,
            offsets=np.frombuffer(offsets, np.int64),
            sizes=np.frombuffer(sizes, np.int32),
            key=key_P,
            hidden=hidden_P,
            corrupt=corrupt_P,
            reference=reference_P | units.layered,
            tick=ticks[wanted],
            origin=origin,
            parameters_change=new_header or units.parameters_change,
            separate_alpha=separate_alpha,
            last_duration=last_duration,
            last_end=end - origin,
        )
