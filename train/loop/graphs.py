"""Steps that are launched whole, as CUDA graphs."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

import torch

from reelcache.features.common.progress import notify
from reelcache.train.interface import Batch
from reelcache.train.loop.machine import one_line

_WARM_UP_STEPS = 3  # of each kind, so that lazy state exists before a capture
_MAX_GRAPHS = 200  # each holds memory; further kinds of step run plainly

_failed_graphs: list[torch.cuda.CUDAGraph] = []  # kept, since the allocator may point at them


class Graphs:
    """One graph for each kind of step. After a failed capture, all steps run plainly."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # Graphs may share memory in any order: what outlives a step was allocated before them.
        self._pool = torch.cuda.graph_pool_handle()
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self._failed = False

    def run(self, work: Callable[[Batch], None], inputs: Batch, kind: Hashable) -> None:
        """`work` does the same whenever `kind` and the shapes of `inputs` are equal."""
        key = (kind, *(tensor.shape for tensor in inputs.values()))
        if key not in self._graphs and not self._failed and len(self._graphs) < _MAX_GRAPHS:
            self._seen[key] += 1
            if self._seen[key] <= _WARM_UP_STEPS:
                self._warm_up(work, inputs)
                return
            self._capture(work, inputs, key)
        if key not in self._graphs:
            work(inputs)
            return
        graph, static_inputs = self._graphs[key]
        for name, tensor in inputs.items():
            static_inputs[name].copy_(tensor)
        graph.replay()

    def _warm_up(self, work: Callable[[Batch], None], inputs: Batch) -> None:
        """Does the work on the stream that will capture it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, work: Callable[[Batch], None], inputs: Batch, key: Hashable) -> None:
        """Records the work without doing it."""
        graph = torch.cuda.CUDAGraph()
        static_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = generator.clone_state()
        try:
            # A capture that CUDA rejects restores neither the stream nor the generator.
            # "thread_local" lets the reading threads pin memory meanwhile.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                _without_waiting(partial(work, static_inputs))
            self._graphs[key] = graph, static_inputs
        except Exception as error:
            notify(f"Training goes on without CUDA graphs: a capture failed ({one_line(error)}).")
            generator.graphsafe_set_state(random_state)
            _failed_graphs.append(graph)
            self._failed = True
            self._graphs.clear()


def _without_waiting(work: Callable[[], None]) -> None:
    """Waiting for the device raises in torch, before CUDA sees it, so the capture ends cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not see every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(before)
