"""The rows of `captions` and `transcript`: timed text, as the arrays that a store holds."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reelcache.features.common.rows import Row

STAGE, TRANSCRIPT = "captions", "transcript"  # what a video shows, and what is said in it
_UNKNOWN = -1.0  # in "times", as a store holds only finite numbers


class Caption(NamedTuple):
    """Its times are seconds from the file's start, or None where it runs from or to the edge."""

    text: str
    start: float | None = None
    end: float | None = None


def captions_to_row(captions: Iterable[Caption]) -> Row:
    """The texts' UTF-8 bytes end to end, each one's length in bytes, and (K, 2) times, in order."""
    ordered = sorted(captions, key=lambda caption: caption.start or 0)
    texts = [caption.text.encode() for caption in ordered]
    times = [_UNKNOWN if time is None else time for _, *span in ordered for time in span]
    return {
        "utf8": np.frombuffer(b"".join(texts), np.uint8),
        "lengths": np.array([len(text) for text in texts], np.int32),
        "times": np.array(times, np.float64).reshape(-1, 2),
    }


def captions_from_row(row: Row) -> list[Caption]:
    utf8, ends = row["utf8"].tobytes(), np.cumsum(row["lengths"]).tolist()
    return [
        Caption(utf8[end - length : end].decode(), *(None if t == _UNKNOWN else t for t in span))
        for end, length, span in zip(
            ends, row["lengths"].tolist(), row["times"].tolist(), strict=True
        )
    ]


def holds_captions(array_names: Iterable[str]) -> bool:
    """Whether a stage's rows are captions, whatever the stage is called."""
    return {"utf8", "lengths", "times"} <= set(array_names)
