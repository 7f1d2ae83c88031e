"""Whether a source is one that a dataset already has, though it was edited or moved."""

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path, PurePath

from reelcache.features.store.records import QUESTIONS, ROLES, Entries, SourceRecord


def find_same(new: SourceRecord, sources: list[SourceRecord], add: bool) -> list[SourceRecord]:
    """The sources whose place `new` takes unasked."""
    if not (new.path or add) and len(sources) == 1:  # Python code that names no source
        return sources
    by_path = [old for old in sources if old.path and old.path == new.path]
    if add:  # next month's file may have been saved over this month's
        by_path = [old for old in by_path if _have_anything_in_common(old, new)]
    return by_path or [old for old in sources if _is_same(old, new, add)]


def source_path(path: Path) -> str:
    """A link to a file keeps its own name: git-annex and DVC repoint it at each edit."""
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _have_anything_in_common(old: SourceRecord, new: SourceRecord) -> bool:
    return bool(_bytes(old) & _bytes(new) or _rows_kept(old, new, _recut(old, new)))


def _is_same(old: SourceRecord, new: SourceRecord, add: bool) -> bool:
    is_still_there = bool(old.path) and os.path.lexists(old.path)
    if new.is_listing and not old.questions:  # its subfolders may now be read as classes
        new = replace(new, tables=new.tables | {QUESTIONS: {}})
    if (add and is_still_there) or bool(old.questions) != bool(new.questions):
        return False
    if old.is_format_1:
        origins = [set(source.origins.values()) or {""} for source in (old, new)]
        same_name = not origins[0].isdisjoint(origins[1])
        if same_name and old.videos == new.videos != "":
            return True
    else:
        same_name = PurePath(old.path).name == PurePath(new.path).name

    old_bytes, new_bytes = _bytes(old), _bytes(new)
    shared = len(old_bytes & new_bytes)
    recut = _recut(old, new)
    kept, total = _rows_kept(old, new, recut), len(old.questions or old.media)
    if kept == total:  # nothing of it is lost
        return True
    # Without a video to go by, only words tell: `000.mp4,cat` stands in many a table.
    has_words = any(entry["text"] for entry in old.questions.values())
    if not (shared or (kept and has_words and not (old_bytes and new_bytes))):
        return False
    if add or not same_name:
        is_moved = not is_still_there and (same_name or not (add or old.is_format_1))
        return is_moved and kept > total / 2
    return not is_still_there or (kept > 0 and shared >= len(recut))


def _recut(old: SourceRecord, new: SourceRecord) -> set[str]:
    both = old.digests.keys() & new.digests.keys()
    return {id for id in both if _content(old.digests[id]) != _content(new.digests[id])}


def _content(files: Entries) -> tuple[str, ...]:
    return tuple(files[role] for role in ROLES if role in files)


def _bytes(source: SourceRecord) -> set[str]:
    return {digest for files in source.digests.values() for digest in _content(files)}


def _rows_kept(old: SourceRecord, new: SourceRecord, recut: set[str]) -> int:
    """How many of the old rows the new source has, on videos of the same bytes or the same name."""

    def rows(source: SourceRecord, by_bytes: bool) -> Counter[Hashable]:
        digests = source.digests if by_bytes else {}
        entries = source.questions.values() or [{"media": [id]} for id in source.media]
        return Counter(
            (
                *(str(entry.get(name)) for name in ("text", "choices", "answer", "label")),
                *(_content(digests.get(id, {})) or id for id in entry["media"]),
            )
            for entry in entries
            if by_bytes or recut.isdisjoint(entry["media"])
        )

    return max((rows(old, by_bytes) & rows(new, by_bytes)).total() for by_bytes in (True, False))
