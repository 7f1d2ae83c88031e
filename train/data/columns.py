"""The rows of one `Input` for a list of questions, read from a store or from given rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from reelcache.features.annotations import Question, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.train.interface import Input, Stages

_BLOCK_BYTES = 16 * 2**20  # of stored rows read at once
_MADE_AT_ONCE = 64  # stored rows, which may be far larger than what is made of them


class Stored(Protocol):
    """What is needed of the store's `Feature`."""

    def concatenated(self, ids: Sequence[str], /) -> Array: ...
    def lengths(self, ids: Sequence[str], /) -> Array: ...
    def gaps(self, ids: Iterable[str]) -> Mapping[str, Absent | Failure]: ...


class Features(Protocol):
    def __getitem__(self, name: str, /) -> Stored: ...


class GivenArray:
    """One array of rows that are in no store. Without a name it is the stage's first."""

    def __init__(self, rows: Mapping[str, Row | Absent | Failure], array: str) -> None:
        self._gaps = {id: row for id, row in rows.items() if isinstance(row, Absent | Failure)}
        self._arrays = {
            id: row[array or next(iter(row))]
            for id, row in rows.items()
            if not isinstance(row, Absent | Failure)
        }

    def concatenated(self, ids: Sequence[str]) -> Array:
        return np.concatenate([self._arrays[id] for id in ids])

    def lengths(self, ids: Sequence[str]) -> Array:
        return np.array([len(self._arrays[id]) for id in ids], np.int64)

    def gaps(self, ids: Iterable[str]) -> dict[str, Absent | Failure]:
        unknown = Absent("it was not given")
        return {id: self._gaps.get(id, unknown) for id in ids if id not in self._arrays}


def stage_of(array: str) -> str:
    return array.partition(".")[0]


def mean_vector(_: object, row: Array) -> Array:
    """The mean over all axes but the last."""
    vector_D: Array = row.reshape(-1, row.shape[-1]).mean(0, dtype=np.float32)
    return vector_D


class Items(NamedTuple):
    """The videos, or the texts, of some questions: each once."""

    items: Sequence[str | Text]
    ids: Sequence[str]
    media_ids: Sequence[str]  # of each one's video
    positions: Array  # of each question's items among them, laid out as in a batch


class Column:
    """A row for each item."""

    def __init__(
        self,
        spec: Input,
        items: Items,
        features: Features,
        stages: Stages,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.spec = spec
        self._arrays = [features[name] for name in spec.arrays]
        self._items, own_ids, owners, self.positions = items
        self._ids = [
            own_ids if stages[stage_of(name)].per == spec.per else owners for name in spec.arrays
        ]
        self._first_ids = self._ids[0] if self._ids else own_ids
        self.shape = shape or (1,)  # until a row tells
        self._absent = np.zeros(len(own_ids), bool)
        if spec.may_be_absent and not spec.ragged and not spec.resized:
            self._absent = self._lengths(0, self._first_ids) == 0
        self._made: list[Array] | None = None
        if spec.resized or not spec.arrays:
            starts = range(_MADE_AT_ONCE, len(own_ids), _MADE_AT_ONCE)
            blocks = np.split(np.arange(len(own_ids)), starts)
            self._made = [row for block in blocks for row in self._rows(block)]
        # How many entries of `shape` each row takes.
        self.lengths = np.ones(len(own_ids), np.int64)
        if spec.ragged:
            made = self._made
            self.lengths = np.array([*map(len, made)]) if made else self._lengths(0, own_ids)
        # The longest row, since an absent one does not tell its width.
        longest = (self.lengths * ~self._absent).argmax(0, keepdims=True)
        stored_bytes = sum(rows[0].nbytes for rows in self._stored(longest))
        self._block_rows = max(1, _BLOCK_BYTES // max(1, stored_bytes))
        probe = self._rows(longest)[0]
        self.shape = shape or (probe.shape[1:] if spec.ragged else probe.shape)
        self.dtype = probe.dtype

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum() * np.prod(self.shape)) * self.dtype.itemsize

    def blocks(self, positions: Array) -> Iterator[Array]:
        """The rows in pieces of bounded size: stacked or, if ragged, end to end."""
        positions = positions[self.lengths[positions] > 0]
        for start in range(0, len(positions), self._block_rows):
            block = positions[start : start + self._block_rows]
            ids = [self._first_ids[position] for position in block]
            if self.spec.convert is None and not self._absent[block].any():
                lengths = self._arrays[0].lengths(ids)
                flat = self._arrays[0].concatenated(ids)
            else:
                rows = self._rows(block)
                lengths = np.array([len(row) for row in rows])
                flat = np.concatenate(rows)
            expected = self.lengths[block] if self.spec.ragged else self.shape[0]
            if (lengths != expected).any():
                odd = ids[(lengths != expected).argmax()]
                raise UsageError(
                    f"This model needs every row of {' and '.join(self.spec.arrays)} to have the "
                    f"shape {self.shape}, and that of {odd} differs."
                )
            yield flat.reshape(-1, *self.shape)

    def _rows(self, positions: Array) -> list[Array]:
        if self._made:
            return [self._made[position] for position in positions]
        arrays = self._stored(positions)
        convert = self.spec.convert or (lambda _, row: row)
        return [
            np.full(self.shape, np.nan, np.float32)
            if self._absent[position]
            else convert(self._items[position], *rows)
            for position, *rows in zip(positions, *arrays, strict=True)
        ]

    def _stored(self, positions: Array) -> list[list[Array]]:
        return [self._stored_rows(index, positions) for index in range(len(self._arrays))]

    def _stored_rows(self, index: int, positions: Array) -> list[Array]:
        ids = [self._ids[index][position] for position in positions]
        lengths = self._lengths(index, ids)
        present = [id for id, length in zip(ids, lengths, strict=True) if length]
        flat = self._arrays[index].concatenated(present) if present else np.empty(0, np.float16)
        ends = lengths.cumsum().tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _lengths(self, index: int, ids: Sequence[str]) -> Array:
        stored = self._arrays[index]
        absent = stored.gaps(ids) if self.spec.may_be_absent else {}
        lengths = np.zeros(len(ids), np.int64)
        if present := [id for id in ids if id not in absent]:
            lengths[[id not in absent for id in ids]] = stored.lengths(present)
        return lengths


def media_items(questions: Sequence[Question]) -> Items:
    numbers: dict[str, int] = {}
    positions = np.array(
        [[numbers.setdefault(id, len(numbers)) for id in question.media] for question in questions]
    )
    ids = list(numbers)
    return Items(ids, ids, ids, positions if positions.shape[1] > 1 else positions[:, 0])


def text_items(questions: Sequence[Question]) -> Items:
    groups = [question.texts for question in questions]
    counts = np.array([len(group) for group in groups])
    slots = np.arange(counts.max())
    positions = (counts.cumsum() - counts)[:, None] + np.where(slots < counts[:, None], slots, 0)
    texts = [text for group in groups for text in group]
    return Items(
        texts,
        [text.id for text in texts],
        [q.media[0] for q, group in zip(questions, groups, strict=True) for _ in group],
        positions if questions[0].choices else positions[:, 0],
    )
