"""Batches of a model's inputs: gathered on the device, or read ahead where they do not fit."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Question, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.tasks.interface import Task
from reelcache.train.interface import Batch, Input, Network, Shapes, Stages
from reelcache.train.scored import valid_candidates

_BLOCK_BYTES = 16 * 2**20  # of stored rows read at once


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
        self._block_rows = max(1, _BLOCK_BYTES // max(1, self._largest_stored_bytes()))
        self._made: list[Array] | None = None
        if spec.resized or not spec.arrays:
            starts = range(self._block_rows, len(own_ids), self._block_rows)
            blocks = np.split(np.arange(len(own_ids)), starts)
            self._made = [row for block in blocks for row in self._rows(block)]
        # How many entries of `shape` each row takes.
        self.lengths = np.ones(len(own_ids), np.int64)
        if spec.ragged:
            made = self._made
            self.lengths = np.array([*map(len, made)]) if made else self._lengths(0, own_ids)
        # The longest row, since an absent one does not tell its width.
        longest = (self.lengths * ~self._absent).argmax(0, keepdims=True)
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

    def _largest_stored_bytes(self) -> int:
        """A stored row may follow the video's length, and be far larger than what is made of it."""
        if not self._arrays:
            return 0
        largest = self._lengths(0, self._first_ids).argmax(0, keepdims=True)
        return sum(rows[0].nbytes for rows in self._stored(largest))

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


_CUDA_READERS = 4  # on a CPU, more than one would only take cores from the step
_ROWS = "question numbers"

Gather: TypeAlias = Callable[[Batch], Batch]


class _Table(NamedTuple):
    """An input's rows end to end, and where those of each question lie."""

    entries: Tensor
    starts: Tensor
    lengths: Tensor


