"""Gathers the frames of many requests, reading through a file as few times as memory allows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from reelcache.extract.media.container import ffmpeg_errors
from reelcache.extract.media.passes.schedule import (
    Share,
    SpanPlan,
    check_request,
    passes,
    plan_pieces,
)
from reelcache.extract.media.pixels.resizing import Resizer
from reelcache.extract.media.readers.decord_check import CheckedDecord
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.requests import Decoded, FrameRequest, Frames, Piece, Span
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array, Failure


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
                    for share in plan.shares():
                        share.pixels = None
                if len(together) > 1:
                    waiting.extendleft(reversed(self._set_apart(unfinished)))
                else:
                    (plan,) = together
                    lost: Decoded = {share.request: failure(error) for share in plan.shares()}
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
        shares = [(plan, share) for plan in plans for share in plan.shares()]
        counts = [len(share.distinct_U) for _, share in shares]
        indices_N = np.concatenate([share.distinct_U for _, share in shares])
        order_N = np.argsort(indices_N, kind="stable")
        owners_N = np.repeat(np.arange(len(shares)), counts)[order_N]
        wanted_U, uses_U = np.unique(indices_N, return_counts=True)
        owners, painted, due = iter(owners_N), [0] * len(shares), _by_last_frame(plans)
        frames = self._reader.read(wanted_U)
        for self._awaited, uses in zip(wanted_U, uses_U, strict=True):
            index, stored_HWC = next(frames)
            resized: dict[Resizer, Array] = {}
            for _ in range(uses):
                owner = next(owners)
                plan, share = shares[owner]
                self._paint(plan, share, painted[owner], stored_HWC, resized)
                painted[owner] += 1
            while due and due[0][0] == index:
                yield self._hand_over(due.popleft()[1])

    def _paint(
        self, plan: SpanPlan, share: Share, at: int, stored_HWC: Array, done: dict[Resizer, Array]
    ) -> None:
        if share.request in plan.failures:
            return
        try:
            if share.pixels is None:
                share.pixels = share.resizer.room_for(len(share.distinct_U))
            if share.resizer not in done:
                if share.request.decoder == "decord":
                    stored_HWC = self._decord.frame(int(share.distinct_U[at]), stored_HWC)
                done[share.resizer] = share.resizer(stored_HWC)
            share.pixels[at] = done[share.resizer]
        except MediaError as error:
            plan.failures[share.request] = failure(error)

    def _hand_over(self, plan: SpanPlan) -> Piece:
        results: Decoded = {}
        for share in plan.pieces.popleft():
            pixels, share.pixels, indices_CF = share.pixels, None, share.indices_CF
            if pixels is not None and share.request not in plan.failures:
                positions_CF = np.searchsorted(share.distinct_U, indices_CF)
                times_CF, size = self._reader.times[indices_CF], self._reader.geometry.size
                results[share.request] = Frames(
                    pixels, positions_CF, indices_CF, times_CF, size, share.moments_C
                )
        return Piece(plan.span, results | ({} if plan.pieces else plan.failures), not plan.pieces)


def _by_last_frame(plans: list[SpanPlan]) -> deque[tuple[int, SpanPlan]]:
    """For each piece, the frame after which it is handed over. A span's pieces keep their order."""
    due = []
    for plan in plans:
        lasts = [max(share.distinct_U[-1] for share in piece) for piece in plan.pieces]
        due += [(last, plan) for last in np.maximum.accumulate(lasts).tolist()]
    return deque(sorted(due, key=lambda pair: pair[0]))
