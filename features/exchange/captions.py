"""Reads and writes tables of captions: `video`, `caption`, and optionally `start` and `end`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from unicodedata import normalize

import numpy as np

from reelcache.features.annotations import Annotations, Media
from reelcache.features.captions import (
    STAGE,
    Caption,
    captions_from_row,
    captions_to_row,
    holds_captions,
)
from reelcache.features.common.documents import as_written, write_csv
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import stem, without_extension
from reelcache.features.common.rows import Absent
from reelcache.features.exchange.incoming import Arrival, Incoming, StagePlan
from reelcache.features.exchange.outgoing import Export
from reelcache.features.tables.table import Table


def read(tables: Sequence[Table], annotations: Annotations) -> Incoming:
    """Together the tables are the whole stage: a video that they leave out has no captions.

    A caption for a file goes to the segments that it overlaps, and one for a segment's id to that.
    """
    files = FileNames(annotations)
    by_file: dict[str, list[Caption]] = defaultdict(list)
    by_segment: dict[str, list[Caption]] = defaultdict(list)
    ignored: dict[str, None] = {}
    notes = []
    for table in tables:
        if "caption" not in table.columns:
            raise UsageError(
                f"{table.path} has no caption column (it has {some(table.header, 12)}). "
                "Name it with --column caption=HEADING."
            )
        text = as_written if table.path.suffix.lower() == ".csv" else str  # as `write` guards it
        for record in table.records:
            name, span = text(table.video(record)), table.span(record)
            matches = files.named(name)
            is_segment = name in annotations.media and annotations.media[name].start is not None
            if len(matches) > 1:
                raise table.error(record, f"{name} could be any of {some(sorted(matches))}.")
            if not matches:
                ignored[name] = None
            elif record.cells["caption"]:
                listed = by_segment[name] if is_segment else by_file[min(matches)]
                listed.append(Caption(text(record.cells["caption"]), *span))
        if unused := table.unused(*table.columns.keys() - {"video", "caption", "start", "end"}):
            notes.append(f"{table.path.name}: these columns are not used: {some(unused, 20)}.")
    if not (by_file or by_segment):
        raise UsageError(
            f"{tables[0].path} has no caption for any video of the source "
            f"({some(annotations.media, 3)}). It names {some(ignored, 3) or 'only empty ones'}."
        )

    def arrivals() -> Iterator[Arrival]:
        pickers = {file: segment_picker(captions) for file, captions in by_file.items()}
        for id, item in annotations.media.items():
            captions = pickers[file_of(item)](item) if file_of(item) in pickers else []
            captions += by_segment.get(id, ())
            yield Arrival(
                STAGE, id, captions_to_row(captions) if captions else Absent("it has none")
            )

    ids = [
        id for id, item in annotations.media.items() if file_of(item) in by_file or id in by_segment
    ]
    plan = StagePlan("media", {"imported": "captions"}, {}, ids)
    return Incoming(tables[0].path, {STAGE: plan}, arrivals(), list(ignored), notes)


def write(export: Export) -> None:
    """A table for each stage of words, as `read` takes it."""
    data = export.data
    if not (stages := [stage for stage in data.stages if holds_captions(data.arrays(stage))]):
        raise UsageError(
            f"The layout csv is for a transcript or captions, and {data.name!r} has neither. For "
            "features, use --layout npy or zarr."
        )
    for stage in stages:
        arrays = {array: data[name] for array, name in export.array_names(stage).items()}
        rows = (
            (id, *line)
            for id in export.stored(data.annotations.media, stage)
            for line in captions_from_row({name: array[id] for name, array in arrays.items()})
        )
        write_csv(export.folder / f"{stage}.csv", ["video", "caption", "start", "end"], rows)


def file_of(item: Media) -> str:
    """The boxes and segments of one file share its captions."""
    return item.path or item.id


def segment_picker(captions: Sequence[Caption]) -> Callable[[Media], list[Caption]]:
    """Gives those of a file's captions that overlap an item."""
    starts_K, ends_K = np.array(list(map(_span, captions))).reshape(-1, 2).T

    def pick(item: Media) -> list[Caption]:
        start, end = _span(item)
        overlapping = np.flatnonzero((starts_K < end) & (ends_K > start))
        return [captions[at] for at in overlapping.tolist()]

    return pick


def _span(timed: Caption | Media) -> tuple[float, float]:
    return timed.start or 0, timed.end or math.inf


class FileNames:
    """Finds a file by its path or an item's id, or by less where one side has left that out."""

    def __init__(self, annotations: Annotations) -> None:
        self._exact: dict[str, set[str]] = defaultdict(set)
        self._shortened: dict[str, set[str]] = defaultdict(set)
        for id, item in annotations.media.items():
            file = file_of(item)
            for name in (id, file):
                self._exact[name].add(file)
            for name in (file, without_extension(file), file.rpartition("/")[2], stem(file)):
                self._shortened[normalize("NFC", name)].add(file)

    def named(self, name: str) -> set[str]:
        """`b/1.mp4` is never taken for `a/1.mp4`, only for a source that says `b/1` or `1`."""
        shorter = (self._exact.get(short) for short in (without_extension(name), stem(name)))
        found = self._exact.get(name) or self._shortened.get(normalize("NFC", name))
        return found or next(filter(None, shorter), set())
