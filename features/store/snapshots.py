"""A snapshot: a small JSON file, named by its digest, that holds one version of a dataset."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.store.layout import check_plain, damaged, ensure_file
from reelcache.features.store.records import Entries, SourceRecord, StageRecord, Version
from reelcache.features.store.storage import Storage
from reelcache.features.store.tables import Table, Tables

FORMAT = 3
SUFFIX = ".snapshot"
SOURCES = "sources"
_ABOUT = ("kind", "name", "path", "videos", "part_of", "is_format_1")


class Snapshot:
    """A snapshot that has been read and checked, though its tables have not."""

    def __init__(self, storage: Storage, path: str, tables: Tables) -> None:
        self.path, self.files = path, tables
        self.name = path.rpartition("/")[2]
        content = storage.read(path)
        if digest_bytes(content) + SUFFIX != self.name:
            raise damaged(f"snapshot {path} does not match its name")
        try:
            header = json.loads(content)
            self.format: int = header["format"]
            if self.format > FORMAT:
                raise UsageError(f"A newer reelcache wrote {path}. Upgrade reelcache.")
            self.parents, self.depth = frozenset(header["parents"]), int(header["depth"])
            self.copy_of = frozenset(header.get("copy_of", ()))
            self.contents: dict[str, Any] = header["contents"]
            self.tables: dict[str, str] = dict(self.contents["tables"])
            self.stages = {n: StageRecord.from_json(r) for n, r in self.contents["stages"]}
            left_out = self.contents.get("left_out", ())
            self.left_out = {name: StageRecord.from_json(record) for name, record in left_out}
            parents = [parent.removesuffix(SUFFIX) for parent in self.parents]
            fingerprints = [record.fingerprint for record in self.stages.values()]
            check_plain(self.stages, [*parents, *fingerprints, *self.tables.values()])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise damaged(f"snapshot {path} is malformed") from None

    def version(self) -> Version:
        sources = [
            SourceRecord(**about, key=key, read=partial(self.read_entries, key))
            for key, about in self.read_table(SOURCES).items()
        ]
        return Version(sources, dict(self.stages), dict(self.left_out), self.contents["call"])

    def read_table(self, name: str) -> Table:
        return self.files.read(self.tables[name]) if name in self.tables else {}

    def check(self) -> None:
        for name in self.tables.values():
            list(self.files.chain(name))

    def read_entries(self, source: str, table: str) -> Entries:
        return self.read_table(table).get(source, {})


def write_tables(version: Version, files: Tables, previous: Mapping[str, str]) -> dict[str, Any]:
    """Store what has changed of the version's tables, and return a snapshot's contents."""
    sources = version.sources
    tables: dict[str, Table] = {
        SOURCES: {s.key: {n: getattr(s, n) for n in _ABOUT} for s in sources}
    }
    for name in version.table_names():
        tables[name] = {s.key: s.table(name) for s in sources if s.table(name)}
    return {
        "stages": [[name, record.to_json()] for name, record in version.stages.items()],
        "left_out": [[name, record.to_json()] for name, record in version.left_out.items()],
        "call": version.call,
        "tables": {n: files.write(table, previous.get(n)) for n, table in tables.items() if table},
    }


def write_snapshot(storage: Storage, folder: str, **fields: Any) -> None:
    header = canonical_json({"format": FORMAT, **fields})
    ensure_file(storage, f"{folder}/{digest_bytes(header)}{SUFFIX}", header)
