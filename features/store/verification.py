"""Reading a whole store to find what is damaged or missing, and marking it for recomputation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.common.hashing import digest_blocks, digest_json
from reelcache.features.common.progress import progress
from reelcache.features.store import tables
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.history import History
from reelcache.features.store.layout import (
    METADATA,
    DamageError,
    group_metadata,
    is_digest,
    stage_folder,
)
from reelcache.features.store.parts import (
    Part,
    list_parts,
    mark_bad,
    marked_keys,
    marker_files,
    read_part,
)
from reelcache.features.store.stage_rows import stage_folders
from reelcache.features.store.storage import Storage
from reelcache.features.store.store import Store


def verify(store: str | Path, *, repair: bool = False) -> dict[str, Any]:
    """Check every byte of a store.

    `damage` lists files, and `items` the dataset rows that are lost through them or are missing.
    With `repair`, lost rows stop counting as cached, so that `extract` computes them again.
    """
    check = _Check(Store.open(store), repair)
    # Snapshots come first: one written later may list rows of parts that we never saw.
    histories = [History(check.storage, name) for name in check.store.datasets]
    check.parts()
    for history in histories:
        check.dataset(history)
    return {
        "ok": not check.items and (repair or not check.damage),
        "damage": check.damage,
        "items": check.items,
        "unfinished": check.unfinished,
        "repaired": repair,
    }


def repair_parts(store: Store, parts: Iterable[Part], keys: set[str]) -> None:
    """As `verify` with `repair`, for just those of the parts that have one of the keys."""
    check = _Check(store, repair=True)
    for part in parts:
        if not keys.isdisjoint(part.keys):
            check.part(part.folder, store.storage.sizes(part.folder))


def lost_keys(storage: Storage, part: Part, path: str) -> set[str]:
    """The keys that are lost with a damaged file: those in bad chunks, or else all of them."""
    layout = part.arrays[path.partition("/")[0]]
    bad_chunks: set[int] = set()
    if path == layout.shard_path:
        chunk = np.empty(layout.chunk_bytes, np.uint8)
        with part.open(storage, layout.name) as shard:
            bad_chunks = {i for i in range(layout.chunk_count) if not shard.is_intact(i, chunk)}
    if not bad_chunks:  # metadata or the shard's index, without which zarr reads no row
        return set(part.keys)
    return {
        key for i, key in enumerate(part.keys) if not bad_chunks.isdisjoint(layout.chunks_of(i))
    }


@dataclass
class _Check:
    store: Store
    repair: bool
    damage: list[dict[str, str]] = field(default_factory=list)
    items: list[dict[str, str]] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    _intact: dict[str, set[str]] = field(default_factory=dict)  # stage folder -> keys

    @property
    def storage(self) -> Storage:
        return self.store.storage

    def parts(self) -> None:
        fingerprints = list(self.store.fingerprints())
        for stage in dict(fingerprints):
            self._group(stage, None)
        listed = {}
        for stage, fingerprint in fingerprints:
            folder = stage_folder(stage, fingerprint)
            listed[folder] = list_parts(self.storage, folder)
            if listed[folder]:
                self._group(folder, fingerprint)
        with progress("Verifying", sum(map(len, listed.values())), "parts", True) as advance:
            for folder, parts in listed.items():
                served: set[str] = set()
                lost: set[str] = set()
                for name, sizes in parts.items():
                    good, bad = self.part(name, sizes)
                    lost |= bad - served  # readers take the lowest name, damaged or not
                    served |= good
                    advance()
                self._intact[folder] = served if self.repair else served - lost

    def dataset(self, history: History) -> None:
        if not history and not any(file.endswith(".damaged") for file in history.sizes):
            self._found(history.folder, "the dataset has no snapshot")
            if self.repair:
                self.storage.remove(history.folder)
            return
        history.check_tables(history.snapshots)
        for names, problem in ((history.damaged, "is damaged"), (history.missing, "is missing")):
            for name in list(names):
                self._found(f"{history.folder}/{name}", f"this snapshot {problem}")
                if self.repair:
                    history.set_aside(name)
        for file in history.sizes:
            name = file.removesuffix(tables.SUFFIX)
            if name != file and is_digest(name) and not history.tables.is_intact(name):
                self._found(f"{history.folder}/{file}", "this table is damaged")
                if self.repair:
                    history.set_aside(file)
        catalog = Catalog(history.resolve(history.heads)[0])
        for stage, record in catalog.version.stages.items():
            if self.repair:
                self.store.add_stage(stage, record)
            any_name = record.origin == "extracted"
            folders = stage_folders(self.storage, stage, record.fingerprint, any_name)
            intact = set().union(*(self._intact.get(folder, ()) for folder in folders))
            lacking = [id for id, key in catalog.keys(stage).items() if key not in intact]
            for id in catalog.expected(stage, lacking) if lacking else ():
                self.items.append({"dataset": history.name, "stage": stage, "id": id})

    def _group(self, folder: str, fingerprint: str | None) -> None:
        path = f"{folder}/{METADATA}"
        try:
            metadata = self.storage.read(path)
            identity = json.loads(metadata)["attributes"] if fingerprint else {}
            is_named_rightly = fingerprint in (None, digest_json(identity))
            intact = is_named_rightly and metadata == group_metadata(identity)
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            intact = False
        if not intact:
            self._found(path, "the stage's description is damaged or missing")

    def part(self, folder: str, sizes: dict[str, int]) -> tuple[set[str], set[str]]:
        """The keys that the part serves rightly, and those that it would offer but has lost."""
        if METADATA not in sizes:
            self.unfinished.append(folder)
            return set(), set()
        part, markers = read_part(self.storage, folder), marker_files(sizes)
        unusable = part.incomplete_files(sizes) if part else [METADATA]
        if not part or unusable:
            # Readers already pass such a part over. The marker only says that this is known.
            if not markers:
                for path in unusable:
                    self._found(f"{folder}/{path}", "the file is damaged, cut short or missing")
                if self.repair:
                    mark_bad(self.storage, folder, set())
            return set(), set()

        marked, lost = marked_keys(self.storage, folder, sizes), set[str]()
        for path, expected in part.files.items():
            try:
                intact = digest_blocks(self.storage.blocks(f"{folder}/{path}")) == expected.digest
                keys = set() if intact else lost_keys(self.storage, part, path)
            except (OSError, DamageError):
                keys = set(part.keys)
            if keys - marked:
                self._found(f"{folder}/{path}", "the file does not match its digest")
            lost |= keys
        if self.repair and lost != marked:  # more is lost, or the files have been restored
            for marker in markers:
                self.storage.remove(f"{folder}/{marker}")
            if lost:
                mark_bad(self.storage, folder, lost)
            marked = lost
        return {*part.keys, *part.absent} - lost - marked, lost - marked

    def _found(self, path: str, problem: str) -> None:
        self.damage.append({"path": path, "problem": problem})
