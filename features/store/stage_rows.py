"""All that one fingerprint holds: which part serves each key, and the reading of rows."""

import os
from bisect import bisect_right
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter

import numpy as np

from reelcache.features.common.rows import Absent, Array, Row
from reelcache.features.store.layout import damaged
from reelcache.features.store.part_writer import Schema
from reelcache.features.store.parts import Part, list_parts, marked_keys, read_part
from reelcache.features.store.storage import Storage

_BYTES_PER_THREAD = 4 * 2**20
_MAX_THREADS = 8


class StageRows:
    """The intact parts as they were when listed. Rows are numbered through all of them."""

    def __init__(self, storage: Storage, folder: str, pinned: Collection[str] = ()) -> None:
        self._storage, self._folder = storage, folder
        self.parts: list[Part] = []
        self.numbers: dict[str, int] = {}  # key -> row number
        self.absent: dict[str, str] = {}  # key -> reason
        self._first_numbers = [0]
        self._lengths: dict[str, Array] = {}
        listed = list_parts(storage, folder)
        # Later entries overwrite earlier ones: the lowest name wins, and a pinned part before it.
        preferred = {f"{folder}/{name}" for name in pinned}
        for name in sorted(listed, key=lambda name: (name not in preferred, name), reverse=True):
            part = read_part(storage, name)
            if part and not part.incomplete_files(listed[name]):
                self._add(part, marked_keys(storage, name, listed[name]))
        schemas = [_schema(part) for part in self.parts if part.keys]
        self.schema: Schema | None = schemas[0] if schemas else None
        if any(schema != self.schema for schema in schemas):
            raise damaged(f"the parts of {folder} hold arrays of different shapes")

    def __contains__(self, key: object) -> bool:
        """Whether the key is cached, as a row or as absent."""
        return key in self.numbers or key in self.absent

    def serves(self, part: Part, key: str) -> bool:
        """Whether this part's copy of the key is the one that is read."""
        if key not in self.numbers:
            return key in part.absent
        return self.parts[bisect_right(self._first_numbers, self.numbers[key]) - 1] is part

    def lengths(self, array: str) -> Array:
        """Every row's size on its first axis, by row number."""
        if array not in self._lengths:
            by_part = [part.arrays[array].lengths() for part in self.parts if part.keys]
            self._lengths[array] = np.concatenate(by_part)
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

        def read_share(share: Sequence[tuple[int, int, int, int]]) -> None:
            for index, in_part in groupby(share, itemgetter(0)):
                first = self._first_numbers[index]
                with self.parts[index].open(self._storage, array) as shard:
                    for _, number, start, end in in_part:
                        shard.read_into(number - first, out_bytes[start:end])

        threads = min(out.nbytes // _BYTES_PER_THREAD, os.cpu_count() or 1, _MAX_THREADS)
        # Threads repay only large rows: small ones spend their time in Python, under its lock.
        if threads < 2 or out.nbytes < len(reads) * 2**17:
            read_share(reads)
            return
        step = max(1, -(-len(reads) // threads))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read_share, (reads[i : i + step] for i in range(0, len(reads), step))))

    def _add(self, part: Part, bad: set[str]) -> None:
        first = self._first_numbers[-1]
        numbers = dict(zip(part.keys, range(first, first + len(part.keys)), strict=True))
        for key in bad:
            numbers.pop(key, None)
        self.numbers.update(numbers)
        self.absent.update(part.absent)
        self.parts.append(part)
        self._first_numbers.append(first + len(part.keys))


def _schema(part: Part) -> Schema:
    return [(name, layout.dtype, layout.inner_shape) for name, layout in part.arrays.items()]
