"""Batches gathered from tables on the device, or read ahead where those do not fit."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array
from reelcache.train.data.columns import Column, Features, media_items, text_items
from reelcache.train.interface import Batch, Input, Shapes, Stages
from reelcache.train.runs.scored import valid_candidates

_CUDA_READERS = 4  # on a CPU, more than one would only take cores from the step
_CUDA_LENGTH_STEP = 8  # few distinct shapes mean few graphs


class _Staged(NamedTuple):
    """A batch as the host prepares it: each input is `table[index]`."""

    ready: dict[str, Tensor]
    indices: dict[str, Tensor]
    tables: dict[str, Tensor]  # this batch's rows of the inputs that stream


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
    ) -> None:
        self.questions = questions
        self.device = device
        self.wait_seconds = 0.0  # that callers have spent waiting for batches
        items = {"media": media_items(questions), "text": text_items(questions)}
        self._columns = {
            name: Column(spec, items[spec.per], features, stages, shapes[name] if shapes else None)
            for name, spec in inputs.items()
        }
        self._tables: dict[str, Tensor] = {}
        self._starts: dict[str, Array] = {}
        self._on_cuda = device.type == "cuda"
        self._valid_NK = valid_candidates(questions)
        self._media = items["media"].positions
        self._answers_N = np.array([-1 if q.answer is None else q.answer for q in questions])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: column.shape for name, column in self._columns.items()}

    @property
    def streamed(self) -> list[str]:
        return [name for name in self._columns if name not in self._tables]

    def keep_on_device(self, budget: float) -> float:
        """Load the inputs that fit in `budget` bytes, smallest first. Returns what is left."""
        for name, column in sorted(self._columns.items(), key=lambda entry: entry[1].nbytes):
            if column.nbytes < budget:
                everything = np.arange(len(column.lengths))
                self._tables[name] = _table(column, everything, self.device)
                self._starts[name] = _starts(column, everything)
                budget -= column.nbytes
        return budget

    def load(self, batch_rows: Iterable[Array], with_answers: bool = False) -> Iterator[Batch]:
        """One batch for each array of question numbers."""
        if self.streamed:
            staged = self._read_ahead(batch_rows, with_answers)
        else:
            staged = (self._stage(rows, with_answers) for rows in batch_rows)
        if self._on_cuda:
            staged = _copy_to_cuda(staged, self.device)
        asked_at = time.perf_counter()
        for ready, indices, streamed in staged:
            tables = self._tables | streamed
            batch = ready | {name: _gather(tables[name], index) for name, index in indices.items()}
            self.wait_seconds += time.perf_counter() - asked_at
            yield batch
            asked_at = time.perf_counter()

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        count = len(self.questions)
        return self.load(np.split(np.arange(count), range(batch_size, count, batch_size)))

    def _read_ahead(self, batch_rows: Iterable[Array], with_answers: bool) -> Iterator[_Staged]:
        readers = _CUDA_READERS if self._on_cuda else 1
        pool = ThreadPoolExecutor(readers)
        ahead: deque[Future[_Staged]] = deque()
        try:
            for rows in batch_rows:
                ahead.append(pool.submit(self._stage, rows, with_answers))
                if len(ahead) > readers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _stage(self, rows: Array, with_answers: bool) -> _Staged:
        ready = {
            "answer": self._answers_N[rows] if with_answers else np.full(len(rows), -1),
            "valid": self._valid_NK[rows],
            "media": self._media[rows],
        }
        indices, tables = {}, {}
        for name, column in self._columns.items():
            positions = column.positions[rows]
            if name in self._tables:
                index = self._starts[name][positions]
            else:
                distinct = np.unique(positions)
                tables[name] = _table(column, distinct, torch.device("cpu"), self._on_cuda)
                index = _starts(column, distinct)[np.searchsorted(distinct, positions)]
            if column.spec.ragged:
                lengths = ready[f"{name}.lengths"] = column.lengths[positions]
                index = self._padded_index(index, lengths)
            indices[name] = index
        return _Staged(self._tensors(ready), self._tensors(indices), tables)

    def _padded_index(self, starts: Array, lengths: Array) -> Array:
        step = _CUDA_LENGTH_STEP if self._on_cuda else 1
        offsets_L = np.arange(-(-max(1, lengths.max()) // step) * step)
        return np.where(offsets_L < lengths[..., None], starts[..., None] + offsets_L, 0)

    def _tensors(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return {name: t.pin_memory() for name, t in tensors.items()} if self._on_cuda else tensors


def _table(column: Column, positions: Array, device: torch.device, pinned: bool = False) -> Tensor:
    """The rows at `positions` end to end, after one entry of zeros that pads ragged rows."""
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    entries = 1 + int(column.lengths[positions].sum())
    table = torch.empty((entries, *column.shape), dtype=dtype, device=device, pin_memory=pinned)
    table[0] = 0
    filled = 1
    for block in column.blocks(positions):
        if device.type == "cpu":
            table.numpy()[filled : filled + len(block)] = block
        else:
            table[filled : filled + len(block)] = torch.tensor(block)
        filled += len(block)
    return table


def _starts(column: Column, positions: Array) -> Array:
    """Where `_table` puts each row."""
    lengths = column.lengths[positions]
    starts: Array = 1 + lengths.cumsum() - lengths
    return starts


def _gather(table: Tensor, index: Tensor) -> Tensor:
    rows = table.index_select(0, index.view(-1)).view(*index.shape, *table.shape[1:])
    if rows.dtype == torch.bool:
        return rows
    return rows.float() if rows.is_floating_point() else rows.long()


def _copy_to_cuda(batches: Iterable[_Staged], device: torch.device) -> Iterator[_Staged]:
    """Copies on a stream of their own, so that they overlap with the step before."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    unfinished: deque[torch.cuda.Event] = deque()
    for staged in batches:
        with torch.cuda.stream(copying):
            parts = [{k: t.to(device, non_blocking=True) for k, t in p.items()} for p in staged]
        computing.wait_stream(copying)
        for part in parts:
            for tensor in part.values():
                tensor.record_stream(computing)
        if staged.tables:  # or the host would run far ahead, and hold memory for every batch
            unfinished.append(computing.record_event())
            if len(unfinished) > _CUDA_READERS:
                unfinished.popleft().synchronize()
        yield _Staged(*parts)
