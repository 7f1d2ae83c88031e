"""What an extractor's `load` gets: it puts networks on the device, and calls them on batches."""

import math
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from reelcache.extract.engine.device import Transfers, habits_of
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.engine.speedups import (
    COMPILING,
    FUSING,
    HALVES,
    FastNetwork,
    Tensors,
    is_finite,
)
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array

Outputs: TypeAlias = dict[str, Array]
Stack: TypeAlias = Array | Tensor
Picks: TypeAlias = Mapping[str, Sequence[Sequence[int]]]  # by output and stack, ascending rows

_PROBE_ROWS = 8


@dataclass
class _Group:
    """Stacks whose rows have one shape, end to end."""

    members: list[int] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])
    picked: dict[str, list[int]] = field(default_factory=dict)  # by output, the rows to keep

    def add(self, member: int, stack: Stack, picks: Picks) -> None:
        for name, rows in picks.items():
            self.picked.setdefault(name, []).extend(self.starts[-1] + row for row in rows[member])
        self.members.append(member)
        self.stacks.append(stack)
        self.starts.append(self.starts[-1] + stack.shape[0])

    def pieces(self, rows: range) -> list[Stack]:
        touched = range(
            bisect_right(self.starts, rows.start) - 1, bisect_left(self.starts, rows.stop)
        )
        return [
            self.stacks[n][max(rows.start - self.starts[n], 0) : rows.stop - self.starts[n]]
            for n in touched
        ]

    def bounds(self, name: str) -> list[int]:
        """Where each stack's rows of an output begin."""
        if name not in self.picked:
            return self.starts
        return [bisect_left(self.picked[name], start) for start in self.starts]


