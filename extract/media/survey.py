"""Lists a stream's packets without decoding, and refuses files that are cut off or damaged."""

import math
import threading
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard

from reelcache.extract.media.container import (
    MAX_PACKETS,
    check_duration,
    check_pixels,
    clock_origin,
    damaged,
    demux,
    format_name,
    main_stream,
    open_media,
)
from reelcache.extract.media.nal import BrokenUnitError, UnitInspector
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_LOG_LOCK = threading.RLock()


class NoStreamError(MediaError):
    """The file has no stream of the kind that was asked for."""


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
    last_duration: float  # seconds, of the packet that is shown last; 0 if unknown
    file_end: float  # of all streams, in seconds from the origin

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
    def _by_pts(self) -> tuple[Array, Array]:
        order_P = np.argsort(self.pts).astype(np.int32)
        return order_P, self.pts[order_P]


class Survey:
    """An open file and its main stream of one kind. `packets` is known once `read` has ended."""

    packets: Packets
    whole = False  # until `read` has ended without an error

    def __init__(self, path: Path, kind: Literal["video", "audio"]) -> None:
        with _logged_errors() as self._errors, ExitStack() as on_error:
            self.container = on_error.enter_context(open_media(path))
            self.stream = main_stream(self.container, kind)
            if self.stream is None:
                raise NoStreamError(f"has no {kind} stream")
            check_duration((self.container.duration or 0) / av.time_base)
            if kind == "video":
                check_pixels(self.stream.codec_context.height, self.stream.codec_context.width)
            on_error.pop_all()

    def read(self) -> Generator["av.Packet[Any]", None, None]:
        """The stream's packets. After the last, raises if the file is not whole."""
        container = self.container
        skips = format_name(container) in ("matroska", "flv", "ogg", "asf")
        with ExitStack() as stack:
            errors = stack.enter_context(_logged_errors()) if skips else []
            end = yield from self._scan()
        logged = self._errors + errors if skips else []
        complaints = [message for _, name, message in logged if name == container.format.name]
        _check_complete(container, self.stream, self.packets, end, bool(complaints))
        # A recording that merely stops short may have holes of its own, from a variable rate.
        _check_continuous(self.packets, any("ended prematurely" not in text for text in complaints))
        self.whole = True

    def _scan(self) -> Generator["av.Packet[Any]", None, float]:
        """Returns the second at which the last of all streams ends."""
        container, codec, wanted = self.container, self.stream.codec_context, self.stream.index
        if indexed := format_name(container) == "mov":  # its index tells whether it is whole
            for stream in container.streams:
                stream.discard = Discard.default if stream.index == wanted else Discard.all
        units = UnitInspector(codec.name, codec.extradata or b"")
        inspects, origin = codec.name in ("h264", "hevc"), clock_origin(container)
        ticks = [float(stream.time_base or 0) for stream in container.streams]
        stamps, offsets, sizes, flags = array("d"), array("q"), array("i"), bytearray()
        end, new_header, latest, last_duration = 0.0, False, -math.inf, 0.0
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
        others_end = (container.duration or 0) / av.time_base if indexed else 0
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
            last_duration=last_duration,
            file_end=max(end - origin, others_end),
        )
        return end


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Some containers' readers skip what they cannot parse, and say so only in FFmpeg's log."""
    with _LOG_LOCK, av.logging.Capture() as errors:
        level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield errors
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)


def _check_complete(
    container: InputContainer, stream: Any, packets: Packets, end: float, skipped: bool
) -> None:
    """Compare with what the header promises, where it promises anything."""
    promised = (container.duration or 0) / av.time_base
    match format_name(container):
        case "mov":
            entries = stream.index_entries
            last = entries[len(entries) - 1] if len(entries) else None
            cut = last is not None and last.pos + last.size > (container.size or 0)
        case "avi" if stream.type == "video":  # it counts the frames that repeat without a packet
            promised = stream.frames * packets.tick
            frame_ticks = np.diff(packets.dts).max(initial=1)
            cut = packets.dts.max(initial=0) + frame_ticks < stream.frames < 2**30
        case "matroska":
            cut = skipped and end < promised - 0.1
        case "flv" | "asf" | "flac":
            cut = end < promised - 1
        case _:
            cut = False
    if cut:
        raise MediaError(
            f"is cut off or has lost data: it holds {max(end - packets.origin, 0):.1f} s of the "
            f"{promised:.1f} s that its header promises; copy it again"
        )
    if not len(packets):
        raise MediaError(f"has an empty {stream.type} stream")


def _check_continuous(packets: Packets, skipped: bool) -> None:
    if skipped and len(packets) > 2:
        starts_P = np.concatenate([[0], np.sort(packets.pts)])
        steps_P = np.diff(starts_P)
        holes = np.flatnonzero(steps_P > 1.5 * np.median(steps_P))
        holes = holes[(holes > 0) | (steps_P[0] * packets.tick > 0.25)]
        if len(holes):
            raise damaged(starts_P[holes[0]] * packets.tick - packets.origin, "has lost data")
    # A recording may stop inside its last packet. Joining two flags a packet too, where the
    # clock starts again.
    for packet in np.flatnonzero(packets.corrupt[:-1]).tolist():
        if not (np.diff(packets.dts[packet : packet + 4]) < 0).any():
            raise damaged(packets.seconds(packet), "has lost data")
