"""Reading and writing HDF5 arrays a block of rows at a time."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array

_BLOCK_BYTES = 2**22
_MAX_BLOCK_BYTES = 2**28
_MAX_ROW_BYTES = 2**30
_FACTS = "reelcache"  # the attribute in which an export says what its layout has no place for


def open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)  # shared file systems often refuse locks
    except OSError as error:
        raise UsageError(f"Cannot read {path} as HDF5: {error}. Is the download whole?") from None


def numbers(group: h5py.Group, name: str, *ranks: int) -> h5py.Dataset:
    """A numeric array with one of these numbers of axes."""
    array = group.get(name)
    where = f"{group.file.filename}: {group.name.rstrip('/')}/{name}"
    if not isinstance(array, h5py.Dataset) or array.dtype.kind not in "fiu":
        raise UsageError(f"{where} is not an array of numbers.")
    if array.ndim not in ranks or 0 in array.shape[1:]:
        expected = " or ".join(map(str, ranks))
        raise UsageError(f"{where} has shape {array.shape}; this layout has {expected} axes.")
    if _row_bytes(array) > _MAX_ROW_BYTES:
        raise UsageError(f"{where} has rows of over 1 GB each, which is the limit.")
    return array


def read_names(file: h5py.File, name: str, count: int) -> list[str]:
    """One id for each of `count` rows, whether they are stored as integers or as text."""
    array = file[name]
    if not isinstance(array, h5py.Dataset) or array.shape not in ((count,), (count, 1)):
        raise UsageError(
            f"{file.filename}: {name} must hold one id for each of its {count:,} rows."
        )
    values = np.ravel(read(array))
    if array.dtype.kind == "f":
        if not (np.abs(values) < 2 ** (np.finfo(array.dtype).nmant + 1)).all():
            raise UsageError(f"{file.filename}: its ids are {array.dtype}, which has rounded them.")
        values = values.astype(np.int64)
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.tolist()
    ]


def read(array: h5py.Dataset, rows: Any = ()) -> Array:
    try:
        values: Array = array[rows]
    except OSError as error:
        raise UsageError(f"{array.file.filename} is damaged in {array.name}: {error}.") from None
    return values


def read_rows(array: h5py.Dataset, rows: Sequence[int]) -> Iterator[Array]:
    """These ascending rows. A compressed chunk that spans several is unpacked once."""
    step = max(1, _BLOCK_BYTES // _row_bytes(array))
    if array.chunks:
        whole_chunks = math.ceil(step / array.chunks[0]) * array.chunks[0]
        step = max(1, min(whole_chunks, _MAX_BLOCK_BYTES // _row_bytes(array)))
    start, block = 0, np.empty(0)
    for row in rows:
        if row >= start + len(block):
            start, block = row, read(array, slice(row, (row // step + 1) * step))
        yield block[row - start]


def _row_bytes(array: h5py.Dataset) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def create_file(path: Path, facts: Mapping[str, Any]) -> h5py.File:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = h5py.File(path, "w-", locking=False)
    file.attrs[_FACTS] = json.dumps(facts)
    return file


def read_facts(file: h5py.File, key: str) -> dict[str, Any]:
    """What `create_file` noted under `key`; nothing for anyone else's file."""
    try:
        return dict(json.loads(file.attrs[_FACTS])[key])
    except (KeyError, TypeError, ValueError):
        return {}
