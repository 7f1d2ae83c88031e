"""Looks at a JPEG's segments, for two things that Pillow passes over in silence."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import IO, TypeAlias

import av

from reelcache.features.common.errors import MediaError

Data: TypeAlias = bytes | mmap.mmap

START = b"\xff\xd8\xff"

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_END = 0xD9
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_METADATA = range(0xE0, 0xFF)
_BETWEEN = 1024  # bytes: padding, or the headers that a network camera sends


def is_stream(file: IO[bytes]) -> bool:
    """Whether it is Motion JPEG. A photo may be followed by a preview or a second view too."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        first = list(_segments(data, 0))
        if not first or any(data[at + 4 : at + 8] == b"MPF\0" for _, at in first):
            return False
        following = data.find(START, first[-1][1], first[-1][1] + _BETWEEN)
        return following > 0 and _size(data, 0) == _size(data, following)


def check_scans(data: bytes) -> None:
    """libjpeg fills in what it cannot decode. FFmpeg tells, even at an eighth of the size."""
    segments = list(_segments(data, 0))
    if not any(kind in _HUFFMAN_FRAMES for kind, _ in segments):
        return
    last_kind, last_at = segments[-1]
    parts = pairwise([*segments, (_END, last_at + 2 if last_kind == _END else len(data))])
    bare = b"".join(data[at:stop] for (kind, at), (_, stop) in parts if kind not in _METADATA)
    codec = av.CodecContext.create("mjpeg", "r")
    codec.thread_count, codec.options = 1, {"err_detect": "explode", "lowres": "3"}
    with suppress(av.FFmpegError):  # a kind of JPEG that it does not know
        try:
            codec.decode(av.Packet(START[:2] + bare))
        except av.InvalidDataError:
            raise MediaError("is a JPEG that is cut off or damaged; copy it again") from None


def _segments(data: Data, start: int) -> Iterator[tuple[int, int]]:
    """The kind and place of each, to the picture's end."""
    at = start + 2
    while marker := _MARKER.search(data, at):
        kind, at = marker[0][1], marker.end()
        yield kind, marker.start()
        if kind == _END:
            return
        at += int.from_bytes(data[at : at + 2])


def _size(data: Data, start: int) -> bytes | None:
    sizes = (
        data[at + 5 : at + 9] for kind, at in _segments(data, start) if kind in _HUFFMAN_FRAMES
    )
    return next(sizes, None)
