"""Lists a stream's packets without decoding, and refuses files that are cut off or damaged."""

import math
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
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
    open_media,
)
from reelcache.extract.media.formats.packets import Packets
from reelcache.extract.media.formats.wholeness import check_complete, check_flagged, check_no_hole
from reelcache.extract.media.nal import BrokenUnitError, UnitInspector
from reelcache.features.common.errors import MediaError


class NoStreamError(MediaError):
    """The file has no stream of the kind that was asked for."""


class Survey:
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
        complaints = [message for _, source, message in errors if source == container.format.name]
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
