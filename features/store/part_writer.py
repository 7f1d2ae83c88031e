"""Checks a stage's rows and gathers them into parts."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Absent, Array, Row
from reelcache.features.store.layout import is_name
from reelcache.features.store.parts import write_part
from reelcache.features.store.shards import DTYPES
from reelcache.features.store.storage import Storage

PART_SECONDS = 60.0
PART_BYTES = 256 * 2**20
PART_ROWS = 50_000
MAX_ARRAYS = 9  # two files each, a manifest and a marker: twenty files

Schema: TypeAlias = list[tuple[str, str, tuple[int, ...]]]  # name, dtype, shape after first axis


class BadRowError(Error):
    """A row that the store refuses. The message says why."""

    exit_status = 1


class PartWriter:
    """Rows are durable once a part fills, a minute passes, or `flush` is called."""

    def __init__(
        self,
        storage: Storage,
        stage_folder: str,
        provenance: Callable[[], Mapping[str, Any]],
        schema: Schema | None = None,
    ) -> None:
        self._storage, self._folder, self._provenance = storage, stage_folder, provenance
        self._schema = schema
        self._rows: dict[str, Row] = {}
        self._absent: dict[str, str] = {}
        self._bytes = 0
        self._started_at = 0.0
        # Writing overlaps with the models, and Ctrl-C cannot land in the middle of it.
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def add(self, key: str, result: Row | Absent) -> None:
        if not (self._rows or self._absent):
            self._started_at = time.monotonic()
        if isinstance(result, Absent):
            self._absent[key] = result.reason
        else:
            # A copy, since the caller may reuse its buffer, and a view keeps its whole batch alive.
            row = {name: np.array(array, order="C") for name, array in result.items()}
            self._check(row)
            self._rows[key] = row
            self._bytes += sum(array.nbytes for array in row.values())
        if (
            self._bytes >= PART_BYTES
            or len(self._rows) + len(self._absent) >= PART_ROWS
            or time.monotonic() - self._started_at >= PART_SECONDS
        ):
            self._start_part()

    def flush(self) -> None:
        self._start_part()
        self._await_part()

    def _await_part(self) -> None:
        if self._writing:
            self._writing.result()

    def _start_part(self) -> None:
        self._await_part()
        if self._rows or self._absent:
            written = datetime.now(UTC).isoformat(timespec="seconds")
            provenance = {**self._provenance(), "written": written}
            self._writing = self._thread.submit(
                write_part, self._storage, self._folder, self._rows, self._absent, provenance
            )
            self._rows, self._absent, self._bytes = {}, {}, 0

    def _check(self, row: Row) -> None:
        schema = [(name, _dtype_name(array), array.shape[1:]) for name, array in row.items()]
        if schema != self._schema:
            if self._schema is not None:
                raise BadRowError(f"its arrays are {schema}, but the stage's are {self._schema}")
            _check_schema(schema)
        for name, array in row.items():
            if array.ndim == 0:
                raise BadRowError(f"array {name!r} has no axis")
            if not _is_finite(array):
                raise BadRowError(f"array {name!r} holds values that are not finite")
        self._schema = schema


_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}


def _dtype_name(array: Array) -> str:
    return _DTYPE_NAMES.get(array.dtype) or array.dtype.str  # dtype.name takes microseconds


def _check_schema(schema: Schema) -> None:
    if not 0 < len(schema) <= MAX_ARRAYS:
        raise BadRowError(f"a row holds 1 to {MAX_ARRAYS} arrays, not {len(schema)}")
    for name, dtype, inner_shape in schema:
        if not is_name(name):
            raise BadRowError(f"{name!r} cannot name an array: use letters, digits and '_'")
        if dtype not in DTYPES:
            raise BadRowError(f"array {name!r} has type {dtype}, which is not a plain number")
        if 0 in inner_shape:
            raise BadRowError(f"array {name!r} is empty on an axis other than its first")


def _is_finite(array: Array) -> bool:
    if array.dtype == np.float16:  # NumPy has no fast float16 loop, so look at the exponent bits
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())