class Batches:
    """A list of questions with their features."""

    def __init__(
        self,
        questions: Sequence[Question],
        inputs: Mapping[str, Input],
        features: Features,
        stages: Stages,
        device: torch.device,
        shapes: Shapes | None = None,
        classes: Sequence[str] = (),
        task: Task = Network.task,
    ) -> None:
        self.questions, self.classes = questions, classes
        self.device = device
        self.wait_seconds = 0.0  # that callers have spent waiting for batches
        items = {"media": media_items(questions), "text": text_items(questions)}
        self._columns = {
            name: Column(spec, items[spec.per], features, stages, shapes[name] if shapes else None)
            for name, spec in inputs.items()
        }
        self._tables: dict[str, _Table] = {}
        # Weak, since each refers back here, and a cycle would keep the tables after their use.
        self._gathers: WeakValueDictionary[Hashable, Gather] = WeakValueDictionary()
        self._on_cuda = device.type == "cuda"
        self.targets = task.targets(questions, classes)
        self._answers_N = torch.tensor(self.targets, device=device)
        valid_NK = np.ones((1, len(classes)), bool) if classes else valid_candidates(questions)
        self._valid_NK = torch.tensor(valid_NK, device=device).expand(len(questions), -1)
        self._media = torch.tensor(items["media"].positions, device=device)
        self._longest_N = {
            name: column.lengths[column.positions].reshape(len(questions), -1).max(1)
            for name, column in self._columns.items()
            if column.spec.ragged
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: column.shape for name, column in self._columns.items()}
        return shapes | ({"classes": (len(self.classes),)} if self.classes else {})

    @property
    def streamed(self) -> list[str]:
        return [name for name in self._columns if name not in self._tables]

    def describe_longest(self) -> str:
        """A batch is padded to its longest row, so one row can be what exhausts the memory."""
        return "".join(
            f"The {name} of {self.questions[longest_N.argmax()].id} is {longest_N.max():,} long, "
            f"where {np.median(longest_N):,.0f} is usual: shorten it. "
            for name, longest_N in self._longest_N.items()
            if longest_N.max() > 10 * max(1, np.median(longest_N))
        )

    def keep_on_device(self, budget: float) -> float:
        """Load the inputs that fit in `budget` bytes, smallest first. Returns what is left."""
        for name, column in sorted(self._columns.items(), key=lambda entry: entry[1].nbytes):
            if column.nbytes < budget:
                self._tables[name] = _table(column, column.positions, self.device)
                budget -= column.nbytes
        return budget

    def load(self, batch_rows: Sequence[Array], with_answers: bool = False) -> Iterator[Batch]:
        """One batch for each array of question numbers."""
        return (gather(parts) for parts, gather in self.draw(batch_rows, with_answers))

    def in_order(self, batch_size: int, rows_N: Array | None = None) -> Iterator[Batch]:
        """Of all questions, or of those with these numbers."""
        rows_N = np.arange(len(self.questions)) if rows_N is None else rows_N
        return self.load(np.split(rows_N, range(batch_size, len(rows_N), batch_size)))

    def draw(
        self, batch_rows: Sequence[Array], with_answers: bool, length_step: int = 1
    ) -> Iterator[tuple[Batch, Gather]]:
        """Each batch as `gather(parts)`, which is work for the device alone.

        All question numbers go there at once. Ragged inputs are padded to a multiple of
        `length_step`, and batches that are padded alike share one `gather`.
        """
        asked_at = time.perf_counter()
        order_N, sizes = np.concatenate(batch_rows), [len(rows) for rows in batch_rows]
        firsts = np.cumsum(sizes) - sizes
        padded = {}
        for name, longest_N in self._longest_N.items():
            longest = np.maximum.reduceat(longest_N[order_N], firsts).clip(min=1)
            padded[name] = (-(-longest // length_step) * length_step).tolist()
        streams = self._read_ahead(batch_rows) if self.streamed else repeat({})
        if self.streamed and self._on_cuda:
            streams = _copy_to_cuda(streams, self.device)
        for number, rows_B in enumerate(torch.tensor(order_N, device=self.device).split(sizes)):
            widths = {name: lengths[number] for name, lengths in padded.items()}
            parts = {_ROWS: rows_B}
            for name, table in next(streams).items():
                parts |= _take(name, *table, widths.get(name))
            key = (with_answers, *widths.values())
            gather = self._gathers.setdefault(key, partial(self._gather, widths, with_answers))
            self.wait_seconds += time.perf_counter() - asked_at
            yield parts, gather
            asked_at = time.perf_counter()

    def _gather(self, widths: Mapping[str, int], with_answers: bool, parts: Batch) -> Batch:
        batch = dict(parts)
        rows_B = batch.pop(_ROWS)
        batch["answer"] = self._answers_N[rows_B] if with_answers else torch.full_like(rows_B, -1)
        batch |= {"valid": self._valid_NK[rows_B], "media": self._media[rows_B]}
        for name, (entries, starts, lengths) in self._tables.items():
            lengths = lengths[rows_B] if name in widths else lengths
            batch |= _take(name, entries, starts[rows_B], lengths, widths.get(name))
        return batch

    def _read_ahead(self, batch_rows: Iterable[Array]) -> Iterator[dict[str, _Table]]:
        readers = _CUDA_READERS if self._on_cuda else 1
        pool = ThreadPoolExecutor(readers)
        ahead: deque[Future[dict[str, _Table]]] = deque()
        try:
            for rows in batch_rows:
                ahead.append(pool.submit(self._read, rows))
                if len(ahead) > readers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, rows: Array) -> dict[str, _Table]:
        columns, host = {name: self._columns[name] for name in self.streamed}, torch.device("cpu")
        return {n: _table(c, c.positions[rows], host, self._on_cuda) for n, c in columns.items()}


def _table(column: Column, positions: Array, device: torch.device, pinned: bool = False) -> _Table:
    """The rows at `positions`, each once, after one entry of zeros that pads ragged rows."""
    distinct = np.unique(positions)
    lengths = column.lengths[distinct]
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    shape = (1 + int(lengths.sum()), *column.shape)
    entries = torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned)
    entries[0] = 0
    filled = 1
    for block in column.blocks(distinct):
        if device.type == "cpu":  # without a second copy
            entries.numpy()[filled : filled + len(block)] = block
        else:
            entries[filled : filled + len(block)] = torch.tensor(block)
        filled += len(block)
    places = np.searchsorted(distinct, positions)
    index = torch.tensor(np.stack([1 + lengths.cumsum() - lengths, lengths])[:, places])
    return _Table(entries, *(index.pin_memory() if pinned else index.to(device)))


def _take(
    name: str, entries: Tensor, starts: Tensor, lengths: Tensor, width: int | None
) -> dict[str, Tensor]:
    """An input's tensors in a batch. A ragged one is padded to `width`."""
    index, taken = starts, {}
    if width is not None:
        offsets_L = torch.arange(width, device=starts.device)
        index = (starts[..., None] + offsets_L) * (offsets_L < lengths[..., None])
        taken[f"{name}.lengths"] = lengths
    rows = entries.index_select(0, index.flatten()).view(*index.shape, *entries.shape[1:])
    if rows.dtype != torch.bool:
        rows = rows.float() if rows.is_floating_point() else rows.long()
    return {name: rows, **taken}


def _copy_to_cuda(
    batches: Iterable[dict[str, _Table]], device: torch.device
) -> Iterator[dict[str, _Table]]:
    """Copies on a stream of their own, so that they overlap with the step before."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    unfinished: deque[torch.cuda.Event] = deque()
    for tables in batches:
        with torch.cuda.stream(copying):
            copies = {
                name: _Table(*(tensor.to(device, non_blocking=True) for tensor in table))
                for name, table in tables.items()
            }
        computing.wait_stream(copying)
        for tensor in chain(*copies.values()):
            tensor.record_stream(computing)
        unfinished.append(computing.record_event())
        if len(unfinished) > _CUDA_READERS:  # or the host would run far ahead, holding every batch
            unfinished.popleft().synchronize()
        yield copies
