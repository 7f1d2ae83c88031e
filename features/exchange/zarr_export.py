"""Writes one plain zarr array for each feature and each annotation, for dask and xarray."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Absent
from reelcache.features.datasets import task_of
from reelcache.features.exchange.outgoing import Export
from reelcache.features.exchange.zarr_arrays import ATTRIBUTE, ExportedStage, regrouped, text_digest
from reelcache.features.store import Dataset, Feature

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
