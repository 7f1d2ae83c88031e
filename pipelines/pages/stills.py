"""The stills of a page: finding each video's file, choosing its frames and drawing on them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import (
    FrameRequest,
    Frames,
    ShortSide,
    Sound,
    SoundRequest,
    Span,
)
from reelcache.extract.media.sampling import Listed, Spread
from reelcache.features.annotations import Box
from reelcache.features.clips import has_rate
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.store import Dataset
from reelcache.pipelines.pages.charts import spectrogram
from reelcache.pipelines.pages.rendering import embedded_jpeg

_WAY_OUT = "name the folder of videos with --videos"


class VideoFolder:
    """`named` is the user's word for where the videos are; the store's own is only a hint."""

    def __init__(self, data: Dataset, named: str | Path | None) -> None:
        if named is not None and not Path(named).is_dir():
            raise UsageError(f"--videos {named} is not a folder.")
        self._data, self._named = data, named

    def find(self, id: str) -> Path | Absent:
        media = self._data.annotations.media.get(id)
        hint = media and str(self._named or self._data.folder_of(id) or "")
        if not (media and media.path and hint) or "\0" in hint + media.path:
            return Absent(f"the store does not say where the file is; {_WAY_OUT}")
        # Links in a folder that the user named are the user's own.
        canonical = os.path.abspath if self._named else os.path.realpath
        folder = Path(canonical(hint))
        path = Path(canonical(folder / media.path))
        if not path.is_relative_to(folder):
            return Absent("the file lies outside the folder of videos")
        # Path's own tests raise in a forbidden folder. A folder may be a video's frames.
        if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
            return Absent(f"the file is not here; {_WAY_OUT}")
        if not self._named and not self._was_extracted(id, path):
            return Absent(f"the store holds no features of this very file; to see it, {_WAY_OUT}")
        return path

    def _was_extracted(self, id: str, path: Path) -> bool:
        """Otherwise a store could point at any private picture, and a shared page would leak it."""
        recorded = self._data.digests.get(id, {})
        return remembered_digests([path])[path] in recorded.values()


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
            is_timed = not any(has_rate(data.stages[s].recipe) for s in made_from)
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
    # A model saw a long row as the means of `len(kept)` equal spans.
    count = min(count, len(kept) or clips, clips)
    return {
        clip: Still(
            int(frames_CF[clip, centre]),
            None if np.isnan(times_CF[clip, centre]) else float(times_CF[clip, centre]),
            dropped=len(kept) > 0 and not kept[(2 * clip + 1) * len(kept) // (2 * clips)],
        )
        for clip in Spread(count)(clips)[:, 0].tolist()
    }


_SAME_TIME = 0.02  # seconds


class Picture(NamedTuple):
    stills: list[Still]
    aspect: float = 4 / 3
    note: str = ""  # why there are no frames


class Spectrum(NamedTuple):
    image: str = ""
    start: float = 0
    end: float = 0
    note: str = ""  # why there is no image


class Strip:
    def __init__(
        self,
        pool: DecoderPool,
        id: str,
        file: Path | Absent,
        stills: list[Still],
        *,
        longest: int = 400,
        sound: bool = False,
        span: Span | None = None,
    ) -> None:
        self.id, self._stills = id, stills
        sampling = sampling_of(stills)
        within = None if isinstance(sampling, Listed) else span  # stored indices count the file's
        self._frames = FrameRequest(sampling, ShortSide(longest, longest), span=within)
        self._sound = SoundRequest(16000, window=60, max_windows=1, span=span)
        requests = (self._frames, self._sound) if sound else (self._frames,)
        self._source = file if isinstance(file, Absent) else pool.submit(file, requests)

    @cached_property
    def picture(self) -> Picture:
        """Without the video, the stills that have boxes keep them, on empty frames."""
        frames = self._result(self._frames)
        if isinstance(frames, Frames) and not self._on_time(frames):
            frames = Failure("this file is not the one that the features came from")
        if not isinstance(frames, Frames):
            assert not isinstance(frames, Sound)
            return Picture([still for still in self._stills if still.marks], note=frames.reason)
        for at, still in enumerate(self._stills):
            still.index, still.seconds = int(frames.indices[at, 0]), float(frames.times[at, 0])
            still.image = embedded_jpeg(frames.pixels[frames.positions[at, 0]])
        return Picture(self._stills, frames.full_size[1] / frames.full_size[0])

    @cached_property
    def spectrum(self) -> Spectrum:
        sound = self._result(self._sound)
        if not isinstance(sound, Sound):
            assert not isinstance(sound, Frames)
            return Spectrum(note=sound.reason)
        if not sound.windows[0].any():
            return Spectrum(note="digital silence from {:.2f} to {:.2f} s".format(*sound.times[0]))
        return Spectrum(spectrogram(sound.windows[0]), sound.times[0, 0], sound.times[0, 1])

    def _result(self, request: FrameRequest | SoundRequest) -> Frames | Sound | Absent | Failure:
        return self._source if isinstance(self._source, Absent) else self._source.result()[request]

    def _on_time(self, frames: Frames) -> bool:
        return all(
            still.seconds is None or abs(still.seconds - seconds) < _SAME_TIME
            for still, seconds in zip(self._stills, frames.times[:, 0], strict=True)
        )
