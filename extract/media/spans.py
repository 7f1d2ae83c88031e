"""Places a segment, and the clips that are taken from it, on a file's clock."""

import math

import numpy as np

from reelcache.extract.media.requests import Span
from reelcache.extract.media.sampling import ROUNDING, Rate, Sampling, Shared, on_screen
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


def clips_within(
    sampling: Sampling, span: Span | None, times_T: Array, picture_end: float
) -> tuple[Array, Array]:
    """The clips' frames in the whole video, (C, F), and their moments, (C,)."""
    if isinstance(sampling, Shared):
        indices_CF, _ = shared_clips(sampling, span, times_T, picture_end)
        return indices_CF, times_T[indices_CF[:, 0]]
    within = frames_within(span, times_T, picture_end)
    if isinstance(sampling, Rate):
        start, end = bounds(span)
        moments_C = sampling.moments(start, min(end, picture_end))
        shown_C = on_screen(times_T, moments_C) - within.start
        return (sampling.around(shown_C, len(within)) + within.start).astype("i4"), moments_C
    indices_CF = (sampling(len(within)) + within.start).astype("i4")
    return indices_CF, times_T[indices_CF[:, indices_CF.shape[1] // 2]]


def shared_clips(
    shared: Shared, span: Span | None, times_T: Array, picture_end: float
) -> tuple[Array, dict[Span, Array]]:
    """The distinct clips in order, and where among them each window's own lie: (C,), or (C, F)."""
    start, end = bounds(span)
    spans = shared.windows.spans(start, min(end, picture_end))
    own = [clips_within(shared.sampling, each, times_T, picture_end)[0] for each in spans]
    taken_NF = np.concatenate(own)
    if shared.by_frame:
        distinct_U, places = np.unique(taken_NF, return_inverse=True)
        distinct_UF, places = distinct_U[:, None], places.reshape(taken_NF.shape)
    else:
        distinct_UF, places = np.unique(taken_NF, return_inverse=True, axis=0)
        places = places.ravel()
    by_window = np.split(places, np.cumsum([*map(len, own)])[:-1])
    return distinct_UF, dict(zip(spans, by_window, strict=True))
