"""Batches gathered from tables on the device, or read ahead where those do not fit."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array
from reelcache.train.data.columns import Column, Features, media_items, text_items
from reelcache.train.interface import Batch, Input, Shapes, Stages
from reelcache.train.runs.scored import valid_candidates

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
        self._gathers: dict[Hashable, Gather] = {}
        self._on_cuda = device.type == "cuda"
        answers = [-1 if question.answer is None else question.answer for question in questions]
        self._answers_N = torch.tensor(answers, device=device)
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
            if key not in self._gathers:
                self._gathers[key] = partial(self._gather, widths, with_answers)
            self.wait_seconds += time.perf_counter() - asked_at
            yield parts, self._gathers[key]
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
