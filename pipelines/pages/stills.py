"""Which frames of a video a page shows, and what is drawn on them, from its stored rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from reelcache.extract.media.sampling import Listed, Spread
from reelcache.features.annotations import Box
from reelcache.features.common.errors import StoreError
from reelcache.features.common.rows import Row
from reelcache.features.store import Dataset

_DRAWN_FROM = ("appearance", "detections", "objects")
_LOWEST_SCORE, _MOST_BOXES = 0.5, 8  # of the detections on one frame


class Mark(NamedTuple):
    label: str
    box: Sequence[float]
    tone: Literal["found", "causal", "undecided", "ignored"] = "found"


@dataclass
class Still:
    index: int | None = None  # None until the video's length is known
    seconds: float | None = None
    marks: list[Mark] = field(default_factory=list)
    dropped: bool = False
    image: str = ""


def stored_row(data: Dataset, stage: str, id: str) -> Row:
    """Empty if there is none, or if it is damaged."""
    if stage in data.stages and id in data[stage]:
        with suppress(StoreError):
            return {name: data[f"{stage}.{name}"][id] for name in data.arrays(stage)}
    return {}


def stored_rows(data: Dataset, id: str) -> dict[str, Row]:
    """Those of a video's rows that say where its frames and objects are."""
    rows = {}
    for stage in _DRAWN_FROM:
        if {"frames", "times"} <= (row := stored_row(data, stage, id)).keys():
            # At a fixed rate, the times are the entries' and not the frames'.
            made_from = [stage, *data.stages[stage].inputs.keys() & data.stages.keys()]
            is_timed = not any(data.stages[s].recipe.get("fps") for s in made_from)
            rows[stage] = row if is_timed else {**row, "times": row["times"] * np.nan}
    return rows


def sampling_of(stills: Sequence[Still]) -> Listed | Spread:
    indices = tuple(still.index for still in stills if still.index is not None)
    return Listed(indices) if indices else Spread(len(stills))


def plain_stills(count: int, box: Box | None = None) -> list[Still]:
    """Evenly spread. With an annotated box their number is odd, as it lies on the middle frame."""
    if box is None:
        return [Still() for _ in range(count)]
    stills = [Still() for _ in range((count - 1) // 2 * 2 + 1)]
    stills[len(stills) // 2].marks.append(Mark("annotated", box))
    return stills


def clip_stills(row: Row, count: int, kept: Sequence[bool] = ()) -> list[Still]:
    """The centre frame of up to `count` clips."""
    return list(_by_clip(row, count, kept).values())


def detection_stills(row: Row, labels: Sequence[str], count: int) -> list[Still]:
    stills = _by_clip(row, count)
    for at in np.argsort(-row["scores"], kind="stable"):
        still, score, label = stills.get(row["clips"][at]), row["scores"][at], row["labels"][at]
        if still and score >= _LOWEST_SCORE and len(still.marks) < _MOST_BOXES:
            name = labels[label] if 0 <= label < len(labels) else f"category {label}"
            still.marks.insert(0, Mark(f"{name} {score:.2f}", row["boxes"][at].tolist()))
    return list(stills.values())


def causal_stills(row: Row, objects: Sequence[Mapping[str, Any]], count: int) -> list[Still]:
    """MCR's verdict on each object, with the causal ones on top."""
    stills = _by_clip(row, count)
    for entry in sorted(objects, key=lambda entry: entry["probability"]):
        for clip, still in stills.items():
            if row["mask"][entry["slot"], clip]:
                box = row["boxes"][entry["slot"], clip].tolist()
                still.marks.append(Mark(entry["label"], box, _verdict(entry["probability"])))
    return list(stills.values())


def _verdict(probability: float) -> Literal["causal", "undecided", "ignored"]:
    return "causal" if probability >= 0.65 else "ignored" if probability <= 0.35 else "undecided"


def _by_clip(row: Row, count: int, kept: Sequence[bool] = ()) -> dict[int, Still]:
    clips = len(row["frames"])
    frames_CF, times_CF = (row[name].reshape(clips, -1) for name in ("frames", "times"))
    centre = frames_CF.shape[1] // 2
    return {
        clip: Still(
            int(frames_CF[clip, centre]),
            None if np.isnan(times_CF[clip, centre]) else float(times_CF[clip, centre]),
            dropped=clip < len(kept) and not kept[clip],
        )
        for clip in Spread(min(count, clips))(clips)[:, 0].tolist()
    }
