"""Reads a dataset as it was published, a folder of media files, or one's own table.

Each published dataset has one file, and only this one lists them.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from reelcache.features.annotations import Annotations, Kind, Source
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.documents import loose
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.folders import user_path
from reelcache.features.common.heap import collector_paused
from reelcache.features.datasets import files, own
from reelcache.features.datasets.causal_vidqa import CAUSAL_VIDQA
from reelcache.features.datasets.interface import DatasetKind, Request
from reelcache.features.datasets.nextqa import NEXTQA
from reelcache.features.datasets.open_qa import ACTIVITYNET_QA, MSRVTT_QA, MSVD_QA
from reelcache.features.datasets.pacs import PACS
from reelcache.features.datasets.splitting import split_notes, with_splits, with_stated_split
from reelcache.features.tables.cells import EMBEDDED
from reelcache.features.tables.table import mapped_columns
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Task

_PUBLISHED = (PACS, CAUSAL_VIDQA, ACTIVITYNET_QA, MSVD_QA, MSRVTT_QA, NEXTQA)
_KINDS = {kind.name: kind for kind in (*_PUBLISHED, *map(DatasetKind, TASKS, TASKS.values()))}


def dataset_kind(kind: Kind) -> DatasetKind:
    if kind not in _KINDS:
        raise UsageError(f"This version knows no dataset of the kind {kind!r}. Upgrade reelcache.")
    return _KINDS[kind]


def task_of(kind: Kind) -> Task:
    return dataset_kind(kind).task


@collector_paused()
def read_source(
    path: str | Path,
    videos: str | Path | None = None,
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    needs_answers: bool = True,
    header: str | Sequence[str] = (),
    split: str | None = None,
) -> Source:
    """The annotations at `path`, with the media files found below it or below `videos`.

    `columns` gives a table's own heading for some of our columns.
    """
    source = read_annotations(
        path, labels, columns, needs_answers=needs_answers, header=header, split=split
    )
    source = with_files(source, videos)
    if source.embeds_media and not source.files:
        raise UsageError(f"{path} {EMBEDDED}")
    return source


def read_questions(
    path: str | Path,
    labels: str | Path | None = None,
    *,
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> Source:
    """The annotations with all their splits. Media files are read only to make those it lacks."""
    return split_by_content(read_annotations(path, labels, columns), videos)


def split_by_content(source: Source, videos: str | Path | None) -> Source:
    """The source with the splits that a store which holds its files gives it."""
    annotations, notes, digests = source.annotations, list(source.notes), {}
    if not all(question.split for question in annotations.questions.values()):
        paths = {id: f.video for id, f in with_files(source, videos).files.items() if f.video}
        found = remembered_digests(paths.values())
        digests = {id: {"video": d} for id, p in paths.items() if isinstance(d := found[p], str)}
        if lost := [id for id in annotations.media if id not in digests]:
            notes.append(
                f"{len(lost):,} videos are not found ({some(lost, 3)}), so their names decide "
                "their split, and it may differ from an extraction's. --videos names their folder."
            )
    notes += split_notes(annotations, digests)
    return replace(source, annotations=with_splits(annotations, digests), notes=tuple(notes))


@collector_paused()
def read_annotations(
    path: str | Path,
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    only: str | None = None,
    *,
    needs_answers: bool = True,
    spare_columns: Collection[str] = (),
    header: str | Sequence[str] = (),
    split: str | None = None,
) -> Source:
    """What the source says, without looking for the media files that it names.

    Each of `columns` must fit one of its tables, except the `spare_columns`. With `only`, a large
    dataset may leave the files of its other splits unread.
    """
    columns = {ours: str(theirs) for ours, theirs in (columns or {}).items()}
    path = user_path(path).absolute()
    if not os.path.exists(path):  # noqa: PTH110 (Path raises for long names)
        raise UsageError(f"There is no file or folder {path}.")
    label_file = None if labels is None else Path(labels)
    request = Request(path, label_file, columns, only, needs_answers, header, split)
    source = next(filter(None, (kind.read(request) for kind in _PUBLISHED)), None)
    if labels is not None and not (source and dataset_kind(source.annotations.kind).takes_labels):
        takers = " or ".join(kind.title for kind in _PUBLISHED if kind.takes_labels)
        raise UsageError(f"--labels is for {takers}'s test labels, and {path} is not {takers}.")
    source = source or own.read(request)
    headers = [table.header for table in request.tables.values()]
    fitting = {ours for each in headers for ours in mapped_columns(each, columns)}
    for ours in sorted(columns.keys() - {*fitting, *spare_columns}):
        have = f"Its headings: {some(headers[0], 20)}." if headers else "It is no table."
        raise UsageError(f"--column {ours}={columns[ours]} names no heading of {path}. {have}")
    if not request.tables and (header or "=" in (split or "")):
        raise UsageError(f"--header and --split CELL=NAME are for a table, and {path} is none.")
    check_spelling(source.annotations)
    return replace(source, annotations=with_stated_split(source.annotations, split))


def check_spelling(annotations: Annotations) -> None:
    """Refuses a class that one table or split spells in one way, and another only in another."""
    places: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for q in annotations.questions.values():
        for label in () if q.text else q.labels or (q.label,):
            places[label].add((q.origin, q.split))
    spellings: dict[str, str] = {}
    for label, where in places.items():
        other = spellings.setdefault(loose(label), label)
        if where.isdisjoint(places[other]):
            first, second = (" ".join(min(places[name])).strip() for name in (other, label))
            raise UsageError(
                f"The label {other!r} ({first}) is spelled {label!r} elsewhere ({second}), which "
                "would make two classes. Spell them alike, or further apart if they are two."
            )


def with_files(source: Source, videos: str | Path | None) -> Source:
    find_files = dataset_kind(source.annotations.kind).find_files
    if videos is None:
        return source if source.files else find_files(source)
    if source.files:
        raise UsageError(f"{source.videos} holds the media itself, so --videos has no use.")
    if not user_path(videos).is_dir():
        raise UsageError(f"--videos {videos} is not a folder.")
    return files.find_bare_names(find_files(replace(source, videos=user_path(videos).absolute())))
