"""Finds a video's frames by index, decoding as little as gives the very same pixels."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from av import VideoFrame

from reelcache.extract.media.container import check_duration, cropping, damaged, format_name
from reelcache.extract.media.pixels.colours import Colours
from reelcache.extract.media.pixels.geometry import Geometry
from reelcache.extract.media.readers.cursor import Cursor, Numbered
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.readers.timeline import read_timeline
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array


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
