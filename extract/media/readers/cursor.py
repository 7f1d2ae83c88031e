"""Decodes stretches of a video stream, addressed by packet number."""

from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import av
from av import VideoFrame

from reelcache.extract.media.container import (
    damaged,
    demux,
    main_stream,
    open_media,
    strict_decoder,
)
from reelcache.extract.media.formats.survey import Survey
from reelcache.features.common.errors import MediaError

Numbered: TypeAlias = Iterator[tuple[int, VideoFrame]]

_READ_THROUGH = 64  # packets: a shorter way is read, not sought


class Cursor:
    """Packets are known from the survey, so a seek that lands elsewhere is noticed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        survey = Survey(path, "video")
        self.container = survey.container
        try:
            deque(survey.read(), maxlen=0)
        except BaseException:
            self.close()
            raise
        self.packets, self.file_end = survey.packets, survey.file_end or 0
        self._attach()
        self.position = len(self.packets)

    def close(self) -> None:
        self.container.close()

    def twin(self) -> Self:
        """Another cursor on the file, with a decoder of its own, that needs no new survey."""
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
