"""Decodes requests to results that are held whole, for comparing them with another decoder's."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.extract.media.decoding import pieces
from reelcache.extract.media.requests import Decoded, Frames, Request, Sound
from reelcache.features.common.rows import Absent, Failure


def decode(path: str | Path, requests: Iterable[Request]) -> Decoded:
    """A result for each request, all held at once."""
    parts = defaultdict(list)
    for piece in pieces(path, requests):
        for request, result in piece.results.items():
            parts[request].append(result)
    return {request: _joined(results) for request, results in parts.items()}


def _joined(parts: list[Any]) -> Frames | Sound | Absent | Failure:
    def whole(name: str) -> Any:
        return np.concatenate([getattr(part, name) for part in parts])

    last: Frames | Sound | Absent | Failure = parts[-1]
    if len(parts) == 1 or isinstance(last, Absent | Failure):
        return last
    if isinstance(last, Sound):
        return Sound(tuple(w for part in parts for w in part.windows), whole("times"), last.rate)
    held_N = np.concatenate([np.unique(part.indices) for part in parts])
    distinct_U, firsts_U = np.unique(held_N, return_index=True)
    indices_CF = whole("indices")
    pixels, positions_CF = whole("pixels")[firsts_U], np.searchsorted(distinct_U, indices_CF)
    return Frames(
        pixels, positions_CF, indices_CF, whole("times"), last.full_size, whole("moments")
    )
