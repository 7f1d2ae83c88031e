"""A folder of media files. Its folders name their classes, below an optional level of splits."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from reelcache.features.annotations import Annotations, Media, MediaFiles, Question, Source
from reelcache.features.common.documents import plain_text
from reelcache.features.common.errors import UsageError, some
from reelcache.features.datasets.files import is_picture, walk
from reelcache.features.datasets.splitting import SPLIT_NAMES
from reelcache.features.tasks.classification import Classification
from reelcache.features.tasks.features_only import FeaturesOnly
from reelcache.features.tasks.table_files import TABLE_SUFFIXES


def read_folder(root: Path, remarks: Sequence[str] = ()) -> Source:
    """`remarks` say why the folder's tables are not its source."""
    listing = walk(root)
    # Beside videos or sounds, pictures are thumbnails.
    paths = listing.media or sorted(filter(is_picture, listing.others))
    others = sorted(set(listing.others).difference(paths))
    tables = [name for name in others if name.lower().endswith(TABLE_SUFFIXES)]
    hint = f" To use a table, give its path: {root / tables[0]}." if tables else ""
    if not paths:
        nothing = f"{root} holds no media files and no annotations that are known here.{hint}"
        raise UsageError(remarks[0] if remarks else nothing)
    notes = [f"{remark} The folder is read without it." for remark in remarks]
    if others:
        notes.append(f"Not media by their extensions, and skipped: {some(others, 3)}.{hint}")
    if listing.unreadable:
        notes.append(f"These folders cannot be read, and are skipped: {some(listing.unreadable)}.")
    return read_files(root, paths, notes)


def read_files(root: Path, paths: Sequence[str], notes: Sequence[str] = ()) -> Source:
    media, files = {}, {}
    for path in paths:
        # An id must be text, so the bytes of a name that is not UTF-8 are spelled out.
        id = path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")
        if id in media:
            raise UsageError(f"Two files in {root} would both have the id {id}. Rename one.")
        media[id] = Media(id, path)
        files[id] = MediaFiles(root / path)
    annotations, remarks = _classified(media)
    return Source(annotations, files, root, (*notes, *remarks))


def _classified(media: Mapping[str, Media]) -> tuple[Annotations, list[str]]:
    folders = {id: id.split("/")[:-1] for id in media}
    has_splits = all(names and names[0].lower() in SPLIT_NAMES for names in folders.values())
    rows = {}
    for id, names in folders.items():
        split = SPLIT_NAMES[names.pop(0).lower()] if has_splits else ""
        rows[id] = Question(id, split, "", (id,), label=plain_text(names[0]) if names else "")
    classes = sorted({row.label for row in rows.values()} - {""})
    strays = [id for id, row in rows.items() if not row.label and row.split != "test"]
    if len(classes) > 1 and not strays:
        note = f"Its {len(classes):,} folders are taken as classes: {some(classes)}."
        return Annotations(Classification.name, media, rows), [note]
    rows = {id: row._replace(label="") for id, row in rows.items() if has_splits}
    note = f"Its folders are not taken as classes, as these files are in none: {some(strays, 3)}."
    return Annotations(FeaturesOnly.name, media, rows), [note] * (len(classes) > 1)
