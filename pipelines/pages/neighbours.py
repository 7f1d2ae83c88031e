"""The videos that a stage finds most alike, by the cosine of their mean feature vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reelcache.features.store import Feature
from reelcache.pipelines.similarity import directions, scan

_READ_BYTES = 2**29  # of one stage; past this, an even sample of its videos is searched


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
    queries_QD = directions(feature, ids)
    cosines_QN = np.hstack([queries_QD @ batch.means_BD.T for batch in scan(feature, candidates)])
    nearest = {}
    for id, cosines_N in zip(ids, cosines_QN, strict=True):
        best = np.argsort(-cosines_N, kind="stable")[: count + 1]
        others = [(candidates[at], float(cosines_N[at])) for at in best if candidates[at] != id]
        nearest[id] = others[:count]
    return Neighbours(searched, len(feature), nearest)
