"""A dataset's table files. Each holds only what differs from an earlier one.

The nth change of a table builds on change `n & (n - 1)`. So reading takes log n files, and a table
that grows n times is stored about log n times rather than n times.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.common.heap import collector_paused
from reelcache.features.store.layout import DamageError, damaged, ensure_file, is_digest
from reelcache.features.store.records import Entries
from reelcache.features.store.storage import Storage

SUFFIX = ".table"

Table: TypeAlias = Mapping[str, Entries]  # by source
Rows: TypeAlias = list[list[Any]]  # source, id, value


class _File(NamedTuple):
    change: int
    base: str | None
    body: bytes


class Tables:
    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self._files: dict[str, _File] = {}
        self._tables: dict[str, Table] = {}

    @collector_paused()
    def read(self, name: str) -> Table:
        if name not in self._tables:
            table: dict[str, Entries] = {}
            for source, id, value in self._rows(name):
                table.setdefault(source, {})[id] = value
            self._tables[name] = table
        return self._tables[name]

    def chain(self, name: str | None) -> Iterator[str]:
        """The files that a table is read from, its own first. Raises if one is damaged."""
        while name:
            base = self._file(name).base
            yield name
            name = base

    def forget(self) -> None:
        """Free the tables that have been read."""
        self._tables.clear()

    def is_intact(self, name: str) -> bool:
        try:
            return bool(self._file(name))
        except DamageError:
            return False

    def own_rows(self, name: str) -> Rows:
        """The rows that a file does not take from its base."""
        return [row for piece in self._pieces(name) for row in piece.get("rows", ())]

    @collector_paused()
    def write(self, table: Table, previous: str | None) -> str:
        """The name of a file that holds the table, which follows on `previous`."""
        change, base = 0, None
        if previous:
            if _in_order(self.read(previous)) == _in_order(table):
                return previous
            change = self._file(previous).change + 1
            older = (n for n in self.chain(previous) if self._file(n).change <= change & change - 1)
            base = next(older, None)
        rows = [[source, *entry] for source, entries in table.items() for entry in entries.items()]
        pieces = _differences(rows, self._rows(base)) if base else []
        if not any("copy" in piece for piece in pieces):
            change, base, pieces = 0, None, [{"rows": rows}]
        body = zlib.compress(json.dumps(pieces, separators=(",", ":")).encode(), 1)
        content = canonical_json({"base": base, "change": change}) + b"\n" + body
        name = digest_bytes(content)
        ensure_file(self._storage, self.path(name), content)
        return name

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}{SUFFIX}"

    def _rows(self, name: str) -> Rows:
        rows: Rows = []
        for link in reversed(list(self.chain(name))):
            base, rows = rows, []
            for piece in self._pieces(link):
                rows += piece["rows"] if "rows" in piece else base[slice(*piece["copy"])]
        return rows

    def _pieces(self, name: str) -> list[dict[str, Any]]:
        try:
            return list(json.loads(zlib.decompress(self._file(name).body)))
        except (ValueError, TypeError, zlib.error):
            raise damaged(f"table {self.path(name)} is malformed") from None

    def _file(self, name: str) -> _File:
        if name not in self._files:
            try:
                content = self._storage.read(self.path(name))
                line, _, body = content.partition(b"\n")
                file = _File(**json.loads(line), body=body)
                is_intact = digest_bytes(content) == name and is_digest(file.base or name)
            except (FileNotFoundError, ValueError, TypeError):
                is_intact = False
            if not is_intact:
                raise damaged(f"table {self.path(name)} is missing or does not match its name")
            self._files[name] = file
        return self._files[name]


def _in_order(table: Table) -> list[tuple[str, list[str], Entries]]:
    return [(source, list(entries), entries) for source, entries in table.items()]


def _differences(rows: Rows, base: Rows) -> list[dict[str, Any]]:
    """The rows as runs that are copied from the base, and runs that are written out."""
    positions = {(row[0], row[1]): position for position, row in enumerate(base)}
    pieces: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    for row in rows:
        at = positions.get((row[0], row[1]))
        if at is None or base[at] != row:
            if "rows" not in last:
                pieces.append(last := {"rows": []})
            last["rows"].append(row)
        elif "copy" in last and last["copy"][1] == at:
            last["copy"][1] += 1
        else:
            pieces.append(last := {"copy": [at, at + 1]})
    return pieces
