"""What an extractor's `load` gets: it puts networks on the device, and calls them on batches."""

import math
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from reelcache.extract.engine.device import Transfers, count_lanes, lanes, profile_of, to_device
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.engine.speedups import (
    COMPILING,
    FUSING,
    HALVES,
    TF32,
    Comparison,
    FastNetwork,
    Outputs,
    Tensors,
    compare_by_cosine,
)
from reelcache.features.common.rows import Array

__all__ = ["Outputs", "Runner", "Runtime"]

Stack: TypeAlias = Array | Tensor
Picks: TypeAlias = Mapping[str, Sequence[Sequence[int]]]  # by output and stack, the rows to keep

_PROBE_ROWS = 8
_MIN_SIMILARITY = 0.999  # the cosine between the fast outputs and plain float32's
_SMALLEST_WORTH_BFLOAT16 = 5_000_000  # weights
_PROBES_WORTH_BFLOAT16 = 4  # so many times its rows about repay the check


@dataclass
class _Group:
    """Stacks whose rows have one shape, end to end."""

    members: list[int] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])
    picked: dict[str, list[int]] = field(default_factory=dict)  # by output, the rows to keep

    def add(self, member: int, stack: Stack, picks: Picks) -> None:
        for name, rows in picks.items():
            ascending = sorted(self.starts[-1] + row for row in rows[member])
            self.picked.setdefault(name, []).extend(ascending)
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

    def spread(self, count: int) -> "_Group":
        """Rows from all over it, since a video may well begin in black."""
        chosen = _Group()
        for step in range(count):
            row = (2 * step + 1) * self.starts[-1] // (2 * count)
            chosen.add(step, self.pieces(range(row, row + 1))[0], {})
        return chosen

    def bounds(self, name: str) -> list[int]:
        """Where each stack's rows of an output begin."""
        if name not in self.picked:
            return self.starts
        return [bisect_left(self.picked[name], start) for start in self.starts]


class _Trial(NamedTuple):
    """Speed-ups, and how much a network must have worked before they are worth checking."""

    speedups: list[str]
    rows: int = 0
    seconds: float = 0
    probe_rows: int = _PROBE_ROWS  # on how many it is checked


