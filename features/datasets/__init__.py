"""Reads a dataset as it was published, a folder of media files, or one's own table.

Each published dataset has one file, and only this one lists them.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from reelcache.features.annotations import Kind, Source
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import own
from reelcache.features.datasets.causal_vidqa import CAUSAL_VIDQA
from reelcache.features.datasets.interface import DatasetKind, Request
from reelcache.features.datasets.nextqa import NEXTQA
from reelcache.features.datasets.pacs import PACS
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Task

_PUBLISHED = (PACS, CAUSAL_VIDQA, NEXTQA)
_KINDS = {kind.name: kind for kind in (*_PUBLISHED, *map(DatasetKind, TASKS, TASKS.values()))}


def dataset_kind(kind: Kind) -> DatasetKind:
    if kind not in _KINDS:
        raise UsageError(f"This version knows no dataset of the kind {kind!r}. Upgrade reelcache.")
    return _KINDS[kind]


def task_of(kind: Kind) -> Task:
    return dataset_kind(kind).task


def read_source(
    path: str | Path,
    videos: str | Path | None = None,
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> Source:
    """The annotations at `path`, with the media files found below it or below `videos`."""
    return _with_files(_read(path, labels, columns), videos)


def read_questions(
    path: str | Path,
    labels: str | Path | None = None,
    only: str | None = None,
    *,
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> Source:
    """As `read_source`, without looking for the media files that the questions name.

    With `only`, a large dataset may leave the files of its other splits unread.
    """
    return _read(path, labels, columns, only)


def _read(
    path: str | Path,
    labels: str | Path | None,
    columns: Mapping[str, str] | None,
    only: str | None = None,
) -> Source:
    path = Path(path).absolute()
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    request = Request(path, None if labels is None else Path(labels), columns or {}, only)
    source = next(filter(None, (kind.read(request) for kind in _PUBLISHED)), None)
    if labels is not None and not (source and dataset_kind(source.annotations.kind).takes_labels):
        takers = " or ".join(kind.title for kind in _PUBLISHED if kind.takes_labels)
        raise UsageError(f"--labels is for {takers}'s test labels, and {path} is not {takers}.")
    return source or own.read(request)


def _with_files(source: Source, videos: str | Path | None) -> Source:
    if videos is not None:
        if source.files:
            raise UsageError(f"{source.videos} holds the media itself, so --videos has no use.")
        if not Path(videos).is_dir():
            raise UsageError(f"--videos {videos} is not a folder.")
        source = replace(source, videos=Path(videos).absolute())
    return source if source.files else dataset_kind(source.annotations.kind).find_files(source)
