"""The zarr layout: one plain array for each feature and each annotation, for dask and xarray."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from pydantic import BaseModel
from zarr.codecs import Crc32cCodec

from reelcache.features.annotations import Annotations, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.exchange.incoming import (
    Arrival,
    Incoming,
    StagePlan,
    feature_row,
    refuse_twins,
)
from reelcache.features.exchange.outgoing import Export
from reelcache.features.store import Dataset, Feature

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


_CHUNK_BYTES = 2**23


def write(export: Export) -> None:
    data, stages = export.data, {}
    root = zarr.open_group(export.folder, mode="w-")
    texts = {text.id: text for text in data.annotations.texts()}
    for stage, record in data.stages.items():
        ids = export.stored(data.annotations.media if record.per == "media" else texts, stage)
        if not ids:
            continue
        # No stage or array has a plus in its name.
        coordinate = "ids" if ids == data.ids else f"{stage}+ids"
        _put(root, coordinate, ids, [coordinate])
        names = export.array_names(stage)
        for name in names.values() or [stage]:
            _write_feature(root, name, data[name], ids, coordinate)
        if digests := f"{stage}+digests" * (record.per == "text"):
            _put(root, digests, [text_digest(texts[id]) for id in ids], [coordinate])
        gaps = data[stage].gaps(export.skipped.get(stage, ()))
        stages[stage] = ExportedStage(
            reads=record.per,
            fingerprint=record.fingerprint,
            info=record.info | {key: value for key in ["fps"] if (value := record.recipe.get(key))},
            ids=coordinate,
            features=names,
            absent={id: gap.reason for id, gap in gaps.items() if isinstance(gap, Absent)},
            texts=digests,
        ).model_dump()
    _write_annotations(root, data)
    root.attrs[ATTRIBUTE] = stages
    with warnings.catch_warnings():  # zarr warns of this extension, and xarray of its absence
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(export.folder)


def _write_annotations(root: zarr.Group, data: Dataset) -> None:
    """Labels lie along the videos' own axis where each video has one row."""
    annotations, task = data.annotations, task_of(data.annotations.kind)

    def put(name: str, values: Sequence[Any], *axes: str) -> None:
        _put(root, f"annotations+{name}" if name in data.stages else name, values, list(axes))

    media = [annotations.media[id] for id in data.ids]
    if any(item.start is not None for item in media):
        put("start", [item.start or 0.0 for item in media], "ids")
        put("end", [item.end or math.nan for item in media], "ids")
    classes = task.classes(annotations.split("train") or annotations.questions.values())
    rows = task.numbered(annotations.questions.values(), classes)
    if not rows:
        return
    by_video = {row.media[0]: row for row in rows}
    if not task.has_text and len(by_video) == len(rows) and data.ids:
        by_video |= {row.id: row for row in annotations.unlisted()}
        axis, rows = "ids", [by_video[id] for id in data.ids]
        put(axis, data.ids, axis)
    else:
        axis = "questions"
        put(axis, [row.id for row in rows], axis)
        for place, name in enumerate(("video", "video2")[: task.videos]):
            put(name, [row.media[place] for row in rows], axis)
    for name in ("text", "label", "split", "type", "group"):
        if any(values := [getattr(row, name) for row in rows]):
            put("question" if name == "text" else name, values, axis)
    if task.target:
        put("answer", [-1 if row.answer is None else row.answer for row in rows], axis)
    if classes:
        put("classes", classes, "classes")
    if width := max(len(row.choices) for row in rows):
        padded = [[*row.choices, *[""] * (width - len(row.choices))] for row in rows]
        put("choices", padded, axis, "choice")


def _put(root: zarr.Group, name: str, values: Sequence[Any], dimensions: list[str]) -> None:
    """Texts, or numbers of one type. An array that is there already stays."""
    if name not in root:
        array = np.array(values, object)
        _create(root, name, array.shape, type(array.flat[0]), dimensions)[:] = array


def _create(
    root: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, dimensions: list[str]
) -> zarr.Array[Any]:
    step_bytes = math.prod(shape[1:]) * (np.dtype(dtype).itemsize or 32)
    rows = max(1, min(shape[0], _CHUNK_BYTES // max(step_bytes, 1)))
    return root.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(rows, *(size or 1 for size in shape[1:])),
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
        _put(root, lengths_name, lengths_N.tolist(), [coordinate])
    step = max(1, _CHUNK_BYTES * len(feature) // max(feature.nbytes, 1))
    blocks = (feature.concatenated(ids[at : at + step]) for at in range(0, len(ids), step))
    if not is_ragged:
        blocks = (block.reshape(len(block) // shape[1], *shape[1:]) for block in blocks)
    starts = range(0, shape[0], array.chunks[0])  # whole chunks, so that none is rewritten
    sizes = (min(array.chunks[0], shape[0] - start) for start in starts)
    chunks = regrouped(blocks, sizes, np.empty((0, *shape[1:]), feature.dtype))
    with progress(name, shape[0], "rows") as advance:
        for start, values in zip(starts, chunks, strict=True):
            array[start : start + len(values)] = values
            advance(len(values))