class Runner:
    def __init__(
        self, fast: FastNetwork, runtime: "Runtime", untried: list[_Trial], batch_size: int
    ) -> None:
        self.fast, self.network, self.untried = fast, fast.network, untried
        self._runtime, self._transfers, self._batch_size = runtime, runtime.transfers, batch_size
        self._rows, self._seconds = 0, 0.0
        self._max_lanes = 1 if runtime.own_code else runtime.profile.max_lanes

    @property
    def batch_size(self) -> int:
        return self._runtime.reduced(self._batch_size)

    def __call__(self, stacks: Sequence[Stack], keep: Collection[str] = ()) -> list[Outputs]:
        """For each stack of inputs, the stacked outputs: all of them, or those in `keep`.

        A lone tensor is named "features". An empty stack has no outputs.
        """
        return self.start(stacks, keep)()

    def start(
        self, stacks: Sequence[Stack], keep: Collection[str] = ()
    ) -> Callable[[], list[Outputs]]:
        """The same without waiting for the device, which the returned function does."""
        groups = _grouped(stacks, {})
        joined = self._run(groups, keep)
        names = [list(outputs) for outputs in joined]
        download = self._transfers.download([t for outputs in joined for t in outputs.values()])

        def wait() -> list[Outputs]:
            arrays = iter(download())
            return _by_stack(len(stacks), groups, [{n: next(arrays) for n in ns} for ns in names])

        return wait

    def on_device(
        self, stacks: Sequence[Stack], keep: Collection[str] = (), picks: Picks | None = None
    ) -> list[Tensors]:
        """The same, as tensors that stay on the device. An extractor may put them into its rows."""
        groups = _grouped(stacks, picks or {})
        results = _by_stack(len(stacks), groups, self._run(groups, keep))
        for name, picked in (picks or {}).items():
            for own, rows in zip(results, picked, strict=True):
                if list(rows) != sorted(rows):  # batches give them in ascending order
                    own[name] = own[name][to_device(np.argsort(rows).argsort(), own[name].device)]
        return results

    @torch.inference_mode()
    def _run(self, groups: list[_Group], keep: Collection[str]) -> list[Tensors]:
        if not groups:
            return []
        self._rows += sum(group.starts[-1] for group in groups)
        seconds = self._seconds + self._transfers.seconds_waited
        for trial in list(self.untried):
            if trial.rows <= self._rows and trial.seconds <= seconds:
                self._try(trial, groups)
        started = time.perf_counter()
        joined = self._run_groups(groups, keep)
        if self.fast.precision in HALVES:  # a sum is finite only if all its terms are
            floats = (t for outputs in joined for t in outputs.values() if t.is_floating_point())
            self._runtime.output_sums += [tensor.sum() for tensor in floats]
        self._seconds += time.perf_counter() - started
        return joined

    def _try(self, trial: _Trial, groups: list[_Group]) -> None:
        """On the largest group. A check of many texts goes on to those of other lengths."""
        # A fault of fusing alone shows in every row.
        wanted = 1 if trial.speedups == [FUSING] else trial.probe_rows
        probes = []
        for group in sorted(groups, key=lambda group: -group.starts[-1]):
            probes.append(group.spread(min(wanted, group.starts[-1])))
            wanted -= probes[-1].starts[-1]
            if not wanted or trial.probe_rows == _PROBE_ROWS:
                break

        def run() -> Outputs:
            outputs, *others = self._run_groups(probes, ())
            if others:  # zeros at their ends leave the rows' cosines as they are
                name = next(iter(outputs))
                rows = [row.flatten() for each in (outputs, *others) for row in each[name]]
                outputs = {name: pad_sequence(rows, batch_first=True)}
            arrays = self._transfers.download([tensor.clone() for tensor in outputs.values()])()
            return dict(zip(outputs, arrays, strict=True))

        if self.fast.validate_speedups(trial.speedups, run):
            self.untried.remove(trial)

    def _run_groups(self, groups: list[_Group], keep: Collection[str]) -> list[Tensors]:
        count = 1 if COMPILING in self.fast.speedups else count_lanes(self._max_lanes)
        cuts = [(g, self._batches(g, count if len(groups) < count else 1)) for g in groups]
        if 1 < count <= sum(len(own) for _, own in cuts):
            state, start = _attributes(self.network), lanes(count).submit
            passes = [[start(self._run_batch, g, keep, rows) for rows in own] for g, own in cuts]
            try:
                futures.wait(chain.from_iterable(passes))
            finally:  # after Ctrl-C
                for each in chain.from_iterable(passes):
                    each.cancel()
            if list(map(id, state)) == list(map(id, _attributes(self.network))):
                return [_join_batches([each.result() for each in own]) for own in passes]
            self._max_lanes = 1  # it keeps something of a pass, which another may have read
        return [
            _join_batches([self._run_batch(group, keep, rows) for rows in own])
            for group, own in cuts
        ]

    def _batches(self, group: _Group, multiple: int) -> list[range]:
        """Of about one size. Their number is a multiple of that, if there are enough rows."""
        length = group.starts[-1]
        count = min(math.ceil(length / self.batch_size / multiple) * multiple, length)
        return [range(*ends) for ends in pairwise(length * n // count for n in range(count + 1))]

    @torch.inference_mode()
    def _run_batch(self, group: _Group, keep: Collection[str], rows: range) -> Tensors:
        pieces = self._transfers.upload(group.pieces(rows))
        outputs = self.fast(
            torch.cat(pieces) if self._runtime.own_code or pieces[1:] else pieces[0]
        )
        kept = {}
        for name in keep or outputs:
            output = kept[name] = outputs[name]
            if len(output) != len(rows):
                raise ValueError(f"the network gave {len(output)} {name} for {len(rows)} inputs")
            if name in group.picked:  # a copy, since a view would keep the other rows in memory
                here = [row - rows.start for row in group.picked[name] if row in rows]
                kept[name] = output[to_device(np.array(here, np.int64), output.device)]
        return kept


def _grouped(stacks: Sequence[Stack], picks: Picks) -> list[_Group]:
    groups: dict[Any, _Group] = defaultdict(_Group)
    for member, stack in enumerate(stacks):
        if stack.shape[0]:
            groups[stack.shape[1:], stack.dtype].add(member, stack, picks)
    return list(groups.values())


def _attributes(network: nn.Module) -> list[Any]:
    return [*network.buffers(), *(value for m in network.modules() for value in vars(m).values())]


def _join_batches(batches: list[Tensors]) -> Tensors:
    return {name: _joined([batch[name] for batch in batches]) for name in batches[0]}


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


@dataclass
class Runtime:
    """Where and how one stage's networks run."""

    stage: str
    device: torch.device
    settings: EngineSettings = field(default_factory=EngineSettings)
    own_code: bool = True  # one's own network may write into its input, so it gets a copy

    def __post_init__(self) -> None:
        self.profile, self.transfers = profile_of(self.device), Transfers(self.device)
        self.runners: list[Runner] = []
        self.output_sums: list[Tensor] = []  # in half precision, until the stage looks at them
        self.divisor = 1  # of all batch sizes, while memory is short
        self.largest_batch = 1

    def batch_size(self, on_cpu: int, on_gpu: int) -> int:
        """The user's, or else the default for this device."""
        size = self.settings.batch_size or (on_gpu if self.profile.large_batches else on_cpu)
        self.largest_batch = max(self.largest_batch, size)
        return size

    def reduced(self, batch_size: int) -> int:
        return max(batch_size // self.divisor, 1)

    def close(self) -> None:
        self.transfers.close()
        self.runners.clear()  # they point back here, and that circle would keep the weights

    def place(
        self,
        network: nn.Module,
        batch_sizes: tuple[int, int] = (8, 128),
        fixed_shape: bool = False,
        compare: Comparison | None = None,
        averaged: bool = False,
    ) -> Runner:
        """Put `network` on the device. `batch_sizes` are its defaults on a CPU and on a GPU.

        The network takes one batch and returns a tensor or named tensors, the batch axis first.
        With `fixed_shape`, it is worth compiling. `compare` replaces the cosine as the test of
        speed-ups. With `averaged`, only means over the outputs' steps are stored, which err less.
        """
        profile, settings = self.profile, self.settings
        network = network.eval().requires_grad_(False).to(self.device)
        convolutions = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
        is_grouped_3d = any(isinstance(m, nn.Conv3d) and m.groups > 1 for m in convolutions)
        stays_plain = profile.plain_grouped_3d and is_grouped_3d
        precision: str = settings.precision
        if precision == "auto":
            precision = TF32 if stays_plain else profile.precision
        first = [] if precision == "float32" else [precision]
        later, similarity = [], _MIN_SIMILARITY
        if settings.precision == "auto" and precision == "bfloat16":
            # Unasked, only where it pays, and with a margin.
            if _size(network) >= _SMALLEST_WORTH_BFLOAT16:
                # A whole batch of texts: in ModernBERT, rounding upsets only one in dozens.
                rows = _PROBE_ROWS if compare else max(_PROBE_ROWS, batch_sizes[0])
                later.append(_Trial(first, _PROBES_WORTH_BFLOAT16 * rows, probe_rows=rows))
            first, similarity = [], similarity if averaged else (1 + similarity) / 2
        has_linears = any(isinstance(m, nn.Linear) for m in network.modules())
        first += [FUSING] if convolutions or (has_linears and profile.kernels == "onednn") else []
        compile_after = settings.compile_after
        # Fused kernels beat the compiler on a network that is mostly convolutions.
        if compile_after is None and fixed_shape and 2 * _size(*convolutions) < _size(network):
            compile_after = profile.compile_after
        if compile_after is not None:
            later.append(_Trial([COMPILING], seconds=compile_after))
        compare = compare or partial(compare_by_cosine, similarity)
        fast = FastNetwork(
            self.stage, network, self.device, profile.kernels, not stays_plain, compare
        )
        trials = [_Trial(first), *later] if first else later
        self.runners.append(Runner(fast, self, trials, self.batch_size(*batch_sizes)))
        return self.runners[-1]


def _size(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())
