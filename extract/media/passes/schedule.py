"""Lays the frame requests of many spans out as pieces, and those as passes through the file."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from reelcache.extract.media.container import MAX_PACKETS
from reelcache.extract.media.passes.spans import bounds, check_inside, frames_within
from reelcache.extract.media.pixels.resizing import Resizer
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.requests import Decoded, FrameRequest, Span
from reelcache.extract.media.sampling import Rate, on_screen
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array
from reelcache.features.datasets.files import RATE_FILE

_PIECE_BYTES = 2**25
_OPEN_BYTES = 2**28  # of the overlapping spans that are filled at once


@dataclass
class Share:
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
    pieces: deque[list[Share]] = field(default_factory=deque)  # not yet handed over
    failures: Decoded = field(default_factory=dict)

    def shares(self) -> list[Share]:
        return [share for piece in self.pieces for share in piece]

    def extent(self) -> tuple[int, int]:
        """Its first and last frame."""
        ends = [int(index) for share in self.shares() for index in share.distinct_U[[0, -1]]]
        return min(ends), max(ends)


def check_request(reader: Reader, request: FrameRequest) -> None:
    if (request.span or request.streamed) and not reader.has_clock:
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
) -> deque[list[Share]]:
    """Fixed rates are cut at common times. Every other request is in the last piece."""
    rates = {r: r.sampling for r in resizers if isinstance(r.sampling, Rate)}
    within = frames_within(span, reader.times, reader.end)
    start, end = bounds(span)[0], min(bounds(span)[1], reader.end)
    bytes_a_second = sum(r.fps * r.frames * resizers[key].frame_bytes for key, r in rates.items())
    pieces = defaultdict(list)
    for request, rate in rates.items():
        moments_C = rate.moments(start, end)
        shown_C = on_screen(reader.times, moments_C)
        indices_CF = (rate.around(shown_C - within.start, len(within)) + within.start).astype("i4")
        numbers_C = (moments_C - start) * bytes_a_second // _PIECE_BYTES
        numbers, firsts = np.unique(numbers_C, return_index=True)
        cut = zip(np.split(indices_CF, firsts[1:]), np.split(moments_C, firsts[1:]), strict=True)
        for number, entries in zip(numbers.tolist(), cut, strict=True):
            pieces[number].append(Share(request, resizers[request], *entries))
    last = pieces[max(pieces, default=0)]
    for request, resizer in resizers.items():
        if not isinstance(request.sampling, Rate):
            indices_CF = (request.sampling(len(within)) + within.start).astype("i4")
            middles_C = indices_CF[:, indices_CF.shape[1] // 2]
            last.append(Share(request, resizer, indices_CF, reader.times[middles_C]))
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
    return sum(len(share.distinct_U) * share.resizer.frame_bytes for share in plan.shares())
