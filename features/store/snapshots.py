"""A snapshot: one immutable file that holds a dataset's annotations and its ids' keys.

The first line is a JSON header, whose digest is the file's name. The tables follow it,
each compressed JSON, so that a listing reads the header alone.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeAlias

from reelcache.features.annotations import Annotations, Kind, Media, Per, Question
from reelcache.features.common.hashing import canonical_json, digest_bytes, digest_json
from reelcache.features.store.layout import damaged, is_digest, is_name
from reelcache.features.store.storage import Storage

Entries: TypeAlias = dict[str, Any]  # by id

# The tables. A stage has two more, named by `StageRecord.keys_table` and `.failures_table`.
MEDIA = "media"  # [box, labels]
PATHS = "paths"
DIGESTS = "digests"  # of the files that an id's rows were computed from, by role
QUESTIONS = "questions"  # [split, text, media, choices, answer, type]
ORIGINS = "origins"

_HEADER_GUESS_BYTES = 2**16


@dataclass(frozen=True)
class StageRecord:
    fingerprint: str
    identity: dict[str, Any]  # what was hashed
    per: Per
    inputs: dict[str, str] = field(default_factory=dict)  # stage -> fingerprint
    recipe: dict[str, Any] = field(default_factory=dict)  # how to build the stage again
    info: dict[str, Any] = field(default_factory=dict)  # facts for readers, such as class names

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{"per" if key == "reads" else key: value for key, value in stored.items()})

    def to_json(self) -> dict[str, Any]:
        return {"reads" if key == "per" else key: value for key, value in asdict(self).items()}

    def keys_table(self, stage: str) -> str:
        return f"keys/{stage}/{self.fingerprint}"

    def failures_table(self, stage: str) -> str:
        return f"failures/{stage}/{self.fingerprint}"


@dataclass
class Contents:
    """What a dataset's name stands for. Tables are read when first used."""

    kind: Kind = "media"
    videos: str = ""
    stages: dict[str, StageRecord] = field(default_factory=dict)
    tables: dict[str, Entries] = field(default_factory=dict)
    stored: "Snapshot | None" = None  # where the tables come from that `tables` lacks

    def table(self, name: str) -> Entries:
        if name not in self.tables:
            self.tables[name] = self.stored.read_table(name) if self.stored else {}
        return self.tables[name]

    def count(self, name: str) -> int:
        if self.stored and name not in self.tables:
            return int(self.stored.tables.get(name, {}).get("count", 0))
        return len(self.table(name))

    def table_names(self) -> list[str]:
        names = [MEDIA, PATHS, DIGESTS, QUESTIONS, ORIGINS]
        for stage, record in self.stages.items():
            names += [record.keys_table(stage), record.failures_table(stage)]
        return names

    def annotations(self) -> Annotations:
        paths, origins = self.table(PATHS), self.table(ORIGINS)
        media = {
            id: Media(id, paths.get(id, ""), tuple(box) if box else None, tuple(labels))
            for id, (box, labels) in self.table(MEDIA).items()
        }
        questions = {
            id: Question(
                id,
                split,
                text,
                tuple(ids),
                tuple(choices),
                answer,
                type,
                origins.get(id, ""),
                *rest,
            )
            for id, (split, text, ids, choices, answer, type, *rest) in self.table(
                QUESTIONS
            ).items()
        }
        return Annotations(self.kind, media, questions)

    @classmethod
    def of(cls, annotations: Annotations) -> Self:
        media, questions = annotations.media.values(), annotations.questions.values()
        tables: dict[str, Entries] = {
            MEDIA: {m.id: [list(m.box) if m.box else None, list(m.labels)] for m in media},
            PATHS: {m.id: m.path for m in media if m.path},
            QUESTIONS: {
                q.id: [
                    q.split,
                    q.text,
                    list(q.media),
                    list(q.choices),
                    q.answer,
                    q.type,
                    *(q[8:] if any(q[8:]) else ()),
                ]
                for q in questions
            },
            ORIGINS: {q.id: q.origin for q in questions if q.origin},
        }
        return cls(annotations.kind, tables=tables)


class Snapshot:
    """A snapshot whose header has been read and checked."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self.path = storage, path
        self.name = path.rpartition("/")[2]
        start = storage.read(path, 0, _HEADER_GUESS_BYTES) if size else b""
        line = (start if b"\n" in start else storage.read(path)).partition(b"\n")
        self._tables_start = len(line[0]) + 1
        if not line[1] or digest_bytes(line[0]) != self.name:
            raise damaged(f"snapshot {path} does not match its name")
        try:
            header = json.loads(line[0])
            self.ancestors = frozenset(header["ancestors"])
            self.tables: dict[str, dict[str, Any]] = header["tables"]
            self._kind, self._videos = header["kind"], header["videos"]
            self._stages = {
                stage["name"]: StageRecord.from_json(stage["record"]) for stage in header["stages"]
            }
            whole = size == self._tables_start + sum(t["size"] for t in self.tables.values())
            # These become paths, and the snapshot's writer may be anyone.
            digests = [*self.ancestors, *(record.fingerprint for record in self._stages.values())]
            plain = all(map(is_name, self._stages)) and all(map(is_digest, digests))
        except (ValueError, TypeError, KeyError, AttributeError):
            whole = plain = False
        if not (whole and plain):
            raise damaged(f"snapshot {path} is cut short or malformed")

    def contents(self) -> Contents:
        return Contents(self._kind, self._videos, dict(self._stages), stored=self)

    def read_table(self, name: str) -> Entries:
        if name not in self.tables:
            return {}
        table: Entries = json.loads(zlib.decompress(self._read_checked(name)))
        return table

    def check(self) -> None:
        for name in self.tables:
            self._read_checked(name)

    def _read_checked(self, name: str) -> bytes:
        entry = self.tables[name]
        try:
            data = self._storage.read(self.path, self._tables_start + entry["start"], entry["size"])
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != entry["digest"]:
            raise damaged(f"table {name!r} of snapshot {self.path} does not match its digest")
        return data


def write_snapshot(
    storage: Storage, folder: str, contents: Contents, ancestors: Iterable[str]
) -> str:
    """Store the contents and return the snapshot's name."""
    blocks, entries, start = [], {}, 0
    for name in contents.table_names():
        if table := contents.table(name):
            blocks.append(zlib.compress(json.dumps(table, separators=(",", ":")).encode(), 1))
            size, digest = len(blocks[-1]), digest_bytes(blocks[-1])
            entries[name] = {"start": start, "size": size, "digest": digest, "count": len(table)}
            start += size
    header = {**describe(contents), "ancestors": sorted(ancestors), "tables": entries}
    name = digest_json(header)
    storage.write(f"{folder}/{name}", [canonical_json(header), b"\n", *blocks])
    return name


def describe(contents: Contents) -> Mapping[str, Any]:
    """All of the contents but the tables, as JSON."""
    stages = [
        {"name": name, "record": record.to_json()} for name, record in contents.stages.items()
    ]
    return {"kind": contents.kind, "videos": contents.videos, "stages": stages}
