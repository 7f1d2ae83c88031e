"""Cosines between a stage's items. An item's moments are the vectors on its row's last axis."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reelcache.features.common.rows import Array
from reelcache.features.store import Feature

_BATCH_BYTES = 2**22
_BLOCK_VALUES = 2**17  # their float32 form stays in the processor's cache


class Batch(NamedTuple):
    """B items, whose M moments lie end to end."""

    means_BD: Array  # unit vectors
    starts_B: Array
    cosines_M: Array  # with the query, if there is one


def holds_vectors(feature: Feature) -> bool:
    return feature.dtype.kind == "f" and bool(feature.shape[-1])


def directions(feature: Feature, ids: Sequence[str]) -> Array:
    """Each item's mean moment, as a unit vector."""
    return np.concatenate([batch.means_BD for batch in scan(feature, ids)])


def scan(feature: Feature, ids: Sequence[str], query_D: Array | None = None) -> Iterator[Batch]:
    """Reads a few megabytes at a time, or one row if that is longer."""
    width, lengths_N = feature.shape[-1] or 1, feature.lengths(ids)
    moments_N = lengths_N * math.prod(size or 1 for size in feature.shape[1:]) // width
    ends_N = moments_N.cumsum()
    per_batch, per_block = (
        _BATCH_BYTES // (width * feature.dtype.itemsize),
        _BLOCK_VALUES // width + 1,
    )
    block_KD, first = np.empty((per_block, width), np.float32), 0
    while first < len(ids):
        offset = ends_N[first] - moments_N[first]
        last = max(int(np.searchsorted(ends_N, offset + per_batch, "right")), first + 1)
        rows_MD = feature.concatenated(ids[first:last]).reshape(-1, width)
        ends_B = ends_N[first:last] - offset
        owners_M = np.repeat(np.arange(last - first), moments_N[first:last])
        sums_BD = np.zeros((last - first, width), np.float32)
        cosines_M = np.zeros(len(rows_MD), np.float32)
        for start in range(0, len(rows_MD), per_block):
            some = slice(start, start + per_block)
            moments_KD, owners_K = _widened(rows_MD[some], block_KD), owners_M[some]
            items = np.arange(owners_K[0], owners_K[-1] + 1)
            if len(items) == len(owners_K) and (items == owners_K).all():
                sums_BD[items] += moments_KD
            else:
                sums_BD[items] += (items[:, None] == owners_K).astype(np.float32) @ moments_KD
            if query_D is not None:
                cosines_M[some] = moments_KD @ query_D / _norms(moments_KD)
        yield Batch(sums_BD / _norms(sums_BD)[:, None], ends_B - moments_N[first:last], cosines_M)
        first = last


def _norms(vectors_KD: Array) -> Array:
    norms_K: Array = np.maximum(np.sqrt(np.einsum("kd,kd->k", vectors_KD, vectors_KD)), 1e-12)
    return norms_K


def _widened(values_KD: Array, buffer: Array) -> Array:
    """Exactly `astype(float32)` for finite values, which NumPy does seven times as slowly."""
    out = buffer[: len(values_KD)]
    if values_KD.dtype != np.float16:
        np.copyto(out, values_KD, "same_kind")
        return out
    bits = out.view(np.int32)
    np.copyto(bits, values_KD.view(np.int16))
    bits <<= 13
    bits &= ~0x70000000  # the sign's copies
    out *= np.float32(2.0**112)  # the difference of the two exponents' biases
    return out
