"""Finds frames by index, decoding as little as gives the very same pixels."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
from av import VideoFrame

from reelcache.extract.media.container import damaged
from reelcache.extract.media.cursor import Cursor, Numbered
from reelcache.extract.media.picture import Colours, Geometry
from reelcache.extract.media.timeline import read_timeline
from reelcache.features.errors import MediaError
from reelcache.features.rows import Array

_MAX_REORDER = 16  # frames: how much later than a frame one that it refers to can be shown


class Reader:
    def __init__(self, path: Path, threads: int = 1) -> None:
        self.cursor = Cursor(path, threads)
        try:
            self.timeline = read_timeline(self.cursor)
            aspect = self.cursor.stream.sample_aspect_ratio
            self.geometry = Geometry.of(self.timeline.sample, aspect)
        except BaseException:
            self.close()
            raise
        self.times: Array = np.maximum(self.timeline.times, 0)
        self._colours = Colours()
        self._keyframes = self.timeline.keyframes
        self._walk: Numbered | None = None
        self._upcoming = -1  # the frame after the last one read; `_walk` yields it next

    def close(self) -> None:
        self.cursor.close()

    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """The RGB pixels, as stored, of distinct ascending frames."""
        for index, frame in self._frames(indices.tolist()):
            yield index, self._colours.rgb(frame)

    def _frames(self, indices: list[int]) -> Numbered:
        if self.timeline.kept:
            yield from ((index, self.timeline.kept[index]) for index in indices)
            return
        pending = deque(indices)
        if pending and self._keyframes is not None:
            # A caller who reads on and on would have each jump repeat the one before.
            reads_on = indices[0] == self._upcoming and indices[-1] < indices[0] + len(indices)
            with suppress(MediaError):
                for found in self._walk_to(indices) if reads_on else self._jump_to(indices):
                    pending.popleft()
                    yield found
            if pending:  # either the keyframes are false or the file is damaged: this will tell
                self._keyframes = self._walk = None
        yield from self._walk_to(list(pending))

    def _jump_to(self, indices: list[int]) -> Numbered:
        """Decode from each needed keyframe to its last wanted frame, skipping what none needs."""
        assert self._keyframes is not None
        self._walk, self._upcoming = None, indices[-1] + 1
        packets_T = self.timeline.packets
        for keyframe, run in groupby(indices, key=self._keyframes.item):
            wanted = set(run)
            stop = int(packets_T[list(wanted)].max()) + 1
            group_G = np.arange(*np.searchsorted(self._keyframes, [keyframe, stop]))
            group_G = group_G[packets_T[group_G] < stop]
            needed_G = self.cursor.packets.reference[packets_T[group_G]] | np.isin(group_G, list(wanted))
            frames = self.cursor.decode(keyframe, stop, set(packets_T[group_G[~needed_G]].tolist()))
            verified = self._verified(frames, group_G[needed_G].tolist(), keyframe)
            yield from self._delayed(found for found in verified if found[0] in wanted)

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
        return self._delayed(self._verified(frames, range(self._upcoming, len(self.times)), first))

    def _verified(self, frames: Numbered, indices: Iterable[int], first: int) -> Numbered:
        """Give the frames their indices, making sure that none is missing or out of place."""
        pts_P, jumped = self.cursor.packets.pts, first != self.timeline.start
        if jumped:  # frames shown before the keyframe belong to the group before it
            frames = (found for found in frames if pts_P[found[0]] >= pts_P[first])
        for index in indices:
            number, frame = next(frames, (None, None))
            if frame is None or number != self.timeline.packets[index]:
                raise damaged(self.times[index])
            if jumped and number == first and not frame.key_frame:
                raise damaged(self.times[index])
            yield index, frame

    def _delayed(self, frames: Numbered) -> Numbered:
        """Damage in a frame taints earlier ones that refer to it, so those wait for its verdict."""
        held: deque[tuple[int, VideoFrame]] = deque()
        for found in frames:
            held.append(found)
            if len(held) > _MAX_REORDER * self.cursor.stream.codec_context.has_b_frames:
                yield held.popleft()
        yield from held
