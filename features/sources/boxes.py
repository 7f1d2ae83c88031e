"""Holds annotated boxes to the frame."""

from collections.abc import Mapping

from reelcache.features.annotations import Box, Media
from reelcache.features.errors import some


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
