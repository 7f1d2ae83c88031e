"""A part: an immutable zarr group of rows, whose own zarr.json is its manifest.

A row's place follows from its number, so reading needs neither zarr nor the shard's index.
"""

import json
import math
import secrets
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from reelcache.features.common.errors import StoreError
from reelcache.features.common.hashing import (
    DIGEST_LENGTH,
    canonical_json,
    digest_blocks,
    digest_bytes,
    digest_json,
)
from reelcache.features.common.rows import Array, Row
from reelcache.features.store.layout import METADATA, damaged, group_metadata, is_digest, is_name
from reelcache.features.store.storage import FileDigest, ReadAt, Storage, map_reads

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
CRC_BYTES = 4
_MIN_CHUNK_BYTES = 4096  # below this the checksums and the index would outweigh the data
_RAGGED_CHUNK_ROWS = 16
_READ_BYTES = 2**19  # of small chunks in one call; they stay in the processor's cache


@dataclass(frozen=True)
class ArrayLayout:
    """Items of one shape are stacked. Otherwise they lie end to end, cut at `offsets`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    offsets: list[int] | None

    @classmethod
    def of(cls, name: str, items: Sequence[Array]) -> Self:
        first, lengths = items[0], [len(item) for item in items]
        if min(lengths) == max(lengths) > 0:
            shape, offsets, least_rows = (len(items), *first.shape), None, 1
        else:
            offsets = np.cumsum([0, *lengths]).tolist()
            shape, least_rows = (offsets[-1], *first.shape[1:]), _RAGGED_CHUNK_ROWS
        row_bytes = math.prod(shape[1:]) * first.itemsize
        chunk_rows = min(max(least_rows, _MIN_CHUNK_BYTES // row_bytes), max(shape[0], 1))
        return cls(name, first.dtype.name, shape, chunk_rows, offsets)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        layout = cls(**{**stored, "shape": tuple(stored["shape"])})
        if not (is_name(layout.name) and layout.dtype in DTYPES and layout.chunk_bytes > 0):
            raise ValueError(f"not an array of this format: {layout.name!r}")
        return layout

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def inner_shape(self) -> tuple[int, ...]:
        """An item's shape after its first axis."""
        return self.shape[2:] if self.offsets is None else self.shape[1:]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def chunk_count(self) -> int:
        return -(-self.shape[0] // self.chunk_rows)

    @cached_property
    def shard_path(self) -> str:
        return f"{self.name}/c" + ".0" * len(self.shape)

    def lengths(self) -> Array:
        """Each item's size on its first axis."""
        if self.offsets is None:
            return np.full(self.shape[0], self.shape[1], np.int64)
        return np.diff(np.asarray(self.offsets, np.int64))

    def first_byte(self, item: int) -> int:
        """Where an item starts in the array's data, checksums aside."""
        return (item if self.offsets is None else self.offsets[item]) * self.row_bytes

    def chunks_of(self, item: int) -> range:
        start, end = self.first_byte(item), self.first_byte(item + 1)
        return range(start // self.chunk_bytes, -(-end // self.chunk_bytes) if end > start else 0)


def encode_array(layout: ArrayLayout, items: Sequence[Array]) -> dict[str, list[memoryview]]:
    """The array's files, as blocks by path. An array without rows has no shard."""
    files = {f"{layout.name}/{METADATA}": [memoryview(_zarr_metadata(layout))]}
    if layout.chunk_count:
        files[layout.shard_path] = list(_shard_blocks(layout, items))
    return files


def _shard_blocks(layout: ArrayLayout, items: Sequence[Array]) -> Iterator[memoryview]:
    count, size = layout.chunk_count, layout.chunk_bytes
    starts = np.arange(count) * (size + CRC_BYTES)
    index = np.stack([starts, np.full(count, size + CRC_BYTES)], axis=1).astype("<u8")
    for block in (*_chunks(layout, items), index.reshape(-1).view(np.uint8)):
        yield block.data
        yield memoryview(crc32c(block.data).to_bytes(CRC_BYTES, "little"))


def _chunks(layout: ArrayLayout, items: Sequence[Array]) -> list[Array]:
    """Each chunk's bytes. The last is filled up with zeros."""
    if layout.offsets is None and layout.chunk_rows == 1:  # large rows are chunks as they stand
        return [item.reshape(-1).view(np.uint8) for item in items]
    data = np.zeros((layout.chunk_count, layout.chunk_bytes), np.uint8)
    values = data.reshape(-1)[: layout.shape[0] * layout.row_bytes].view(layout.dtype)
    np.concatenate(items, out=values.reshape(-1, *layout.inner_shape))
    return list(data)


def _zarr_metadata(layout: ArrayLayout) -> bytes:
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    shard_rows = max(layout.chunk_count, 1) * layout.chunk_rows
    sharding = {
        "chunk_shape": [layout.chunk_rows, *layout.shape[1:]],
        "codecs": codecs,
        "index_codecs": codecs,
        "index_location": "end",
    }
    return canonical_json(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": layout.shape,
            "data_type": layout.dtype,
            "fill_value": False if layout.dtype == "bool" else 0,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [shard_rows, *layout.shape[1:]]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
    )


class ShardReader:
    """Reads items from an open shard, checking every chunk that it touches."""

    def __init__(self, layout: ArrayLayout, read_at: ReadAt, path: str) -> None:
        self._layout, self._read_at, self._path = layout, read_at, path
        self._crc = np.empty(CRC_BYTES, np.uint8)
        # Neighbouring items share chunks, so the last one that was cut is kept.
        self._kept: tuple[int, Array] | None = None

    def read_into(self, item: int, out: Array) -> None:
        """Fill `out`, which is bytes of exactly the item's size."""
        size, start = self._layout.chunk_bytes, self._layout.first_byte(item)
        filled, wanted, at_once = 0, len(out), _READ_BYTES // size or 1
        while filled < wanted:
            chunk, skip = divmod(start + filled, size)
            count = min(size - skip, wanted - filled)
            if count == size:
                count *= min((wanted - filled) // size, at_once)
                self._read_chunks(chunk, out[filled : filled + count])
            else:
                if self._kept is None or self._kept[0] != chunk:
                    self._kept = chunk, self._read_chunks(chunk, np.empty(size, np.uint8))
                out[filled : filled + count] = self._kept[1][skip : skip + count]
            filled += count

    def is_intact(self, chunk: int, out: Array) -> bool:
        """Read a chunk into `out`, and say whether it came whole and matches its checksum."""
        stride = len(out) + CRC_BYTES
        complete = self._read_at((out, self._crc), chunk * stride) == stride
        return complete and crc32c(out.data) == int.from_bytes(self._crc.data, "little")

    def _read_chunks(self, first: int, out: Array) -> Array:
        """Small ones are read and checked together, as each call hands over Python's lock."""
        size = self._layout.chunk_bytes
        chunks_NB, stride = out.reshape(-1, size), size + CRC_BYTES
        if (count := len(chunks_NB)) > 1:
            stored = np.empty(count * stride, np.uint8)
            is_whole = self._read_at([stored], first * stride) == len(stored)
            if is_whole and crc32c(stored.data) == _crc_of_intact(size, count):
                chunks_NB[:] = stored.reshape(count, stride)[:, :size]
                return out
        for chunk, chunk_B in enumerate(chunks_NB, first):
            if not self.is_intact(chunk, chunk_B):
                raise damaged(f"chunk {chunk} of {self._path} fails its checksum")
        return out


@cache
def _crc_of_intact(size: int, count: int) -> int:
    """Chunks that are each followed by their own CRC have one CRC together, whatever they hold."""
    zeros = bytes(size)
    return crc32c((zeros + crc32c(zeros).to_bytes(CRC_BYTES, "little")) * count)


ERASED = "it was erased"  # why a key is absent whose row `erase` took
_MARKER_PREFIX = "bad-"
_BLANK_CHECKSUM = "0" * DIGEST_LENGTH
# The checksum sorts first among the attributes, so it always lies at the same bytes.
_CHECKSUM_START = len('{"attributes":{"checksum":"')
_CHECKSUM = slice(_CHECKSUM_START, _CHECKSUM_START + DIGEST_LENGTH)


@dataclass(frozen=True)
class Part:
    folder: str
    keys: list[str]  # of the rows, in order
    absent: dict[str, str]  # key -> reason
    arrays: dict[str, ArrayLayout]  # the main one first
    files: dict[str, FileDigest]
    provenance: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    def incomplete_files(self, sizes: Mapping[str, int]) -> list[str]:
        return [path for path, file in self.files.items() if sizes.get(path) != file.size]

    @contextmanager
    def open(self, storage: Storage, array: str) -> Iterator[ShardReader]:
        layout = self.arrays[array]
        path = f"{self.folder}/{layout.shard_path}"
        try:
            with storage.reader(path, self.files[layout.shard_path]) as read_at:
                yield ShardReader(layout, read_at, path)
        except OSError as error:
            raise damaged(f"{path} cannot be read ({error.strerror or 'missing'})") from None


def write_part(
    storage: Storage,
    stage_folder: str,
    rows: Mapping[str, Row],
    absent: Mapping[str, str],
    provenance: Mapping[str, Any],
    name: str | None = None,
) -> None:
    """Store rows by key under a new name: the data first, and the manifest once that is durable."""
    folder = f"{stage_folder}/{name or secrets.token_hex(8)}"
    layouts, files = [], {}
    try:
        for array in next(iter(rows.values()), {}):
            items = [row[array] for row in rows.values()]
            layouts.append(ArrayLayout.of(array, items))
            for path, blocks in encode_array(layouts[-1], items).items():
                files[path] = _write_file(storage, f"{folder}/{path}", blocks)._asdict()
    except StoreError:
        with suppress(StoreError, OSError):  # on a full disk, give the room back
            storage.remove(folder)
        raise
    contents = {
        "keys": list(rows),
        "absent": absent,
        "arrays": [layout.to_json() for layout in layouts],
        "files": files,
        "provenance": provenance,
    }
    manifest = bytearray(group_metadata({"checksum": _BLANK_CHECKSUM, "part": contents}))
    manifest[_CHECKSUM] = digest_bytes(bytes(manifest)).encode()
    storage.write(f"{folder}/{METADATA}", [bytes(manifest)])


def replace_part(
    storage: Storage, part: Part, dropped: Container[str], absent: Mapping[str, str]
) -> None:
    """Put in its place a part without the `dropped` rows, and with just these keys as absent.

    Killed at any point, it has lost no other row, and doing it again finishes it.
    """
    sizes = storage.sizes(part.folder)
    lost = part.keys if part.incomplete_files(sizes) else marked_keys(storage, part.folder, sizes)
    usable = set(part.keys).difference(lost)
    kept = {key: i for i, key in enumerate(part.keys) if key in usable and key not in dropped}
    rows: dict[str, dict[str, Array]] = {key: {} for key in kept}
    for array, layout in part.arrays.items():
        lengths = layout.lengths()
        for key, item in kept.items():
            rows[key][array] = np.empty((lengths[item], *layout.inner_shape), layout.dtype)
        if kept and layout.chunk_count:
            with part.open(storage, array) as shard:
                for key, item in kept.items():
                    shard.read_into(item, rows[key][array].reshape(-1).view(np.uint8))
    if rows or absent:
        # It sorts where the old name did, which decides between two copies of a row.
        name = part.name[:16] + digest_json([part.name, list(rows), absent])[:8]
        write_part(storage, part.folder.rpartition("/")[0], rows, absent, part.provenance, name)
    for path, file in part.files.items():  # the manifest last, as it tells what they hold
        storage.remove(f"{part.folder}/{path}")
        storage.forget(file)
    storage.remove(part.folder)


def _write_file(storage: Storage, path: str, blocks: list[memoryview]) -> FileDigest:
    with ThreadPoolExecutor(1) as thread:  # hashes while the disk is waited for
        digest = thread.submit(digest_blocks, blocks)
        storage.write(path, blocks)
    return FileDigest(sum(map(len, blocks)), digest.result())


def read_part(storage: Storage, folder: str) -> Part | None:
    """None if the manifest is missing or damaged."""
    try:
        manifest = bytearray(storage.read(f"{folder}/{METADATA}"))
    except FileNotFoundError:
        return None
    checksum, manifest[_CHECKSUM] = manifest[_CHECKSUM], _BLANK_CHECKSUM.encode()
    if digest_bytes(memoryview(manifest)).encode() != checksum:
        return None
    try:
        contents = json.loads(manifest)["attributes"]["part"]
        layouts = [ArrayLayout.from_json(fields) for fields in contents["arrays"]]
        files = {path: FileDigest(**file) for path, file in contents["files"].items()}
        arrays = {layout.name: layout for layout in layouts}
        part = Part(
            folder, contents["keys"], contents["absent"], arrays, files, contents["provenance"]
        )
        # These become paths when the part is copied or cached, and its writer may be anyone.
        paths = {f"{name}/{METADATA}" for name in arrays}
        paths |= {layout.shard_path for layout in layouts if layout.chunk_count}
        plain = files.keys() == paths and all(is_digest(file.digest) for file in files.values())
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return part if plain else None


def list_parts(storage: Storage, stage_folder: str) -> dict[str, dict[str, int]]:
    """Every part folder, finished or not, lowest name first, with its files' sizes."""
    folders: dict[str, dict[str, int]] = {}
    for path, size in sorted(storage.sizes(stage_folder).items()):
        name, _, file = path.partition("/")
        if file and name.isalnum():  # not a file server's own folder, such as @eaDir
            folders.setdefault(f"{stage_folder}/{name}", {})[file] = size
    return folders


def finished_parts(storage: Storage, stage_folder: str) -> dict[str, dict[str, int]]:
    return {n: sizes for n, sizes in list_parts(storage, stage_folder).items() if METADATA in sizes}


def read_parts(storage: Storage, stage_folder: str) -> dict[str, Part | None]:
    """Every part folder with its manifest, if that is there and intact."""
    folders = list(list_parts(storage, stage_folder))
    return dict(zip(folders, map_reads(storage, partial(read_part, storage), folders), strict=True))


def mark_bad(storage: Storage, folder: str, keys: set[str]) -> None:
    """Record that these keys of a part must not be served."""
    marker = canonical_json(sorted(keys))
    storage.write(f"{folder}/{_MARKER_PREFIX}{digest_bytes(marker)}", [marker])


def marker_files(sizes: Mapping[str, int]) -> list[str]:
    return [path for path in sizes if path.startswith(_MARKER_PREFIX)]


def marked_keys(storage: Storage, folder: str, sizes: Mapping[str, int]) -> set[str]:
    """A damaged marker is passed over: the rows that it named still fail their checksums."""
    keys: set[str] = set()
    for path in marker_files(sizes):
        marker = storage.read(f"{folder}/{path}")
        if path == _MARKER_PREFIX + digest_bytes(marker):
            keys.update(json.loads(marker))
    return keys
