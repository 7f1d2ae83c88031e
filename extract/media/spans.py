"""Places a segment on a file's clock."""

import math

import numpy as np

from reelcache.extract.media.requests import Span
from reelcache.extract.media.sampling import ROUNDING, on_screen
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

OVERRUN = 2  # seconds: annotators' end times often pass the file's by a little
_HELD = 0.25  # seconds


def bounds(span: Span | None) -> tuple[float, float]:
    start, end = span or (0, None)
    return start, math.inf if end is None else end


def describe(span: Span | None) -> str:
    start, end = bounds(span)
    return f"the segment from {start:g} s to " + ("the end" if end == math.inf else f"{end:g} s")


def check_inside(span: Span | None, file_end: float) -> None:
    start, end = bounds(span)
    if span and (not 0 <= start < min(end, file_end) or file_end + OVERRUN < end < math.inf):
        raise MediaError(
            f"lasts {file_end:.2f} s, so {describe(span)} lies outside it; "
            "correct its start and end, which are in seconds"
        )


def frames_within(span: Span | None, times_T: Array, picture_end: float) -> range:
    """Those that appear in the span, and an earlier one that stays on screen well into it."""
    if span is None:
        return range(len(times_T))
    start, end = bounds(span)
    if start >= picture_end or end <= times_T[0]:
        raise MediaError(
            f"has a picture from {times_T[0]:.2f} s to {picture_end:.2f} s only, "
            f"so none in {describe(span)}"
        )
    first, stop = np.searchsorted(times_T, [start - ROUNDING, end - ROUNDING]).tolist()
    if first == stop or times_T[first] - start > _HELD:
        first = int(on_screen(times_T, np.array(start)))
    return range(first, max(stop, first + 1))
