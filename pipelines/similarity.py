"""Cosines between a stage's items. An item's moments are the vectors on its row's last axis."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numkong
import numpy as np

from reelcache.extract.media.pool import usable_cores
from reelcache.extract.media.spans import OVERRUN
from reelcache.features.common.rows import Array
from reelcache.features.exchange.halves import to_single
from reelcache.features.store import Feature

_BATCH_BYTES = 2**22
_MAX_THREADS = 4  # more would wait for Python's lock
_BLOCK_VALUES = 2**17  # their float32 form stays in the processor's cache
_DIP_SECONDS = 2  # a stretch goes on after a lapse that is no longer


class Batch(NamedTuple):
    """B items, whose M moments lie end to end."""

    means_BD: Array  # unit vectors
    starts_B: Array
    cosines_M: Array  # with the query, if there is one


def has_vectors(feature: Feature) -> bool:
    return feature.dtype.kind == "f" and bool(feature.shape[-1])


def directions(feature: Feature, ids: Sequence[str]) -> Array:
    """Each item's mean moment, as a unit vector."""
    return np.concatenate([batch.means_BD for batch in scan(feature, ids)])


def scan(
    feature: Feature, ids: Sequence[str], query_D: Array | None = None, means: bool = True
) -> Iterator[Batch]:
    """Each thread reads a few megabytes at a time, or one row if that is longer.

    It compares them while they are in the processor's cache. `means` may be left zero.
    """
    width, lengths_N = feature.shape[-1] or 1, feature.lengths(ids)
    moments_N = lengths_N * math.prod(size or 1 for size in feature.shape[1:]) // width
    edges, cuts = [0, *moments_N.cumsum().tolist()], [0]
    per_batch = _BATCH_BYTES // (width * feature.dtype.itemsize)
    while (first := cuts[-1]) < len(ids):
        cuts.append(max(bisect_right(edges, edges[first] + per_batch) - 1, first + 1))

    def compare(first: int, last: int) -> Batch:
        moments_MD = feature.concatenated(ids[first:last]).reshape(-1, width)
        own_edges = [edge - edges[first] for edge in edges[first : last + 1]]
        means_BD = _means(moments_MD, own_edges) if means else np.zeros((last - first, width), "f4")
        return Batch(means_BD, np.array(own_edges[:-1]), _cosines(moments_MD, query_D))

    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        yield from pool.map(compare, cuts, cuts[1:])


def _cosines(moments_MD: Array, query_D: Array | None) -> Array:
    """NumKong takes float16 as it is. NumPy would spend most of a search on widening it."""
    if query_D is None or not len(moments_MD):
        return np.zeros(len(moments_MD), np.float32)
    distances_M1 = numkong.cdist(moments_MD, query_D[None].astype(moments_MD.dtype), "angular")
    cosines_M: Array = (1 - np.asarray(distances_M1, np.float32).ravel()).clip(-1, 1)
    return cosines_M


def _means(moments_MD: Array, edges: list[int]) -> Array:
    """Item i has the moments from `edges[i]` to `edges[i + 1]`."""
    width = moments_MD.shape[1]
    sums_BD = np.zeros((len(edges) - 1, width), np.float32)
    block_KD = np.empty((max(_BLOCK_VALUES // width, 1), width), np.float32)
    ones_K = np.ones(len(block_KD), np.float32)
    for start in range(0, len(moments_MD), len(block_KD)):
        end = min(start + len(block_KD), len(moments_MD))
        moments_KD = to_single(moments_MD[start:end], block_KD[: end - start])
        for item in range(bisect_right(edges, start) - 1, bisect_left(edges, end)):
            own_KD = moments_KD[max(edges[item] - start, 0) : edges[item + 1] - start]
            sums_BD[item] += ones_K[: len(own_KD)] @ own_KD
    means_BD: Array = sums_BD / np.linalg.norm(sums_BD, axis=1, keepdims=True).clip(1e-12)
    return means_BD


class Stretch(NamedTuple):
    score: float  # of its best moment
    start: float
    end: float


def stretches(cosines_M: Array, times_M: Array, start: float, usual: float) -> Iterator[Stretch]:
    """An item's stretches, best first. Each lasts while half its peak's lead over `usual` does.

    One that would reach a better one is only that one's slope, and is left out.
    """
    times_T, places_M = np.unique(times_M, return_inverse=True)
    scores_T = np.full(len(times_T), -np.inf)
    np.maximum.at(scores_T, places_M, cosines_M)
    # A moment stands for the time up to halfway to its neighbours. A clip's frames lie together.
    steps = np.sort(np.diff(times_T))
    reach = steps[len(steps) * 3 // 4] / 2 if len(steps) else times_T[0] - start
    middles = (times_T[:-1] + times_T[1:]) / 2
    end = times_T[-1] + min(reach, OVERRUN)  # the file's own is not stored
    edges = np.r_[times_T[0] - reach, middles, end].clip(start).round(3)
    left_T = scores_T.copy()
    while (score := left_T[peak := int(left_T.argmax())]) > -np.inf:
        high = np.flatnonzero(scores_T >= min(score, (score + usual) / 2))
        breaks = np.flatnonzero(edges[high[1:]] - edges[high[:-1] + 1] > _DIP_SECONDS)
        firsts, lasts = high[np.r_[0, breaks + 1]], high[np.r_[breaks, -1]]
        run = lasts.searchsorted(peak)
        first, stop = firsts[run], lasts[run] + 1
        if np.isfinite(left_T[first:stop]).all():
            yield Stretch(float(score), float(edges[first]), float(edges[stop]))
        left_T[first:stop] = -np.inf
