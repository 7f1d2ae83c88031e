"""The snapshots that reelcache 0.1 wrote: reading them, and telling 0.1 that it cannot read ours.

Such a file is a JSON header line, whose digest is its name, and then its compressed tables.
"""

import json
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

from reelcache.features.common.hashing import canonical_json, digest_bytes, digest_json
from reelcache.features.common.heap import collector_paused
from reelcache.features.store.layout import check_plain, damaged, ensure_file
from reelcache.features.store.legacy.models import upgraded
from reelcache.features.store.records import (
    MEDIA,
    ORIGINS,
    PATHS,
    QUESTIONS,
    Entries,
    SourceRecord,
    StageRecord,
    Version,
    outdated_ids,
)
from reelcache.features.store.storage import Storage

NAME = "0.1"  # of the one source that held all of a dataset's files
_HEADER_GUESS_BYTES = 2**16
_HINT_TABLES = (PATHS, ORIGINS, "failures/")  # no row depends on these, so they never conflict
# 0.1 refuses a dataset whose heads are of two kinds, and prints the kinds.
_NOTICE_KINDS = ("a newer reelcache wrote this dataset", "upgrade reelcache to read it")


class OldSnapshot:
    """A snapshot whose header has been read and checked."""

    format, copy_of = 1, frozenset[str]()

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self.path = storage, path
        self.name = path.rpartition("/")[2]
        start = storage.read(path, 0, _HEADER_GUESS_BYTES) if size else b""
        line, newline, _ = (start if b"\n" in start else storage.read(path)).partition(b"\n")
        self._tables_start = len(line) + 1
        if not newline or digest_bytes(line) != self.name:
            raise damaged(f"snapshot {path} does not match its name")
        try:
            header = json.loads(line)
            self.parents = frozenset(header["ancestors"])
            self.depth, self.is_notice = len(self.parents), header["kind"] in _NOTICE_KINDS
            self._tables: dict[str, dict[str, Any]] = header["tables"]
            self._kind, self.videos = header["kind"], header["videos"]
            self.stages = {
                s["name"]: upgraded(StageRecord.from_json(s["record"])) for s in header["stages"]
            }
            check_plain(
                self.stages, [*self.parents, *(r.fingerprint for r in self.stages.values())]
            )
            whole = size == self._tables_start + sum(t["size"] for t in self._tables.values())
        except (ValueError, TypeError, KeyError, AttributeError):
            whole = False
        if not whole:
            raise damaged(f"snapshot {path} is cut short or malformed")

    def version(self) -> Version:
        source = SourceRecord(self._kind, videos=self.videos, read=self.read_table)
        return Version([source], dict(self.stages))

    @collector_paused()
    def read_table(self, name: str) -> Entries:
        if name not in self._tables:
            return {}
        table: Entries = json.loads(zlib.decompress(self._read_checked(name)))
        by_name = {MEDIA: _media_entry, QUESTIONS: _question_entry}.get(name)
        return {id: by_name(row) for id, row in table.items()} if by_name else table

    def check(self) -> None:
        for name in self._tables:
            self._read_checked(name)

    def _read_checked(self, name: str) -> bytes:
        entry = self._tables[name]
        try:
            data = self._storage.read(self.path, self._tables_start + entry["start"], entry["size"])
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != entry["digest"]:
            raise damaged(f"table {name!r} of snapshot {self.path} does not match its digest")
        return data


def _entry(names: Sequence[str], required: int, row: Sequence[Any]) -> Entries:
    fields = enumerate(zip(names, row, strict=True))
    return {name: v for at, (name, v) in fields if at < required or v not in (None, "", [])}


_media_entry = partial(_entry, ("box", "labels"), 0)
_question_entry = partial(_entry, ("split", "text", "media", "choices", "answer", "type"), 3)


def write_notices(storage: Storage, folder: str, old_heads: Collection[str]) -> None:
    """Without these, 0.1 would pass over our snapshots and serve an older version."""
    for kind in _NOTICE_KINDS if old_heads else ():
        empty = {"ancestors": [], "stages": [], "tables": {}, "videos": ""}
        header = canonical_json({**empty, "kind": kind, "after": sorted(old_heads)})
        ensure_file(storage, f"{folder}/{digest_bytes(header)}", header + b"\n")


def read_version(
    heads: Sequence[OldSnapshot], snapshots: Mapping[str, OldSnapshot]
) -> tuple[Version, list[str]]:
    """The heads' union as a version with one source, and what they disagree on."""
    version, conflicts = _resolve(heads, snapshots)
    [source] = version.sources
    source.name, source.is_format_1 = NAME, True
    past = (snapshots[n] for head in heads for n in (*head.parents, head.name) if n in snapshots)
    if len({snapshot.videos for snapshot in past}) == 1:
        source.path = source.videos  # where all its tables lay, unless --videos was given
    return version, conflicts


