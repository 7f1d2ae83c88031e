"""Reads a dataset as it was published, a folder of media files, or one's own questions."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from reelcache.features.annotations import Source
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import causal_vidqa, files, nextqa, own, pacs
from reelcache.features.datasets.table import NoHeaderError, Table, read_table

_SPLIT_FILES = {"train.csv", "val.csv", "valid.csv", "validation.csv", "test.csv"}


def read_source(
    path: str | Path, videos: str | Path | None = None, labels: str | Path | None = None
) -> Source:
    """The annotations at `path`, with the media files found below it or below `videos`."""
    source = read_questions(path, labels)
    kind = source.annotations.kind
    if videos is not None:
        if kind == "media":
            raise UsageError(f"{path} holds media and no questions, so --videos has no use.")
        if not Path(videos).is_dir():
            raise UsageError(f"--videos {videos} is not a folder.")
        source = replace(source, videos=Path(videos).absolute())
    if kind == "media":
        return source
    if kind == "pacs":
        return pacs.find_files(source)
    if kind in ("nextqa", "causal-vidqa"):
        return files.find_by_id(source)
    return files.find_by_path(source)


def read_questions(
    path: str | Path, labels: str | Path | None = None, only: str | None = None
) -> Source:
    """As `read_source`, without looking for the media files that the questions name.

    With `only`, the two large datasets leave the files of their other splits unread.
    """
    path = Path(path).absolute()
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    if folder := pacs.annotation_folder(path):
        return pacs.read(folder, None if labels is None else Path(labels))
    if labels is not None:
        raise UsageError(f"--labels is for PACS's test labels, and {path} is not a PACS folder.")
    if not path.is_dir():
        if files.is_media(path.name):
            return files.read_media_file(path)
        return _read_tables([read_table(path)], path.parent, named_splits=False)
    if folder := causal_vidqa.annotation_folder(path):
        return causal_vidqa.read(folder, path, only)
    with suppress(NoHeaderError):
        tables = [read_table(file) for file in _split_files(path) if file.stem == only]
        if tables and nextqa.recognises(tables[0]):
            return nextqa.read(tables, path)
    return _read_folder(path)


def _read_folder(root: Path) -> Source:
    tables, refusals = [], []
    for file in _split_files(root):
        try:
            tables.append(read_table(file))
        except NoHeaderError as refusal:
            refusals.append(refusal)
    if not tables:  # a media folder may well carry a train.csv of class labels
        return files.read_media_folder(root, remarks=tuple(map(str, refusals)))
    if refusals:
        raise refusals[0]
    return _read_tables(tables, root, named_splits=True)


def _split_files(root: Path) -> list[Path]:
    for folder in (root, root / "nextqa", root / "dataset" / "nextqa"):
        if found := [folder / name for name in files.names(folder) if name.lower() in _SPLIT_FILES]:
            return sorted(found, key=lambda file: (file.stem.lower() == "test", file.name.lower()))
    return []


def _read_tables(tables: list[Table], root: Path, named_splits: bool) -> Source:
    if all(map(nextqa.recognises, tables)):
        return nextqa.read(tables, root)
    return own.read(tables, root, named_splits)
