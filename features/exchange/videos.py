"""Reads appearance and motion: one row per video in every layout, joined to the source by id."""

from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.exchange import hdf5
from reelcache.features.exchange.incoming import (
    Arrival,
    Incoming,
    MediaIds,
    StagePlan,
    feature_row,
    imported,
)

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
