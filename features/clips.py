"""Rows that follow the video's length, as the fixed number of clips that models and files need."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from reelcache.features.common.rows import Array

if TYPE_CHECKING:  # decoder processes import this module
    from reelcache.features.store import StageRecord

AUTO_CLIPS, AUTO_FPS = 8, 0.5  # `clips=auto` takes at least so many clips, and so many a second
CLIPS_AT_A_RATE = 16  # what rows with an `fps` are averaged to, unless something else says


def has_rate(settings: Mapping[str, Any]) -> bool:
    """Whether a stage with these settings samples by the clock, and so comes in pieces."""
    return bool(settings.get("fps")) or is_auto(settings)


def is_auto(settings: Mapping[str, Any]) -> bool:
    return settings.get("clips") == "auto"


def usual_clips(records: Iterable["StageRecord"], otherwise: int = CLIPS_AT_A_RATE) -> int:
    """With `clips=auto`, the number at which the rows of short videos stay as they are."""
    return AUTO_CLIPS if any(is_auto({**r.recipe, **r.info}) for r in records) else otherwise


def follows_the_video(record: "StageRecord") -> bool:
    """Whether rows are as long as their videos."""
    return has_rate(record.recipe) or has_rate(record.info)


def resampled(row: Array, count: int) -> Array:
    """The mean over each of `count` equal spans of the first axis; for integers, its middle."""
    if len(row) == count:
        return row
    edges = np.linspace(0, len(row), count + 1)
    starts_C1, ends_C1, places_T = edges[:-1, None], edges[1:, None], np.arange(len(row))
    if row.dtype.kind != "f":
        return np.asarray(row[((starts_C1 + ends_C1) / 2).astype(int)[:, 0]])
    overlaps_CT = np.minimum(places_T + 1, ends_C1) - np.maximum(places_T, starts_C1)
    shares_CT = (overlaps_CT.clip(0) * count / len(row)).astype(np.float32)
    return np.asarray(np.tensordot(shares_CT, row, 1), row.dtype)
