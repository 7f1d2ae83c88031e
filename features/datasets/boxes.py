"""Reads annotated boxes, and holds them to the frame."""

import re
from collections.abc import Mapping

from reelcache.features.annotations import Box, Media
from reelcache.features.common.errors import some

_NUMBER = r"(-?(?:\d+(?:\.\d*)?|\.\d+))"
_BOX = re.compile(r"[\[(]?\s*" + r"[\s,;]+".join([_NUMBER] * 4) + r"\s*[\])]?")
_LARGEST_FRACTION = 2  # a box may overhang the frame; beyond this it is in pixels


def parse_box(written: str) -> Box | None:
    """Four fractions, such as "0.1 0.2 0.5 0.9". None if malformed or in pixels."""
    if match := _BOX.fullmatch(written.strip()):
        x0, y0, x1, y1 = map(float, match.groups())
        if x0 < x1 <= _LARGEST_FRACTION and y0 < y1 <= _LARGEST_FRACTION:
            return x0, y0, x1, y1
    return None


def fit_boxes(media: Mapping[str, Media]) -> tuple[dict[str, Media], list[str]]:
    """Clip boxes that overhang. One with nothing inside stays as it is, and fails its item."""
    fitted = dict(media)
    clipped, outside = [], []
    for id, item in media.items():
        if item.box is None:
            continue
        x0, y0, x1, y1 = (min(max(edge, 0.0), 1.0) for edge in item.box)
        inside: Box = (x0, y0, x1, y1)
        if x0 >= x1 or y0 >= y1:
            outside.append(id)
        elif inside != item.box:
            clipped.append(id)
            fitted[id] = item._replace(box=inside)
    notes = [
        f"Boxes that {problem} ({len(ids):,}): {some(ids)}."
        for ids, problem in [
            (clipped, "reach outside the frame, and are clipped to it"),
            (outside, "are empty or lie wholly outside the frame"),
        ]
        if ids
    ]
    return fitted, notes
