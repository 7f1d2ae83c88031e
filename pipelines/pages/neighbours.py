"""The videos that a stage finds most alike, by the cosine of their mean feature vectors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reelcache.features.common.rows import Array
from reelcache.features.store import Feature

_READ_BYTES = 2**29  # of one stage; past this, an even sample of its videos is searched
_BATCH_BYTES = 2**23


class Neighbours(NamedTuple):
    searched: int
    total: int
    nearest: dict[str, list[tuple[str, float]]]  # for each id that has a row


def find_neighbours(feature: Feature, ids: Sequence[str], count: int) -> Neighbours:
    ids = [id for id in ids if id in feature]
    if not ids:
        return Neighbours(0, len(feature), {})
    item_bytes = max(feature.nbytes // len(feature), 1)
    searched = min(len(feature), max(_READ_BYTES // item_bytes, count + 1))
    candidates = [feature.ids[at * len(feature) // searched] for at in range(searched)]
    batch_size = max(_BATCH_BYTES // item_bytes, 1)
    queries_QD = np.concatenate(list(_directions(feature, ids, batch_size)))
    batches = _directions(feature, candidates, batch_size)
    cosines_QN = np.concatenate([queries_QD @ batch_BD.T for batch_BD in batches], axis=1)
    nearest = {}
    for id, cosines_N in zip(ids, cosines_QN, strict=True):
        best = np.argsort(-cosines_N, kind="stable")[: count + 1]
        others = [(candidates[at], float(cosines_N[at])) for at in best if candidates[at] != id]
        nearest[id] = others[:count]
    return Neighbours(searched, len(feature), nearest)


def _directions(feature: Feature, ids: Sequence[str], batch_size: int) -> Iterator[Array]:
    for start in range(0, len(ids), batch_size):
        batch = feature.batch(ids[start : start + batch_size])  # its padding adds nothing to a sum
        sums_BD = batch.sum(tuple(range(1, batch.ndim - 1)), np.float32)
        yield sums_BD / np.maximum(np.linalg.norm(sums_BD, axis=1, keepdims=True), 1e-12)
