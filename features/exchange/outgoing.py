"""What every writer of feature files shares: which rows there are, and reading them in blocks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from reelcache.features.clips import follows_the_video, resampled, usual_clips
from reelcache.features.common.errors import UsageError
from reelcache.features.common.media_files import stem
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Array
from reelcache.features.exchange.halves import to_single
from reelcache.features.store import Dataset, Feature

_BLOCK_BYTES = 2**22
_CARRIED_INFO = ("random_weights", "tuned_on", "pooling")


class Clips(NamedTuple):
    """A stage's rows in one shape: (clips, frames, width), or (clips, width)."""

    feature: Feature
    shape: tuple[int, ...]
    is_averaged: bool  # from rows that follow the video's length

    @property
    def item_bytes(self) -> int:
        return 2 * math.prod(self.shape)

    def batch(self, ids: Sequence[str]) -> Array:
        if not self.is_averaged:
            return self.feature.batch(ids)
        rows_TD = (self.feature[id].reshape(-1, self.shape[-1]) for id in ids)
        spans = math.prod(self.shape[:-1])
        return np.reshape([resampled(to_single(row), spans) for row in rows_TD], (-1, *self.shape))


@dataclass
class Export:
    """A dataset on its way into a folder."""

    data: Dataset
    folder: Path
    skipped: dict[str, list[str]] = field(default_factory=dict)  # stage -> ids without a row
    notes: list[str] = field(default_factory=list)

    def stored(self, ids: Iterable[str], *stages: str) -> list[str]:
        """The ids with a row in every stage. A damaged row is kept, so that reading it raises."""
        ids, lacking = list(ids), set[str]()
        for stage in stages:
            keys, absent = self.data.keys(stage), self.data.rows(stage).absent
            if gaps := [id for id in ids if id not in keys or keys[id] in absent]:
                self.skipped.setdefault(stage, []).extend(gaps)
                lacking.update(gaps)
        return [id for id in ids if id not in lacking]

    def array_names(self, stage: str) -> dict[str, str]:
        """A stage's arrays, with the names by which a dataset serves them."""
        arrays = self.data.arrays(stage)
        return {array: f"{stage}.{array}" for array in arrays} | dict.fromkeys(arrays[:1], stage)

    def clips(self, stages: Sequence[str], count: int, frames: int) -> list[Clips]:
        """The layout's `appearance` and `motion`, of which it needs these `stages`.

        A stage at a fixed rate gets as many clips as the other has, or else the layout's own
        `count`, each of its number of `frames`. With `clips=auto` all have a short video's shape.
        """
        for stage in stages:
            if stage not in self.data or not self.data[stage].ids:
                raise UsageError(
                    f"This layout needs {stage}, which dataset {self.data.name!r} lacks. Add it "
                    f"with `reelcache extract --stages {stage}`, or use --layout zarr."
                )
        fixed = [stage for stage in stages if not follows_the_video(self.data.stages[stage])]
        auto = usual_clips((self.data.stages[stage] for stage in stages), otherwise=0)
        count = (self.data[fixed[0]].shape[0] or 0) if fixed else auto or count
        found = []
        for stage in stages:
            feature, rank = self.data[stage], 3 if stage == "appearance" else 2
            shape = tuple(size or 0 for size in feature.shape)
            if len(shape) != rank or (stage in fixed and not shape[0]):
                raise UsageError(
                    f"{stage} has rows of shape {feature.shape}, and this layout needs {rank} "
                    "fixed axes. Use --layout zarr or npy."
                )
            if stage not in fixed:
                shape = (count, *shape[1:]) if auto or rank == 2 else (count, frames, shape[2])
            found.append(Clips(feature, shape, stage not in fixed))
        return found

    def facts(self, *stages: str) -> dict[str, Any]:
        """What an import must still know, such as that the weights were random."""
        infos = {stage: self.data.stages[stage].info for stage in stages}
        return {
            stage: {key: value for key, value in info.items() if key in _CARRIED_INFO}
            for stage, info in infos.items()
        }


def blocks(label: str, count: int, item_bytes: int) -> Iterator[slice]:
    """Stretches of `count` items that fit a few megabytes, under a progress bar."""
    step = max(1, _BLOCK_BYTES // max(item_bytes, 1))
    with progress(label, count, "rows") as advance:
        for start in range(0, count, step):
            yield slice(start, min(start + step, count))
            advance(min(step, count - start))


def write_clips(file: h5py.File, name: str, clips: Clips, ids: Sequence[str]) -> None:
    array = file.create_dataset(name, (len(ids), *clips.shape), np.float32)
    for rows in blocks(clips.feature.stage, len(ids), clips.item_bytes):
        array[rows] = to_single(clips.batch(ids[rows]))


def integer_ids(export: Export) -> dict[str, int]:
    """NExT-QA's and HCRN's loaders take only integers, so other ids are numbered."""
    ids = list(export.data.annotations.media)
    stems = [stem(id) for id in ids]
    if all(name.isascii() and name.isdecimal() and len(name) < 19 for name in stems):
        numbers = [int(name) for name in stems]
        if len(set(numbers)) == len(ids):
            return dict(zip(ids, numbers, strict=True))
    export.notes.append("This layout's ids are integers, so `names` holds each video's own id.")
    return {id: number for number, id in enumerate(ids)}


def write_ids(file: h5py.File, ids: Sequence[str], numbers: dict[str, int]) -> None:
    file["ids"] = np.array([numbers[id] for id in ids], np.int64)
    if any(str(numbers[id]) != id for id in ids):
        file.create_dataset("names", (len(ids),), h5py.string_dtype(), data=list(ids))


def split_rows(feature: Feature, ids: Sequence[str]) -> list[Array]:
    """Each id's row, from one read."""
    return np.split(feature.concatenated(ids), feature.lengths(ids).cumsum()[:-1])
