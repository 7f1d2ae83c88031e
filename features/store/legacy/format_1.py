"""The snapshots that reelcache 0.1 wrote: reading them, and telling 0.1 that it cannot read ours.

Such a file is a JSON header line, whose digest is its name, and then its compressed tables.
"""

import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.common.heap import collector_paused
from reelcache.features.store.carrying import outdated_ids
from reelcache.features.store.layout import check_plain, damaged, ensure_file
from reelcache.features.store.legacy.models import upgraded
from reelcache.features.store.records import (
    DIGESTS,
    MEDIA,
    ORIGINS,
    PATHS,
    QUESTIONS,
    UNOPENED,
    Entries,
    SourceRecord,
    StageRecord,
    Version,
    past_table,
)
from reelcache.features.store.storage import Storage

_HEADER_GUESS_BYTES = 2**16
_HINT_TABLES = (PATHS, ORIGINS, "failures/")  # no row depends on these, so they never conflict
# 0.1 refuses a dataset whose heads are of two kinds, and prints the kinds.
_NOTICE_KINDS = ("a newer reelcache wrote this dataset", "upgrade reelcache to read it")


class OldSnapshot:
    """A snapshot whose header has been read and checked."""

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
            self._kind, self._videos = header["kind"], header["videos"]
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
        source = SourceRecord(self._kind, videos=self._videos, read=self.read_table)
        return Version([source], dict(self.stages))

    @collector_paused()
    def read_table(self, name: str) -> Entries:
        if name == UNOPENED:
            return dict.fromkeys(self.read_table(DIGESTS), True)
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
    for kind in _NOTICE_KINDS:
        empty = {"ancestors": [], "stages": [], "tables": {}, "videos": ""}
        header = canonical_json({**empty, "kind": kind, "after": sorted(old_heads)})
        ensure_file(storage, f"{folder}/{digest_bytes(header)}", header + b"\n")


def read_version(
    heads: Sequence[OldSnapshot], snapshots: Mapping[str, OldSnapshot]
) -> tuple[Version, list[str]]:
    """The heads' union as a version with one source, and what they disagree on."""
    version, conflicts = _resolve(heads, snapshots)
    names = sorted({name for head in heads for name in (*head.parents, head.name)})
    # Sorted, an earlier snapshot's list is part of a later one's, as a history must be.
    version.sources[0].history, version.sources[0].is_format_1 = names, True
    line = sorted((snapshots[n] for n in names if n in snapshots), key=lambda s: s.depth)
    for stage, record in version.stages.items():
        fingerprints = [s.stages[stage].fingerprint for s in line if stage in s.stages]
        version.histories[stage] = [f for f, _ in groupby([*fingerprints, record.fingerprint])]
    return version, conflicts


def other_files(old: SourceRecord, new: SourceRecord) -> SourceRecord | None:
    """Format 1 kept all its sources as one. This is that one, without what `new` was."""
    origins, questions, media = old.origins, old.questions, old.media
    read_now = {"", *new.origins.values()}
    if not questions:
        return None
    if read_now.isdisjoint(origins.values()):  # the file has been renamed
        read_now.update(origins.values())
    rest = {id: entry for id, entry in questions.items() if origins.get(id, "") not in read_now}
    unasked = media.keys() - {id for entry in questions.values() for id in entry["media"]}
    ids = [id for entry in rest.values() for id in entry["media"]]
    ids += [id for id in media if id in unasked and id not in new.media]
    tables = {
        QUESTIONS: rest,
        ORIGINS: {id: origins[id] for id in rest},
        MEDIA: {id: media.get(id, {}) for id in ids},
    }
    kind = old.kind if rest else "media"
    return replace(old, kind=kind, tables=tables, read=None) if ids else None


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

    for name in (name for name in merged.table_names() if not name.startswith(past_table(""))):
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
