"""A folder of media files. Its folders name their classes, below an optional level of splits."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from reelcache.features.annotations import Annotations, Media, MediaFiles, Question, Source
from reelcache.features.common.documents import plain_text
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import (
    RATE_FILE,
    SUBTITLE_EXTENSIONS,
    extension,
    frame_files,
    is_picture,
    is_timed,
)
from reelcache.features.datasets.files import Listing
from reelcache.features.datasets.splitting import SPLIT_NAMES, folder_split, recording_of
from reelcache.features.tables.files import TABLE_SUFFIXES
from reelcache.features.tasks.builtin import Classification, FeaturesOnly


def read_folder(root: Path, listing: Listing, remarks: Sequence[str] = ()) -> Source:
    """`remarks` say why the folder's tables are not its source."""
    pictures = sorted(filter(is_picture, listing.others))
    timed = {_folder(path) for path in pictures} - {_folder(path) for path in listing.media}
    timed = {folder for folder in timed if is_timed(frame_files(root / folder))}
    if timed == {""} and not listing.media and root.name:  # it is itself one video
        return read_files(root.parent, [root.name])
    # Beside videos or sounds, pictures are thumbnails.
    paths = sorted([*listing.media, *timed - {""}]) or pictures
    used = {*paths, *(path for path in pictures if _folder(path) in timed - {""})}
    others = sorted(path for path in listing.others if path not in used and RATE_FILE not in path)
    others = [path for path in others if extension(path) not in SUBTITLE_EXTENSIONS]
    tables = [name for name in others if name.lower().endswith(TABLE_SUFFIXES)]
    hint = (
        f" To use a table ({some(tables, 9)}), give its path: {root / tables[0]}." if tables else ""
    )
    if not paths:
        nothing = f"{root} holds no media files and no annotations that are known here.{hint}"
        raise UsageError(remarks[0] if remarks else nothing)
    notes = [f"{remark} The folder is read without it." for remark in remarks]
    if others:
        notes.append(f"Not media by their extensions, and skipped: {some(others, 3)}.{hint}")
    if listing.unreadable:
        notes.append(f"These folders cannot be read, and are skipped: {some(listing.unreadable)}.")
    return read_files(root, paths, notes)


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def read_files(root: Path, paths: Sequence[str], notes: Sequence[str] = ()) -> Source:
    media, files = {}, {}
    for path in paths:
        # An id must be text, so the bytes of a name that is not UTF-8 are spelled out.
        id = path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")
        if id in media:
            raise UsageError(f"Two files in {root} would both have the id {id}. Rename one.")
        media[id] = Media(id, path)
        files[id] = MediaFiles(root / path)
    annotations, remarks = _classified(root, media)
    return Source(annotations, files, root, (*notes, *remarks))


def _classified(root: Path, media: Mapping[str, Media]) -> tuple[Annotations, list[str]]:
    """A file outside the folders of splits or classes gets no row, and changes no other's."""
    folders = {id: id.split("/")[:-1] for id in media}
    tops = {id: SPLIT_NAMES.get(names[0].lower(), "") for id, names in folders.items() if names}
    has_splits = all(tops.values()) or _are_splits(tops.values())
    if has_splits:
        splits = {id: top for id, top in tops.items() if top}
    else:
        splits = dict.fromkeys(tops, folder_split(root))
    folders = {id: folders[id][has_splits:] for id in splits}
    labels = {id: plain_text(names[0]) for id, names in folders.items() if names}
    classes, notes = sorted(set(labels.values())), []
    if len(classes) > 1:
        kind, groups = Classification.name, _frame_groups(folders)
        rows = {
            id: Question(
                id,
                split,
                "",
                (id,),
                group=groups.get(id) or recording_of(id),
                label=labels.get(id, ""),
            )
            for id, split in splits.items()
            if id in labels or split == "test"
        }
        notes.append(f"Its {len(classes):,} folders are taken as classes: {some(classes)}.")
        if groups:
            notes.append(
                "Each picture is an item, and those of one folder stay in one split. To take each "
                f"folder as one video, write its frames a second in {root / RATE_FILE}."
            )
    else:
        kind = FeaturesOnly.name
        rows = {id: Question(id, split, "", (id,)) for id, split in splits.items() if has_splits}
    if rows and (strays := [id for id in media if id not in rows]):
        notes.append(
            f"In no folder of a class or split, so neither trained on nor scored "
            f"({len(strays):,}): {some(strays, 3)}."
        )
    return Annotations(kind, media, rows), notes


def _are_splits(splits: Iterable[str]) -> bool:
    """Alone, `train` may well be a class of vehicles, and `test` someone's trial."""
    return len(set(splits) - {""}) > 1


def _frame_groups(folders: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Where a class has several folders of pictures, each may hold the frames of one video."""
    below = {id: names for id, names in folders.items() if len(names) > 1 and is_picture(id)}
    counts = Counter(names[0] for names in set(map(tuple, below.values())))
    return {id: _folder(id) for id, names in below.items() if counts[names[0]] > 1}
