"""What every reader of feature files yields, and the checks that they share."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import stem
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.exchange import hdf5
from reelcache.features.exchange.halves import INFINITY_BITS, to_half

_SET_APART = re.compile(r"(.*)~[0-9a-f]{6}", re.DOTALL)


class StagePlan(NamedTuple):
    per: Literal["media", "text"]
    identity: dict[str, Any]  # equal for files whose rows can share a stage
    info: Mapping[str, Any]
    ids: list[str]


class Arrival(NamedTuple):
    stage: str
    id: str
    result: Row | Absent | Failure


@dataclass
class Incoming:
    """One file, checked and joined to the annotations. Its rows are read as they are pulled."""

    path: Path
    stages: dict[str, StagePlan]
    arrivals: Iterator[Arrival]
    ignored: list[str] = field(default_factory=list)  # its ids that the annotations lack
    notes: list[str] = field(default_factory=list)  # complete once the rows have been read
    is_partial: bool = False  # an item that is absent from it keeps an earlier row


def imported(layout: str, **shapes: Iterable[int | None]) -> dict[str, Any]:
    """The identity of an imported stage. None stands for an axis that differs between rows."""
    return {"imported": layout, "shapes": {name: list(shape) for name, shape in shapes.items()}}


def feature_row(values: Array, **others: Array) -> Row | Failure:
    """The published extractors wrote zeros for a video that they could not decode."""
    features = to_half(values)
    largest = (features.view(np.uint16) & 0x7FFF).max(initial=0)
    if largest == 0:
        return Failure("its row in the imported file is all zeros")
    if largest >= INFINITY_BITS:
        return Failure("its row in the imported file holds NaN, infinity or a value over 65,504")
    return {"features": features, **others}


class MediaIds:
    """Finds the media that a file means. Files say 123 where a media folder says clips/123.mp4."""

    def __init__(self, annotations: Annotations) -> None:
        self._media = annotations.media
        self._by_stem = defaultdict(list)
        for id in self._media:
            self._by_stem[_plain(stem(id))].append(id)

    def find(self, path: Path, name: str) -> str | None:
        if name in self._media:
            return name
        matches = self._by_stem.get(_plain(name), [])
        if len(matches) > 1:
            raise UsageError(f"{path}: id {name} could be any of {some(matches)}.")
        return matches[0] if matches else None

    def join(self, path: Path, *namings: list[str]) -> tuple[list[tuple[int, str]], list[str]]:
        """Row numbers with their ids, and the names that mean nothing. The best naming is used."""
        attempts = [[self.find(path, name) for name in names] for names in namings]
        best = min(range(len(attempts)), key=lambda index: attempts[index].count(None))
        names, ids = namings[best], attempts[best]
        joined = [(row, id) for row, id in enumerate(ids) if id is not None]
        if not joined:
            raise UsageError(
                f"None of the ids in {path} ({some(names, 3) or 'it has none'}) is a video of the "
                f"source ({some(self._media, 3)}). Give the annotations that the file belongs to."
            )
        ignored = [name for name, id in zip(names, ids, strict=True) if id is None]
        refuse_twins(path, ignored, self._media)
        return joined, ignored


def refuse_twins(path: Path, ignored: Iterable[str], media: Container[str]) -> None:
    """In a dataset of several sources, `a.mp4` may be another source's file of that name."""
    for name in ignored:
        if (twin := _SET_APART.fullmatch(name)) and twin[1] in media:
            raise UsageError(
                f"{path} has {twin[1]} and {name}, from two sources, and nothing tells which is "
                "this source's. Move such a dataset with `reelcache copy`."
            )


def _plain(name: str) -> str:
    """An integer id has lost its leading zeros."""
    return name.lstrip("0") if name.isdecimal() else name


Cut = Callable[[Array], Array]  # from a row of the file to a row of one stage


def read_videos(
    layout: str,
    array: h5py.Dataset,
    cuts: dict[str, Cut],
    annotations: Annotations,
    names: list[str] | None = None,
) -> Incoming:
    """`names` gives the rows' ids where the file itself has none."""
    file, path = array.file, Path(array.file.filename)
    namings = [hdf5.read_names(file, key, len(array)) for key in ("ids", "names") if key in file]
    joined, ignored = MediaIds(annotations).join(
        path, *(namings[::-1] if names is None else [names])
    )
    rows = _one_row_each(array, joined)
    example = np.empty(array.shape[1:], np.uint8)
    stages = {
        stage: StagePlan(
            "media",
            imported(layout, features=cut(example).shape),
            hdf5.read_facts(file, stage),
            list(rows),
        )
        for stage, cut in cuts.items()
    }

    def arrivals() -> Iterator[Arrival]:
        for id, values in zip(rows, hdf5.read_rows(array, list(rows.values())), strict=True):
            for stage, cut in cuts.items():
                yield Arrival(stage, id, feature_row(cut(values)))

    return Incoming(path, stages, arrivals(), ignored)


def _one_row_each(array: h5py.Dataset, joined: list[tuple[int, str]]) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, id in joined:
        first = rows.setdefault(id, row)
        if first != row and not np.array_equal(hdf5.read(array, first), hdf5.read(array, row)):
            raise UsageError(
                f"{array.file.filename}: rows {first} and {row} both have the id {id} but differ, "
                "so its ids cannot be trusted."
            )
    return rows


def one_stage(array: h5py.Dataset) -> dict[str, Cut]:
    """HCRN's and Causal-VidQA's files hold one stage each, and may both call it resnet_features."""
    if array.ndim == 4:
        return {"appearance": lambda row_CFD: row_CFD}
    if array.name == "/resnet_features" and "appearance" in Path(array.file.filename).name.lower():
        return {"appearance": lambda row_CD: row_CD[:, None]}
    return {"motion": lambda row_CD: row_CD}
