"""Gathers the frames of many requests, reading through a file as few times as memory allows."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from reelcache.extract.media.container import MAX_PACKETS, ffmpeg_errors
from reelcache.extract.media.geometry import Resizer
from reelcache.extract.media.readers.decord_check import CheckedDecord
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.requests import Decoded, FrameRequest, Frames, Piece, Span
from reelcache.extract.media.sampling import Auto, Rate
from reelcache.extract.media.spans import bounds, check_inside, clips_within
from reelcache.features.common.errors import MediaError
from reelcache.features.common.media_files import RATE_FILE
from reelcache.features.common.rows import Array, Failure

_PIECE_BYTES = 2**25
_OPEN_BYTES = 2**28  # of the overlapping spans that are filled at once


@dataclass
class RequestFrames:
    """One request's C clips of F frames in one piece."""

    request: FrameRequest
    resizer: Resizer
    indices_CF: Array
    moments_C: Array
    pixels: Array | None = None  # of the distinct frames, once the first has come

    def __post_init__(self) -> None:
        self.distinct_U = np.unique(self.indices_CF)


@dataclass
class SpanPlan:
    span: Span | None
    pieces: deque[list[RequestFrames]] = field(default_factory=deque)  # not yet handed over
    failures: Decoded = field(default_factory=dict)

    def parts(self) -> list[RequestFrames]:
        return [part for piece in self.pieces for part in piece]

    def extent(self) -> tuple[int, int]:
        """Its first and last frame."""
        ends = [int(index) for part in self.parts() for index in part.distinct_U[[0, -1]]]
        return min(ends), max(ends)


def check_request(reader: Reader, request: FrameRequest) -> None:
    has_fps = request.streamed and not isinstance(request.sampling, Auto)
    if (request.span or has_fps) and not reader.has_clock:
        raise MediaError(
            "is a set of pictures without a frame rate, which segments and fps need; "
            f"put them in a folder, and their number a second in a {RATE_FILE} in or above it"
        )
    check_inside(request.span, reader.file_end)
    if isinstance(rate := request.sampling, Rate):
        start, end = bounds(request.span)
        if (min(end, reader.end) - start) * rate.fps * rate.frames > MAX_PACKETS:
            raise MediaError(f"would give over {MAX_PACKETS:,} frames, the limit, so lower fps")


def plan_pieces(
    reader: Reader, span: Span | None, resizers: Mapping[FrameRequest, Resizer]
) -> deque[list[RequestFrames]]:
    """Streamed requests are cut at common times. Every other request is in the last piece."""
    taken = {r: clips_within(r.sampling, span, reader.times, reader.end) for r in resizers}
    start, end = bounds(span)[0], min(bounds(span)[1], reader.end)

    def frames_a_second(request: FrameRequest) -> float:
        if not isinstance(rate := request.sampling, Rate):
            return taken[request][0].size / (end - start)
        return 0 if isinstance(rate, Auto) and rate.is_sparse else rate.fps * rate.frames

    streamed = [request for request in resizers if request.streamed]
    bytes_a_second = sum(frames_a_second(r) * resizers[r].frame_bytes for r in streamed)
    pieces = defaultdict(list)
    for request in streamed:
        indices_CF, moments_C = taken.pop(request)
        numbers_C = (moments_C - start) * bytes_a_second // _PIECE_BYTES
        numbers, firsts = np.unique(numbers_C, return_index=True)
        cut = zip(np.split(indices_CF, firsts[1:]), np.split(moments_C, firsts[1:]), strict=True)
        for number, entries in zip(numbers.tolist(), cut, strict=True):
            pieces[number].append(RequestFrames(request, resizers[request], *entries))
    last = pieces[max(pieces, default=0)]
    last += [RequestFrames(request, resizers[request], *taken[request]) for request in taken]
    return deque(pieces[number] for number in sorted(pieces))


def passes(plans: Iterable[SpanPlan]) -> list[list[SpanPlan]]:
    """Spans share a pass while their pixels fit. One of several pieces overlaps no other."""
    waiting = sorted(((*plan.extent(), _room(plan), plan) for plan in plans), key=lambda e: e[:2])
    found = []
    while waiting:
        taken, later, used = [], [], 0
        filling: list[tuple[int, int]] = []  # a heap of last frames, with the room held till then
        for entry in waiting:
            first, last, room, plan = entry
            while filling and filling[0][0] < first:
                used -= heapq.heappop(filling)[1]
            if filling and used + room > _OPEN_BYTES:
                later.append(entry)
            else:
                heapq.heappush(filling, (last, room))
                used += room
                taken.append(plan)
        found.append(taken)
        waiting = later
    return found


def _room(plan: SpanPlan) -> int:
    if len(plan.pieces) > 1:
        return _OPEN_BYTES
    return sum(len(part.distinct_U) * part.resizer.frame_bytes for part in plan.parts())


def failure(error: MediaError) -> Failure:
    return Failure(f"the file {error}")


