"""Checks a stage's rows and gathers them into parts."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Absent, Row, is_finite
from reelcache.features.store.layout import is_name
from reelcache.features.store.parts import DTYPES, write_part
from reelcache.features.store.storage import Storage

PART_SECONDS = 60.0
PART_BYTES = 256 * 2**20
PART_ROWS = 50_000
MAX_ARRAYS = 9  # two files each, a manifest and a marker: twenty files

Schema: TypeAlias = list[tuple[str, np.dtype, tuple[int, ...]]]  # with shapes after the first axis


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
            self._rows[key], size = self._checked_copy(result)
            self._bytes += size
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

    def _checked_copy(self, result: Row) -> tuple[Row, int]:
        """A copy, since the caller may reuse its buffer, and a view keeps its whole batch alive."""
        row, schema, size = {}, Schema(), 0
        for name, given in result.items():
            array = row[name] = np.array(given, order="C")
            schema.append((name, array.dtype, array.shape[1:]))
            size += array.nbytes
            if not array.ndim:
                raise BadRowError(f"array {name!r} has no axis")
            if array.dtype.kind == "f" and not is_finite(array):
                raise BadRowError(f"array {name!r} holds values that are not finite")
        if self._schema is None:
            _check_schema(schema)
            self._schema = schema
        elif schema != self._schema:
            raise BadRowError(f"its arrays are {schema}, but the stage's are {self._schema}")
        return row, size


def _check_schema(schema: Schema) -> None:
    if not 0 < len(schema) <= MAX_ARRAYS:
        raise BadRowError(f"a row holds 1 to {MAX_ARRAYS} arrays, not {len(schema)}")
    for name, dtype, inner_shape in schema:
        if not is_name(name):
            raise BadRowError(f"{name!r} cannot name an array: use letters, digits and '_'")
        if str(dtype) not in DTYPES:
            raise BadRowError(f"array {name!r} has type {dtype}, which is not a plain number")
        if 0 in inner_shape:
            raise BadRowError(f"array {name!r} is empty on an axis other than its first")
