"""One plain zarr array for each feature, for dask and xarray."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from pydantic import BaseModel
from zarr.codecs import Crc32cCodec

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.exchange.incoming import Arrival, Incoming, StagePlan, feature_row
from reelcache.features.exchange.outgoing import Export
from reelcache.features.store import Feature

_CHUNK_BYTES = 2**23
_ATTRIBUTE = "reelcache_export"
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


class _Stage(BaseModel):
    """What the root's attributes say of a stage."""

    reads: Literal["media", "text"]
    fingerprint: str
    info: dict[str, Any]
    ids: str  # the name of the array of ids
    features: dict[str, str]  # the stage's arrays, with their names here
    absent: dict[str, str]  # id -> reason


def write(export: Export) -> None:
    data, stages = export.data, {}
    root = zarr.open_group(export.folder, mode="w-")
    for stage, record in data.stages.items():
        wanted = data.annotations.media if record.per == "media" else _text_ids(data.annotations)
        ids = export.stored(wanted, stage)
        if not ids:
            continue
        # No stage or array has a plus in its name.
        coordinate = "ids" if ids == data.ids else f"{stage}+ids"
        if coordinate not in root:
            _create(root, coordinate, (len(ids),), str, [coordinate])[:] = np.array(ids, object)
        arrays = data.arrays(stage)
        names = {array: f"{stage}.{array}" for array in arrays} | dict.fromkeys(arrays[:1], stage)
        for name in names.values() or [stage]:
            _write_feature(root, name, data[name], ids, coordinate)
        gaps = data[stage].gaps(export.skipped.get(stage, ()))
        stages[stage] = _Stage(
            reads=record.per,
            fingerprint=record.fingerprint,
            info=record.info,
            ids=coordinate,
            features=names,
            absent={id: gap.reason for id, gap in gaps.items() if isinstance(gap, Absent)},
        ).model_dump()
    root.attrs[_ATTRIBUTE] = stages


def _text_ids(annotations: Annotations) -> list[str]:
    return [text.id for text in annotations.texts()]


def _create(
    root: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, dimensions: list[str]
) -> zarr.Array[Any]:
    step_bytes = math.prod(shape[1:]) * (np.dtype(dtype).itemsize or 32)
    return root.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(
            max(1, min(shape[0], _CHUNK_BYTES // max(step_bytes, 1))),
            *(n or 1 for n in shape[1:]),
        ),
        compressors=[Crc32cCodec()],
        dimension_names=dimensions,
        config={"write_empty_chunks": True},
    )


def _write_feature(
    root: zarr.Group, name: str, feature: Feature, ids: list[str], coordinate: str
) -> None:
    """Rows of one shape are stacked. Others lie end to end, with their lengths beside them."""
    lengths_N = feature.lengths(ids)
    inner = tuple(size or 0 for size in feature.shape[1:])
    is_ragged = not feature.shape[0]  # also if every row is empty
    shape = (int(lengths_N.sum()), *inner) if is_ragged else (len(ids), int(lengths_N[0]), *inner)
    axes = [f"{name}.axis{axis}" for axis in range(len(shape))]
    array = _create(
        root, name, shape, feature.dtype, axes if is_ragged else [coordinate, *axes[1:]]
    )
    array.attrs["ids"] = coordinate
    if is_ragged:
        array.attrs["lengths"] = lengths_name = f"{name}+lengths"
        _create(root, lengths_name, (len(ids),), np.int64, [coordinate])[:] = lengths_N
    ends_N = lengths_N.cumsum() if is_ragged else np.arange(1, len(ids) + 1)
    with progress(name, shape[0], "rows") as advance:
        for start in range(0, shape[0], array.chunks[0]):  # whole chunks, so that none is rewritten
            stop = min(start + array.chunks[0], shape[0])
            first, last = np.searchsorted(ends_N, [start, stop - 1], side="right")
            values = feature.concatenated(ids[first : last + 1]).reshape(-1, *shape[1:])
            skip = start - (ends_N[first - 1] if first else 0)
            array[start:stop] = values[skip : skip + stop - start]
            advance(stop - start)


def read(path: Path, annotations: Annotations) -> Incoming:
    try:
        root = zarr.open_group(path, mode="r")
        described: Any = root.attrs[_ATTRIBUTE]
        stages = {name: _Stage.model_validate(stage) for name, stage in dict(described).items()}
        ids = {name: _read(path, _array(path, root, s.ids)).tolist() for name, s in stages.items()}
    except _UNREADABLE:
        raise UsageError(
            f"{path} is not a whole `reelcache export --layout zarr`. "
            "To bring in another store, use `reelcache copy`."
        ) from None
    known = {"media": set(annotations.media), "text": set(_text_ids(annotations))}
    plans = {
        name: StagePlan(
            stage.reads,
            {"imported": "zarr", "fingerprint": stage.fingerprint},
            stage.info,
            [id for id in ids[name] if id in known[stage.reads]],
        )
        for name, stage in stages.items()
    }
    if not any(plan.ids for plan in plans.values()):
        raise UsageError(f"None of the ids in {path} is in the source. Give its own annotations.")

    def arrivals() -> Iterator[Arrival]:
        for name, stage in stages.items():
            readers = [_rows(path, root, feature) for feature in stage.features.values()]
            for id, *values in zip(ids[name], *readers, strict=True):
                if id in known[stage.reads]:
                    yield Arrival(
                        name, id, _checked(dict(zip(stage.features, values, strict=True)))
                    )
            for id in known[stage.reads].intersection(stage.absent):
                yield Arrival(name, id, Absent(stage.absent[id]))

    ignored = {id for name, s in stages.items() for id in ids[name] if id not in known[s.reads]}
    return Incoming(path, {n: p for n, p in plans.items() if p.ids}, arrivals(), sorted(ignored))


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
    waiting = np.empty((0, *array.shape[1:]), array.dtype)
    for length in _read(path, _array(path, root, str(array.attrs["lengths"]))).tolist():
        while len(waiting) < length:
            waiting = np.concatenate([waiting, next(chunks)])
        yield waiting[:length]
        waiting = waiting[length:]
