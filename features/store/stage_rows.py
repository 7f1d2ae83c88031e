"""All that one fingerprint holds: which part serves each key, and the reading of rows."""

import os
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import filterfalse, groupby
from operator import itemgetter
from typing import Self, TypeAlias

import numpy as np

from reelcache.features.common.errors import StoreError
from reelcache.features.common.rows import Absent, Array, Row
from reelcache.features.store.layout import DamageError, damaged, is_name, stage_folder
from reelcache.features.store.legacy import models as legacy
from reelcache.features.store.part_writer import Schema
from reelcache.features.store.parts import Part, finished_parts, marked_keys, read_part
from reelcache.features.store.records import StageRecord
from reelcache.features.store.storage import Storage, map_reads

_BYTES_PER_THREAD = 4 * 2**20
_MAX_THREADS = 8

_Read: TypeAlias = tuple[int, int, int, int]  # a part's index, a row's number, and its bytes' place


def stage_folders(storage: Storage, stage: str, fingerprint: str, any_name: bool) -> list[str]:
    """Where a fingerprint's rows may lie: under the stage's own name, and under every other."""
    others = filter(is_name, storage.children("")) if any_name else ()
    return [stage_folder(name, fingerprint) for name in dict.fromkeys([stage, *others])]


class StageRows:
    """The intact parts as they were when listed. Rows are numbered through all of them."""

    def __init__(
        self,
        storage: Storage,
        folders: list[str],
        pinned: Collection[str] = (),
        is_wrong: Callable[[Part], bool] = lambda part: False,
        is_rough: Callable[[Part], bool] = lambda part: False,
    ) -> None:
        self._storage, self._is_rough = storage, is_rough
        self.parts: list[Part] = []
        self.numbers: dict[str, int] = {}  # key -> row number
        self.absent: dict[str, str] = {}  # key -> reason
        self._first_numbers = [0]
        self._lengths: dict[str, Array] = {}
        listed = ChainMap(*map_reads(storage, partial(finished_parts, storage), folders))
        parts = filter(None, map_reads(storage, partial(read_part, storage), list(listed)))
        preferred = {name[:16] for name in pinned}  # what a part keeps when it is rewritten

        def precedence(part: Part) -> tuple[bool, bool, str]:
            return part.name[:16] not in preferred, legacy.doubt(part) > 0, part.name

        for part in sorted(parts, key=precedence, reverse=True):  # later entries overwrite
            is_usable = part.name[:16] in preferred or not is_wrong(part)
            if is_usable and not part.incomplete_files(listed[part.folder]):
                self._add(part, marked_keys(storage, part.folder, listed[part.folder]))
        schemas = [_schema(part) for part in self.parts if part.keys]
        self.schema: Schema | None = schemas[0] if schemas else None
        if any(schema != self.schema for schema in schemas):
            raise damaged(f"the parts of {folders[0]} hold arrays of different shapes")

    @classmethod
    def of(
        cls, storage: Storage, stage: str, record: StageRecord, pinned: Collection[str] = ()
    ) -> Self:
        """A stage's rows. Imported ones lie under its own name: their fingerprint says little."""
        folders = stage_folders(storage, stage, record.fingerprint, record.origin == "extracted")
        is_wrong, is_rough = partial(legacy.is_wrong, record), partial(legacy.is_rough, record)
        return cls(storage, folders, pinned, is_wrong, is_rough)

    def __contains__(self, key: object) -> bool:
        """Whether the key is cached, as a row or as absent."""
        return key in self.numbers or key in self.absent

    def lacking(self, keys: Iterable[str]) -> set[str]:
        """Those of the keys that are not cached."""
        return set(filterfalse(self.numbers.__contains__, keys)).difference(self.absent)

    def due(self, keys: Collection[str]) -> set[str]:
        """Those of the keys that are not cached, or that an earlier release computed roughly."""
        parts = filter(self._is_rough, self.parts)
        rough = {key for part in parts for key in part.keys if self.serves(part, key)}
        return self.lacking(keys) | rough.intersection(keys if rough else ())

    def require_present(self) -> None:
        """Raise if the folders that were listed have been removed since."""
        for part in {part.folder.rpartition("/")[0]: part for part in self.parts}.values():
            if not self._storage.children(part.folder):
                raise StoreError(f"{part.folder} was removed meanwhile. Run the command again.")

    def serves(self, part: Part, key: str) -> bool:
        """Whether this part's copy of the key is the one that is read."""
        if key not in self.numbers:
            return key in part.absent
        return self.parts[bisect_right(self._first_numbers, self.numbers[key]) - 1] is part

    def lengths(self, array: str) -> Array:
        """Every row's size on its first axis, by row number."""
        if array not in self._lengths:
            by_part = [part.arrays[array].lengths() for part in self.parts if part.keys]
            self._lengths[array] = np.concatenate([np.zeros(0, np.int64), *by_part])
        return self._lengths[array]

    def read(self, key: str) -> Row | Absent:
        if key not in self.numbers:
            return Absent(self.absent[key])
        number, row = self.numbers[key], {}
        for name, dtype, inner_shape in self.schema or ():
            row[name] = np.empty((self.lengths(name)[number], *inner_shape), dtype)
            self.read_into(name, [number], row[name], [0], [row[name].nbytes])
        return row

    def read_into(
        self,
        array: str,
        numbers: Sequence[int],
        out: Array,
        byte_starts: Sequence[int],
        byte_counts: Sequence[int],
    ) -> None:
        """Put each numbered row at its place in the contiguous `out`."""
        out_bytes = out.reshape(-1).view(np.uint8)
        reads = sorted(
            (bisect_right(self._first_numbers, number) - 1, number, start, start + count)
            for number, start, count in zip(numbers, byte_starts, byte_counts, strict=True)
            if count
        )

        def read_some(index: int, in_part: Iterable[_Read]) -> None:
            first = self._first_numbers[index]
            with self.parts[index].open(self._storage, array) as shard:
                for _, number, start, end in in_part:
                    shard.read_into(number - first, out_bytes[start:end])

        def read_share(share: Sequence[_Read]) -> None:
            for index, group in groupby(share, itemgetter(0)):
                part, in_part = self.parts[index], list(group)
                try:
                    read_some(index, in_part)
                except DamageError:  # it may be only the cached copy
                    if not self._storage.forget(part.files[part.arrays[array].shard_path]):
                        raise
                    read_some(index, in_part)

        threads = min(out.nbytes // _BYTES_PER_THREAD, os.cpu_count() or 1, _MAX_THREADS)
        # Threads repay only large rows: small ones spend their time in Python, under its lock.
        if threads < 2 or out.nbytes < len(reads) * 2**17:
            read_share(reads)
            return
        step = max(1, -(-len(reads) // threads))
        with ThreadPoolExecutor(threads - 1) as pool:
            others = pool.map(
                read_share, [reads[i : i + step] for i in range(step, len(reads), step)]
            )
            read_share(reads[:step])
            list(others)

    def _add(self, part: Part, bad: set[str]) -> None:
        first = self._first_numbers[-1]
        numbered = zip(part.keys, range(first, first + len(part.keys)), strict=True)
        self.numbers.update(
            (entry for entry in numbered if entry[0] not in bad) if bad else numbered
        )
        self.absent.update(part.absent)
        self.parts.append(part)
        self._first_numbers.append(first + len(part.keys))


def _schema(part: Part) -> Schema:
    return [(n, np.dtype(layout.dtype), layout.inner_shape) for n, layout in part.arrays.items()]
