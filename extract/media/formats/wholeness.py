"""Tells a file that is cut off or has lost data from one that only looks so."""

import os
import struct
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from reelcache.extract.media.container import BROADCAST_FORMATS, damaged, format_name, open_file
from reelcache.extract.media.formats.packets import Packets
from reelcache.features.common.errors import MediaError

_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_SIZE = b"\0\x08filesize\0"
_LOST_START = (0.25, 30)  # seconds: a clock that starts later than this was simply running
_SEAM = 0.25  # seconds between parts of one recording, as sound pads each
_NEW_RECORDING = 10  # seconds; a shorter gap between joined parts is a missing part
_TS_PACKET = 188  # bytes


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
    if len(packets) > 2:
        starts_P = np.concatenate([[0], np.sort(packets.pts)])
        steps_P = np.diff(starts_P)
        holes = np.flatnonzero(steps_P > 1.5 * np.median(steps_P))
        lost_start = _LOST_START[0] < steps_P[0] * packets.tick < _LOST_START[1]
        holes = holes[(holes > 0) | lost_start]
        if len(holes):
            raise damaged(starts_P[holes[0]] * packets.tick - packets.origin, "has lost data")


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
