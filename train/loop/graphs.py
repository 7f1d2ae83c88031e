"""Steps that are launched whole, as graphs. Only `CudaRecorder` needs a GPU."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol, TypeAlias

import torch

from reelcache.features.common.progress import notify
from reelcache.train.interface import Batch
from reelcache.train.loop.machine import one_line

Work: TypeAlias = Callable[[], None]

_WARM_UP_STEPS = 3  # of each kind, so that lazy state exists before a capture
_MOST_GRAPHS = 200  # each holds memory; further kinds of step run plainly


class Recorder(Protocol):
    def warm_up(self, work: Work, /) -> None:
        """Do the work where it will be captured."""

    def capture(self, work: Work, /) -> Work:
        """Record the work without doing it. Each call of the result does it."""


class Graphs:
    """One graph for each kind of step. After a failed capture, all steps run plainly."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[Work, Batch]] = {}
        self._failed = self.is_capturing = False

    def run(self, work: Callable[[Batch], None], inputs: Batch, kind: Hashable) -> None:
        """`work` does the same whenever `kind` and the shapes of `inputs` are equal."""
        key = (kind, *(tensor.shape for tensor in inputs.values()))
        if key not in self._graphs and not self._failed and len(self._graphs) < _MOST_GRAPHS:
            self._seen[key] += 1
            if self._seen[key] <= _WARM_UP_STEPS:
                self._recorder.warm_up(partial(work, inputs))
                return
            self._capture(work, inputs, key)
        if key not in self._graphs:
            work(inputs)
            return
        replay, fixed = self._graphs[key]
        for name, tensor in inputs.items():
            fixed[name].copy_(tensor)
        replay()

    def _capture(self, work: Callable[[Batch], None], inputs: Batch, key: Hashable) -> None:
        fixed = {name: tensor.clone() for name, tensor in inputs.items()}
        self.is_capturing = True
        try:
            self._graphs[key] = self._recorder.capture(partial(work, fixed)), fixed
        except Exception as error:
            notify(f"Training goes on without CUDA graphs: a capture failed ({one_line(error)}).")
            self._failed = True
            self._graphs.clear()
        finally:
            self.is_capturing = False


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class CudaRecorder:
    _broken: list[torch.cuda.CUDAGraph] = []  # noqa: RUF012  the allocator may point at them

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # Graphs may share memory in any order: what outlives a step was allocated before them.
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = generator.clone_state()
        try:
            # A capture that CUDA rejects restores neither the stream nor the generator.
            # "thread_local" lets the reading threads pin memory meanwhile.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                _without_waiting(work)
        except Exception:
            generator.graphsafe_set_state(random_state)
            self._broken.append(graph)
            raise
        return graph.replay


def _without_waiting(work: Work) -> None:
    """Waiting for the device raises in torch, before CUDA sees it, so the capture ends cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not see every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(before)