class Runner:
    def __init__(
        self,
        fast: FastNetwork,
        transfers: Transfers,
        speedups: Mapping[str, int],  # each, and the number of rows from which it is worth trying
        compile_after: float | None,
        batch_size: int,
        copies_input: bool,
    ) -> None:
        self.fast, self.network, self.transfers = fast, fast.network, transfers
        self.batch_size, self._copies_input = batch_size, copies_input
        self._untried, self._rows_seen = dict(speedups), 0
        self._until_compiling = math.inf if compile_after is None else compile_after

    def __call__(self, stacks: Sequence[Stack], keep: Collection[str] = ()) -> list[Outputs]:
        """For each stack of inputs, the stacked outputs: all of them, or those in `keep`.

        A lone tensor is named "features". An empty stack has no outputs.
        """
        groups = _grouped(stacks, {})
        joined = self._run(groups, keep)
        arrays = iter(self.transfers.download([t for each in joined for t in each.values()]))
        return _by_stack(len(stacks), groups, [{n: next(arrays) for n in each} for each in joined])

    def on_device(
        self, stacks: Sequence[Stack], keep: Collection[str] = (), picks: Picks | None = None
    ) -> list[Tensors]:
        """The same, as tensors that stay on the device. An extractor may put them into its rows."""
        groups = _grouped(stacks, picks or {})
        return _by_stack(len(stacks), groups, self._run(groups, keep))

    @torch.inference_mode()
    def _run(self, groups: list[_Group], keep: Collection[str]) -> list[Tensors]:
        if not groups:
            return []
        self._rows_seen += sum(group.starts[-1] for group in groups)
        self._try_speedups(groups)
        run, started = partial(self._run_groups, groups, keep), time.perf_counter()
        if self._until_compiling <= 0:
            outputs = self.fast.admit([*self.fast.speedups, COMPILING], run)
            self._until_compiling = math.inf
        else:
            outputs = self._guarded(run)
        self.transfers.wait()
        self._until_compiling -= time.perf_counter() - started
        return outputs

    def _guarded(self, run: Callable[[], list[Tensors]]) -> list[Tensors]:
        """After an error or overflow, `admit` tells whether a speed-up or an item is at fault."""
        if not self.fast.speedups:
            return run()
        with suppress(Exception):
            outputs = run()
            if self.fast.precision == "float32" or all(map(is_finite, outputs)):
                return outputs
        return self.fast.admit(self.fast.speedups, run)

    def _try_speedups(self, groups: list[_Group]) -> None:
        """On rows from all over the largest group, since a video may well begin in black."""
        due = [name for name, rows in self._untried.items() if rows <= self._rows_seen]
        if not due:
            return
        group, probe = max(groups, key=lambda group: group.starts[-1]), _Group()
        rounds = not HALVES.keys().isdisjoint(due)  # any other fault shows in every row
        count = min(_PROBE_ROWS if rounds else 1, group.starts[-1])
        for step in range(count):
            row = (2 * step + 1) * group.starts[-1] // (2 * count)
            probe.add(step, group.pieces(range(row, row + 1))[0], {})
        run = partial(self._run_groups, [probe], ())
        if all(map(is_finite, self.fast.admit(due, run, proven=self.fast.speedups))):
            self._untried = {name: n for name, n in self._untried.items() if name not in due}

    def _run_groups(self, groups: list[_Group], keep: Collection[str]) -> list[Tensors]:
        while True:
            try:
                return [self._run_group(group, keep) for group in groups]
            except torch.OutOfMemoryError:
                largest = min(self.batch_size, max(group.starts[-1] for group in groups))
                if largest == 1:
                    raise
                self.batch_size = largest // 2
                notify(
                    f"{self.fast.stage}: out of memory; going on in batches of {self.batch_size}."
                )

    def _run_group(self, group: _Group, keep: Collection[str]) -> Tensors:
        """In batches of about one size."""
        length = group.starts[-1]
        count = math.ceil(length / self.batch_size)
        cuts = pairwise(length * step // count for step in range(count + 1))
        batches = [self._run_batch(group, keep, range(*ends)) for ends in cuts]
        return {name: _joined([t for batch in batches for t in batch[name]]) for name in batches[0]}

    def _run_batch(
        self, group: _Group, keep: Collection[str], rows: range
    ) -> dict[str, list[Tensor]]:
        pieces = self.transfers.upload(group.pieces(rows))
        outputs = self.fast(torch.cat(pieces) if self._copies_input or pieces[1:] else pieces[0])
        kept = {}
        for name in keep or outputs:
            output = outputs[name]
            if len(output) != len(rows):
                raise ValueError(f"the network gave {len(output)} {name} for {len(rows)} inputs")
            if name in group.picked:
                here = [row - rows.start for row in group.picked[name] if row in rows]
                kept[name] = _views(output, here)
            else:
                kept[name] = [output]
        return kept


def _grouped(stacks: Sequence[Stack], picks: Picks) -> list[_Group]:
    groups: dict[Any, _Group] = defaultdict(_Group)
    for member, stack in enumerate(stacks):
        if stack.shape[0]:
            groups[stack.shape[1:], stack.dtype].add(member, stack, picks)
    return list(groups.values())


def _views(tensor: Tensor, rows: list[int]) -> list[Tensor]:
    """One for all rows if they are evenly spaced, as the centres of clips mostly are."""
    if (
        len(rows) > 1
        and (step := rows[1] - rows[0])
        and rows == list(range(rows[0], rows[-1] + 1, step))
    ):
        return [tensor[rows[0] : rows[-1] + 1 : step]]
    return [tensor[row : row + 1] for row in rows]


def _joined(tensors: list[Tensor]) -> Tensor:
    joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return joined.float() if joined.is_floating_point() else joined


def _by_stack(count: int, groups: list[_Group], joined: list[dict[str, Any]]) -> list[Any]:
    results: list[dict[str, Any]] = [{} for _ in range(count)]
    for group, outputs in zip(groups, joined, strict=True):
        for name, values in outputs.items():
            for member, ends in zip(group.members, pairwise(group.bounds(name)), strict=True):
                results[member][name] = values[ends[0] : ends[1]]
    return results


__all__ = ["Outputs", "Runner", "Runtime"]

_LEAST_SIMILARITY = 0.999  # the cosine between a speed-up's output and plain float32's
_SMALLEST_WORTH_BFLOAT16 = 5_000_000  # weights
_ROWS_WORTH_BFLOAT16 = 32  # about as many as repay the check


@dataclass
class Runtime:
    """Where and how one stage's networks run."""

    stage: str
    device: torch.device
    settings: EngineSettings = field(default_factory=EngineSettings)
    own_code: bool = True  # one's own network may write into its input, so it gets a copy
    runners: list[Runner] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.habits, self.transfers = habits_of(self.device), Transfers(self.device)

    def place(
        self,
        network: nn.Module,
        batch_sizes: tuple[int, int] = (8, 128),
        fixed_shape: bool = False,
    ) -> Runner:
        """Put `network` on the device. `batch_sizes` are its defaults on a CPU and on a GPU.

        The network takes one batch and returns a tensor or named tensors, the batch axis first.
        With `fixed_shape`, it is worth compiling.
        """
        habits, settings = self.habits, self.settings
        network = network.eval().requires_grad_(False).to(self.device)
        convolutions = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
        is_grouped_3d = any(isinstance(m, nn.Conv3d) and m.groups > 1 for m in convolutions)
        stays_plain = habits.plain_grouped_3d and is_grouped_3d
        precision, rows_first, similarity = settings.precision, 0, _LEAST_SIMILARITY
        if precision == "auto":
            precision = "float32" if stays_plain else habits.precision
            if precision == "bfloat16":  # unasked, only where it pays, and with a margin
                precision = precision if _size(network) >= _SMALLEST_WORTH_BFLOAT16 else "float32"
                rows_first, similarity = _ROWS_WORTH_BFLOAT16, (1 + similarity) / 2
        speedups = {precision: rows_first} if precision in HALVES else {}
        compile_after = settings.compile_after
        # Fused kernels beat the compiler on a network that is mostly convolutions.
        if compile_after is None and fixed_shape and 2 * _size(*convolutions) < _size(network):
            compile_after = habits.compile_after
        runner = Runner(
            FastNetwork(
                self.stage, network, self.device, habits.kernels, not stays_plain, similarity
            ),
            self.transfers,
            speedups=speedups | ({FUSING: 0} if convolutions else {}),
            compile_after=compile_after,
            batch_size=settings.batch_size or batch_sizes[habits.large_batches],
            copies_input=self.own_code,
        )
        self.runners.append(runner)
        return runner


def _size(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())
