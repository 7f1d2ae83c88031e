"""One array of one stage of a dataset, read by id."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from reelcache.features.common.errors import AbsentError, Error, NotFoundError, UsageError
from reelcache.features.common.rows import Absent, Array, Failure
from reelcache.features.store.layout import damaged
from reelcache.features.store.stage_rows import StageRows

_REUSED_BYTES = range(2**22, 2**27 + 1)
_spare: deque[Array] = deque(maxlen=2)


def _reused_array(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """As `np.empty`. The memory comes back once the array and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _REUSED_BYTES:
        return np.empty(shape, dtype)
    memory = None
    with suppress(IndexError):
        memory = _spare.pop()
    if memory is None or not size <= len(memory) <= 2 * size:
        memory = np.empty(size, np.uint8)
    # Its base is not an array, so every view of it keeps this very object alive.
    lent = np.frombuffer(memory.data[:size], dtype)
    weakref.finalize(lent, _spare.append, memory)
    return lent.reshape(shape)


_LOST = Failure("its row is missing from the store or damaged")


class Feature:
    """Maps ids to arrays. An id without a row raises; it is never answered with zeros."""

    def __init__(
        self,
        stage: str,
        array: str,
        rows: StageRows,
        keys: Mapping[str, str],
        failures: Mapping[str, str],
    ) -> None:
        self.stage, self.array = stage, array
        self._rows, self._keys, self._failures = rows, keys, failures
        schema = {name: (dtype, inner_shape) for name, dtype, inner_shape in rows.schema or ()}
        self.dtype, self._inner_shape = schema.get(array, (np.dtype("float16"), ()))
        self._step_bytes = math.prod(self._inner_shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<Feature {self.stage}.{self.array}: {len(self):,} × {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, id: str) -> bool:
        return self._keys.get(id) in self._rows.numbers

    def __getitem__(self, id: str) -> Array:
        return self.concatenated([id])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Every row, in the order of `ids`."""
        if self.shape[0] is None and self.ids:
            raise UsageError(
                f"Rows of {self.stage} differ in length, so they do not stack. "
                "`batch(ids)` pads them, and `concatenated(ids)` joins them."
            )
        return np.asarray(self.batch(self.ids), dtype)

    @cached_property
    def ids(self) -> list[str]:
        """The ids that have a row."""
        return [id for id, key in self._keys.items() if key in self._rows.numbers]

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """An item's shape. Its first axis is None if that differs between items."""
        lengths = np.unique(self._lengths)
        return (int(lengths[0]) if len(lengths) == 1 else None, *self._inner_shape)

    @property
    def nbytes(self) -> int:
        return int(self._lengths.sum()) * self._step_bytes

    def lengths(self, ids: Iterable[str]) -> Array:
        """Each item's size on its first axis."""
        return self._locate(ids)[1]

    def batch(self, ids: Iterable[str]) -> Array:
        """The items stacked. Shorter ones are padded with zeros; `lengths` says from where."""
        numbers, lengths = self._locate(ids)
        longest = int(lengths.max()) if numbers else self.shape[0] or 0
        allocate = _reused_array if (lengths == longest).all() else np.zeros
        out = allocate((len(numbers), longest, *self._inner_shape), self.dtype)
        return self._fill(out, numbers, np.arange(len(numbers)) * longest, lengths)

    def concatenated(self, ids: Iterable[str]) -> Array:
        """The items end to end on their first axis."""
        numbers, lengths = self._locate(ids)
        out = _reused_array((int(lengths.sum()), *self._inner_shape), self.dtype)
        return self._fill(out, numbers, lengths.cumsum() - lengths, lengths)

    def gaps(self, ids: Iterable[str]) -> dict[str, Absent | Failure]:
        """Those of the ids that have no row, each with the reason."""
        return {id: self._gap(id) for id in ids if id not in self}

    @cached_property
    def _lengths(self) -> Array:
        """Of every item that has a row."""
        numbers = [n for n in map(self._rows.numbers.get, self._keys.values()) if n is not None]
        return self._rows.lengths(self.array)[numbers]

    def _fill(self, out: Array, numbers: list[int], starts: Array, lengths: Array) -> Array:
        byte_starts, byte_counts = starts * self._step_bytes, lengths * self._step_bytes
        self._rows.read_into(self.array, numbers, out, byte_starts.tolist(), byte_counts.tolist())
        return out

    def _locate(self, ids: Iterable[str]) -> tuple[list[int], Array]:
        """Row numbers and lengths."""
        keys, known, numbers = self._keys, self._rows.numbers, []
        for id in ids:
            try:
                numbers.append(known[keys[id]])
            except KeyError:
                raise self._no_row(id) from None
        return numbers, self._rows.lengths(self.array)[numbers]

    def _gap(self, id: str) -> Absent | Failure:
        if id not in self._keys:
            return Failure(self._failures.get(id, "it has not been extracted"))
        reason = self._rows.absent.get(self._keys[id])
        return _LOST if reason is None else Absent(reason)

    def _no_row(self, id: object) -> Error:
        if not isinstance(id, str):
            return NotFoundError(f"Ids are text: write {str(id)!r}, not {id!r}.")
        gap = self._gap(id)
        problem = f"{id!r} has no {self.stage}: {gap.reason.rstrip('.')}"
        if gap is _LOST:
            return damaged(problem)
        return (AbsentError if isinstance(gap, Absent) else NotFoundError)(f"{problem}.")