class Gatherer:
    def __init__(self, path: Path, reader: Reader) -> None:
        self._path, self._reader = path, reader
        self._resizers = cache(lambda decoder, *settings: Resizer(*settings))
        self._awaited = -1  # the frame that the reader is working towards

    def pieces(self, requests: Mapping[Span | None, Sequence[FrameRequest]]) -> Iterator[Piece]:
        plans = [self._plan(span, asked) for span, asked in requests.items()]
        yield from (Piece(plan.span, plan.failures, True) for plan in plans if not plan.pieces)
        waiting = deque(passes(plan for plan in plans if plan.pieces))
        while waiting:
            together = waiting.popleft()
            try:
                with ffmpeg_errors():
                    yield from self._pass(together)
            except MediaError as error:
                unfinished = [plan for plan in together if plan.pieces]
                for plan in unfinished:
                    for part in plan.parts():
                        part.pixels = None
                if len(together) > 1:
                    waiting.extendleft(reversed(self._set_apart(unfinished)))
                else:
                    (plan,) = together
                    lost: Decoded = {part.request: failure(error) for part in plan.parts()}
                    yield Piece(plan.span, {**lost, **plan.failures}, True)

    def _set_apart(self, plans: list[SpanPlan]) -> list[list[SpanPlan]]:
        """Spans that had reached the damage get a pass each, so that none fails for another."""
        reached = [[plan] for plan in plans if plan.extent()[0] <= self._awaited]
        return reached + passes(plan for plan in plans if plan.extent()[0] > self._awaited)

    @cached_property
    def _decord(self) -> CheckedDecord:
        return CheckedDecord(self._path, self._reader)

    def _plan(self, span: Span | None, requests: Sequence[FrameRequest]) -> SpanPlan:
        plan, resizers = SpanPlan(span), {}
        for request in requests:
            try:
                check_request(self._reader, request)
                geometry = (self._decord if request.decoder == "decord" else self._reader).geometry
                settings = geometry, request.size, request.filter, request.kernel
                resizers[request] = self._resizers(request.decoder, *settings)
            except MediaError as error:
                plan.failures[request] = failure(error)
        try:
            if resizers:
                plan.pieces = plan_pieces(self._reader, span, resizers)
        except MediaError as error:
            plan.failures |= dict.fromkeys(resizers, failure(error))
        return plan

    def _pass(self, plans: list[SpanPlan]) -> Iterator[Piece]:
        """Each frame is decoded once, and resized once for all who want that size."""
        parts = [(plan, part) for plan in plans for part in plan.parts()]
        counts = [len(part.distinct_U) for _, part in parts]
        indices_N = np.concatenate([part.distinct_U for _, part in parts])
        order_N = np.argsort(indices_N, kind="stable")
        owners_N = np.repeat(np.arange(len(parts)), counts)[order_N]
        wanted_U, uses_U = np.unique(indices_N, return_counts=True)
        owners, filled, due = iter(owners_N), [0] * len(parts), _by_last_frame(plans)
        frames = self._reader.read(wanted_U)
        for self._awaited, uses in zip(wanted_U, uses_U, strict=True):
            index, stored_HWC = next(frames)
            resized: dict[Resizer, Array] = {}
            for _ in range(uses):
                owner = next(owners)
                plan, part = parts[owner]
                self._resize_into(plan, part, filled[owner], stored_HWC, resized)
                filled[owner] += 1
            while due and due[0][0] == index:
                yield self._hand_over(due.popleft()[1])

    def _resize_into(
        self,
        plan: SpanPlan,
        part: RequestFrames,
        at: int,
        stored_HWC: Array,
        done: dict[Resizer, Array],
    ) -> None:
        if part.request in plan.failures:
            return
        try:
            if part.pixels is None:
                part.pixels = part.resizer.room_for(len(part.distinct_U))
            if part.resizer not in done:
                if part.request.decoder == "decord":
                    stored_HWC = self._decord.frame(int(part.distinct_U[at]), stored_HWC)
                done[part.resizer] = part.resizer(stored_HWC)
            part.pixels[at] = done[part.resizer]
        except MediaError as error:
            plan.failures[part.request] = failure(error)

    def _hand_over(self, plan: SpanPlan) -> Piece:
        results: Decoded = {}
        for part in plan.pieces.popleft():
            pixels, part.pixels, indices_CF = part.pixels, None, part.indices_CF
            if pixels is not None and part.request not in plan.failures:
                positions_CF = np.searchsorted(part.distinct_U, indices_CF)
                times_CF, size = self._reader.times[indices_CF], self._reader.geometry.size
                results[part.request] = Frames(
                    pixels, positions_CF, indices_CF, times_CF, size, part.moments_C
                )
        return Piece(plan.span, results | ({} if plan.pieces else plan.failures), not plan.pieces)


def _by_last_frame(plans: list[SpanPlan]) -> deque[tuple[int, SpanPlan]]:
    """For each piece, the frame after which it is handed over. A span's pieces keep their order."""
    due = []
    for plan in plans:
        lasts = [max(part.distinct_U[-1] for part in piece) for piece in plan.pieces]
        due += [(last, plan) for last in np.maximum.accumulate(lasts).tolist()]
    return deque(sorted(due, key=lambda pair: pair[0]))
