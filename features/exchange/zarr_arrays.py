"""Reads the zarr layout back: one plain array for each feature."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from pydantic import BaseModel

from reelcache.features.annotations import Annotations, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.datasets import dataset_kind
from reelcache.features.exchange.incoming import (
    Arrival,
    Incoming,
    StagePlan,
    feature_row,
    refuse_twins,
)

ATTRIBUTE = "reelcache_export"
_CONTENT_ID = re.compile(r".*_[0-9a-f]{10}(-\d+)?(/\d)?", re.DOTALL)
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


class ExportedStage(BaseModel):
    """What the root's attributes say of a stage."""

    reads: Literal["media", "text"]
    fingerprint: str
    info: dict[str, Any]
    ids: str  # the name of the array of ids
    features: dict[str, str]  # the stage's arrays, with their names here
    absent: dict[str, str]  # id -> reason
    texts: str = ""  # the name of the array of the texts' digests


def text_digest(text: Text) -> str:
    return digest_json([text.question, text.candidate])


def read(path: Path, annotations: Annotations) -> Incoming:
    try:
        root = zarr.open_group(path, mode="r")
        described: Any = root.attrs[ATTRIBUTE]
        stages = {
            name: ExportedStage.model_validate(stage) for name, stage in dict(described).items()
        }
        ids = {name: _read(path, _array(path, root, s.ids)).tolist() for name, s in stages.items()}
    except _UNREADABLE:
        raise UsageError(
            f"{path} is not a whole `reelcache export --layout zarr`. "
            "To bring in another store, use `reelcache copy`."
        ) from None
    takers: dict[str, list[list[str]]] = {}  # for each row of a stage, the ids that it is for
    notes = []
    for name, stage in stages.items():
        if stage.reads == "media":
            takers[name] = [[id] * (id in annotations.media) for id in ids[name]]
        elif stage.texts:
            digests = _read(path, _array(path, root, stage.texts)).tolist()
            takers[name] = _by_text(ids[name], digests, annotations)
        elif dataset_kind(annotations.kind).is_published or all(
            map(_CONTENT_ID.fullmatch, ids[name])
        ):
            known = {text.id for text in annotations.texts()}
            takers[name] = [[id] * (id in known) for id in ids[name]]
        else:
            notes.append(
                f"{path.name} does not say which texts its {name} rows are of, so they are left "
                f"out. Export it again, or run `reelcache extract --stages {name}`."
            )
    plans = {
        name: StagePlan(
            stages[name].reads,
            {"imported": "zarr", "fingerprint": stages[name].fingerprint},
            stages[name].info,
            [id for row in rows for id in row],
        )
        for name, rows in takers.items()
        if any(rows)
    }
    if not plans:
        raise UsageError(f"None of the ids in {path} is in the source. Give its own annotations.")

    def arrivals() -> Iterator[Arrival]:
        for name, plan in plans.items():
            stage = stages[name]
            readers = [_rows(path, root, feature) for feature in stage.features.values()]
            for row_ids, *values in zip(takers[name], *readers, strict=True):
                row = dict(zip(stage.features, values, strict=True))
                yield from (Arrival(name, id, _checked(row)) for id in row_ids)
            for id in stage.absent.keys() - plan.ids:
                yield Arrival(name, id, Absent(stage.absent[id]))

    ignored = {
        id
        for name, rows in takers.items()
        for id, row in zip(ids[name], rows, strict=True)
        if not row
    }
    refuse_twins(path, sorted(ignored), annotations.media)
    return Incoming(path, plans, arrivals(), sorted(ignored), notes)


def _by_text(ids: list[str], digests: list[str], annotations: Annotations) -> list[list[str]]:
    """A text takes a row that was made from its very words: its own, or else the first such."""
    own = {pair: row for row, pair in enumerate(zip(ids, digests, strict=True))}
    first = {digest: row for (_, digest), row in reversed(own.items())}
    takers: list[list[str]] = [[] for _ in ids]
    for text in annotations.texts():
        digest = text_digest(text)
        if digest in first:
            takers[own.get((text.id, digest), first[digest])].append(text.id)
    return takers


def _checked(row: Row) -> Row | Failure:
    """A video may truly have no objects, and then its mask says so."""
    features = row.get("features")
    if features is None or features.dtype != np.float16 or "mask" in row:
        return row
    checked = feature_row(features)
    return checked if isinstance(checked, Failure) else row


def _array(path: Path, root: zarr.Group, name: str) -> zarr.Array[Any]:
    """zarr would answer a missing chunk with zeros."""
    array = root.get(name)
    if not isinstance(array, zarr.Array) or array.nchunks_initialized < array.nchunks:
        raise UsageError(f"{path / name} is missing or incomplete. Copy the export again.")
    return array


def _read(path: Path, array: zarr.Array[Any], rows: slice = slice(None)) -> Array:
    try:
        return np.asarray(array[rows])
    except _UNREADABLE as error:
        raise UsageError(f"{path / array.path} is damaged: {error}") from None


def _rows(path: Path, root: zarr.Group, name: str) -> Iterator[Array]:
    array = _array(path, root, name)
    step = array.chunks[0]
    chunks = (_read(path, array, slice(at, at + step)) for at in range(0, array.shape[0], step))
    if "lengths" not in array.attrs:
        for chunk in chunks:
            yield from chunk
        return
    lengths = _read(path, _array(path, root, str(array.attrs["lengths"]))).tolist()
    yield from regrouped(chunks, lengths, np.empty((0, *array.shape[1:]), array.dtype))


def regrouped(pieces: Iterator[Array], lengths: Iterable[int], empty: Array) -> Iterator[Array]:
    """The pieces laid end to end, and cut anew into these lengths."""
    waiting = empty
    for length in lengths:
        gathered, count = [waiting], len(waiting)
        while count < length:
            gathered.append(next(pieces))
            count += len(gathered[-1])
        waiting = np.concatenate(gathered) if len(gathered) > 1 else waiting
        yield waiting[:length]
        waiting = waiting[length:]