def separate(sources: Sequence[SourceRecord], new: SourceRecord) -> list[SourceRecord]:
    """The sources, with the questions that 0.1 read from files of the new one's names set apart.

    Those are named after the files. They have the new one's path if they lay where it does.
    """
    separated = []
    for old in sources:
        if not old.is_format_1 or new.name == NAME:
            separated.append(old)
            continue
        files, origins = {"", *new.origins.values()}, old.origins
        own = {id for id in old.questions if origins.get(id, "") in files}
        place = str(PurePath(new.path).parent) if own else new.path
        is_here = old.path and os.path.realpath(old.path) in (new.path, place)
        name = new.path if is_here else ", ".join(sorted(files - {""})) if own else ""
        if not name or (old.questions and not own):
            separated.append(old)
            continue
        asked = {id for entry in old.questions.values() for id in entry["media"]}
        unasked = old.media.keys() - asked
        others = unasked - new.media.keys() if own else set()
        separated.append(_some_of(old, own, unasked - others, name=name))
        if others or len(own) < len(old.questions):
            key = digest_json([old.key, name])[:16]
            separated.append(_some_of(old, old.questions.keys() - own, others, key=key, name=NAME))
    return separated


def with_outcomes(source: SourceRecord, other: Version, merged: Version) -> SourceRecord:
    """What one side of a merge has set apart keeps the rows that the other lists for the whole."""
    wholes = [old for old in other.sources if old.is_format_1]
    if not (source.is_format_1 and wholes):
        return source
    filled = replace(source, tables=dict(source.tables))
    filled.take_outcomes([*wholes, source], merged)
    return filled


def split_notes(old: SourceRecord, new: SourceRecord) -> list[str]:
    unsplit = (id for id, entry in new.questions.items() if not entry["split"])
    if not (old.is_format_1 and any(old.questions.get(id, {}).get("split") for id in unsplit)):
        return []
    return [
        "reelcache 0.1 split this table by its file names, and it is now split by the videos' "
        "bytes, so new runs report other questions than old ones. A split column fixes the split."
    ]


def _some_of(old: SourceRecord, ids: set[str], media: set[str], **about: Any) -> SourceRecord:
    questions = {id: entry for id, entry in old.questions.items() if id in ids}
    media = media | {id for entry in questions.values() for id in entry["media"]}
    texts = {id for id in old.ids("text") if id in ids or id.rpartition("/")[0] in ids}
    kept = ids | media | texts

    def read(table: str) -> Entries:
        return {id: value for id, value in old.table(table).items() if id in kept}

    kind = old.kind if questions else "media"
    return replace(old, kind=kind, tables={QUESTIONS: questions}, read=read, **about)


def _resolve(
    heads: Sequence[OldSnapshot], snapshots: Mapping[str, OldSnapshot]
) -> tuple[Version, list[str]]:
    if len(heads) < 2:
        return heads[0].version() if heads else Version([SourceRecord("media")]), []
    common = frozenset.intersection(*(head.parents for head in heads)) & snapshots.keys()
    bases = sorted(set(common).difference(*(snapshots[name].parents for name in common)))
    base, _ = _resolve([snapshots[name] for name in bases], snapshots)
    return _union([head.version() for head in sorted(heads, key=lambda head: head.name)], base)


def _union(heads: Sequence[Version], base: Version) -> tuple[Version, list[str]]:
    """Each head contributes what it changed since the base. What is disputed is left out."""
    sources = [head.sources[0] for head in heads]
    kinds = sorted({source.kind for source in sources} - {"media"})
    conflicts = [f"the kind of dataset ({', '.join(kinds)})"] if len(kinds) > 1 else []
    videos = next((source.videos for source in sources if source.videos), "")
    union = SourceRecord(kinds[0] if kinds else "media", videos=videos)
    merged = Version([union])

    fingerprints = [{n: r.fingerprint for n, r in v.stages.items()} for v in (*heads, base)]
    chosen, disputed = _three_way(fingerprints[:-1], fingerprints[-1])
    conflicts += [f"the settings of stage {stage}" for stage in disputed]
    for stage, record in (item for head in heads for item in head.stages.items()):
        if chosen.get(stage) == record.fingerprint:
            merged.stages.setdefault(stage, record)
    merged.drop_orphaned_stages()

    for name in merged.table_names():
        tables = [source.table(name) for source in sources]
        union.tables[name], disputed = _three_way(tables, base.sources[0].table(name))
        if name.startswith(_HINT_TABLES):
            union.tables[name].update(disputed)
        else:
            conflicts += [f"item {id}" for id in disputed]

    # One head may have added a stage for a video that another has since replaced.
    stale = [(source, outdated_ids(source, union)) for source in sources]
    for stage, record in merged.stages.items():
        name = record.tables(stage).stored
        keys = union.table(name)
        for id in set().union(*(ids[record.per] for _, ids in stale)) & keys.keys():
            vouching = (source for source, ids in stale if id not in ids[record.per])
            if all(source.table(name).get(id) != keys[id] for source in vouching):
                del keys[id]
    return merged, list(dict.fromkeys(conflicts))


def _three_way(heads: Sequence[Entries], base: Entries) -> tuple[Entries, Entries]:
    """The agreed entries, and for each disputed one the first head's value."""
    changes, disputed, removed = Entries(), Entries(), set[str]()
    for head in heads:
        removed |= base.keys() - head.keys()
        for id, value in head.items():
            if value != base.get(id) and changes.setdefault(id, value) != value:
                disputed[id] = changes[id]
    agreed = {id: value for id, value in base.items() if id not in removed} | changes
    return {id: value for id, value in agreed.items() if id not in disputed}, disputed
