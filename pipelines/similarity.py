"""Cosines between a stage's items. An item's moments are the vectors on its row's last axis."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reelcache.features.common.rows import Array
from reelcache.features.exchange.halves import to_single
from reelcache.features.store import Feature

_BATCH_BYTES = 2**22
_BLOCK_VALUES = 2**17  # their float32 form stays in the processor's cache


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


def scan(feature: Feature, ids: Sequence[str], query_D: Array | None = None) -> Iterator[Batch]:
    """Reads a few megabytes at a time, or one row if that is longer."""
    width, lengths_N = feature.shape[-1] or 1, feature.lengths(ids)
    moments_N = lengths_N * math.prod(size or 1 for size in feature.shape[1:]) // width
    edges = [0, *moments_N.cumsum().tolist()]
    per_batch, first = _BATCH_BYTES // (width * feature.dtype.itemsize), 0
    block_KD = np.empty((max(_BLOCK_VALUES // width, 1), width), np.float32)
    while first < len(ids):
        last = max(bisect_right(edges, edges[first] + per_batch) - 1, first + 1)
        moments_MD = feature.concatenated(ids[first:last]).reshape(-1, width)
        own_edges = [edge - edges[first] for edge in edges[first : last + 1]]
        yield _compare(moments_MD, own_edges, query_D, block_KD)
        first = last


def _compare(moments_MD: Array, edges: list[int], query_D: Array | None, block_KD: Array) -> Batch:
    """Item i has the moments from `edges[i]` to `edges[i + 1]`."""
    sums_BD = np.zeros((len(edges) - 1, moments_MD.shape[1]), np.float32)
    cosines_M, ones_K = np.zeros(len(moments_MD), np.float32), np.ones(len(block_KD), np.float32)
    for start in range(0, len(moments_MD), len(block_KD)):
        end = min(start + len(block_KD), len(moments_MD))
        moments_KD = to_single(moments_MD[start:end], block_KD[: end - start])
        for item in range(bisect_right(edges, start) - 1, bisect_left(edges, end)):
            own_KD = moments_KD[max(edges[item] - start, 0) : edges[item + 1] - start]
            sums_BD[item] += ones_K[: len(own_KD)] @ own_KD
        if query_D is not None:
            cosines_M[start:end] = moments_KD @ query_D / _norms(moments_KD)
    return Batch(sums_BD / _norms(sums_BD)[:, None], np.array(edges[:-1]), cosines_M)


def _norms(vectors_KD: Array) -> Array:
    norms_K: Array = np.maximum(np.sqrt(np.vecdot(vectors_KD, vectors_KD)), 1e-12)
    return norms_K
