"""Rows that follow the video's length, as the fixed number of clips that models and files need."""

import numpy as np

from reelcache.features.common.rows import Array
from reelcache.features.store import StageRecord


def follows_the_video(record: StageRecord) -> bool:
    """Whether rows are as long as their videos."""
    return bool(record.recipe.get("fps") or record.info.get("fps"))


def resampled(row: Array, count: int) -> Array:
    """The mean over each of `count` equal spans of the first axis; for integers, its middle."""
    edges = np.linspace(0, len(row), count + 1)
    starts_C1, ends_C1, places_T = edges[:-1, None], edges[1:, None], np.arange(len(row))
    if row.dtype.kind != "f":
        return np.asarray(row[((starts_C1 + ends_C1) / 2).astype(int)[:, 0]])
    overlaps_CT = np.minimum(places_T + 1, ends_C1) - np.maximum(places_T, starts_C1)
    shares_CT = (overlaps_CT.clip(0) * count / len(row)).astype(np.float32)
    return np.asarray(np.tensordot(shares_CT, row, 1), row.dtype)
