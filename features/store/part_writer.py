"""Checks a stage's rows and gathers them into parts."""

import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from reelcache import __version__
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
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()  # against the timer
        # Writing overlaps with the models, and Ctrl-C cannot land in the middle of it.
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def add(self, key: str, result: Row | Absent) -> None:
        with self._lock:
            if isinstance(result, Absent):
                self._absent[key] = result.reason
            else:
                self._rows[key], size = self._checked_copy(result)
                self._bytes += size
            if self._bytes >= PART_BYTES or len(self._rows) + len(self._absent) >= PART_ROWS:
                self._start_part()
            elif not self._timer:
                self._timer = threading.Timer(PART_SECONDS, self._time_is_up, [weakref.ref(self)])
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            self._start_part()
            self._await_part()

    @staticmethod
    def _time_is_up(reference: "weakref.ref[PartWriter]") -> None:
        if writer := reference():  # one that was given up writes no more
            with writer._lock, suppress(Exception):  # the next part, or `flush`, raises it again
                writer._start_part()

    def _await_part(self) -> None:
        if self._writing:
            self._writing.result()

    def _start_part(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._await_part()
        if self._rows or self._absent:
            provenance = self._provenance()
            if "written" not in provenance:  # copied rows keep what their first part said
                written = datetime.now(UTC).isoformat(timespec="seconds")
                provenance = {**provenance, "reelcache": __version__, "written": written}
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
