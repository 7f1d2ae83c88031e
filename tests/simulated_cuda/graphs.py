"""CUDA graphs: a replay runs the captured kernels, without Python."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tests.simulated_cuda.kernels import plainly, tensors_in
from tests.simulated_cuda.memory import Block, block_of, spoil
from tests.simulated_cuda.state import note_hazard, totals
from tests.simulated_cuda.streams import Stream, current_stream, generators, synchronize


class CUDAGraph:
    """A tape of kernels on fixed memory. A capture runs them for their shapes, then undoes that."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.tape: list[tuple[Callable[..., Any], Any, Any, Any]] = []
        self.made: set[int] = set()  # the addresses of its own memory
        self._outer: dict[int, tuple[weakref.ref[Block], bool]] = {}  # and whether it is written
        self._undo: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __del__(self) -> None:
        if not sys.is_finalizing() and current_stream().graph:
            note_hazard("a graph is destroyed during another's capture, which spoils that")

    def needs(self, read: list[Tensor], written: list[Tensor]) -> None:
        for tensors, writes in ((read, False), (written, True)):
            for block in map(block_of, tensors):
                key = block.host.data_ptr()
                if block.size and key not in self.made:
                    was_written = key in self._undo
                    self._outer[key] = weakref.ref(block), writes or was_written
                    if writes and not was_written:
                        self._undo[key] = block.host, block.host.clone()

    @contextmanager
    def capturing(
        self, pool: Any = None, stream: Stream | None = None, mode: str = ""
    ) -> Iterator[None]:
        synchronize()
        stream = stream or Stream()
        generator = generators[stream.device.index]
        state = generator.get_state()
        with torch.cuda.stream(stream):
            stream.graph = self
            try:
                yield
            finally:
                stream.graph = None
                generator.set_state(state)
                for host, values in self._undo.values():
                    host.copy_(values)
                for *_, result in self.tape:
                    for tensor in tensors_in(result):
                        if tensor.untyped_storage().data_ptr() in self.made:
                            spoil(tensor)  # nothing has run yet
        totals["graphs"] += 1

    def replay(self) -> None:
        stream = current_stream()
        totals["replays"] += 1
        tick = stream.clock[stream.id] = stream.clock[stream.id] + 1
        for reference, writes in self._outer.values():
            if (block := reference()) is None:
                note_hazard("a graph uses memory that was freed after its capture")
                continue
            if block.written and not stream.is_after(*block.written):
                note_hazard("a graph uses what another stream writes, without waiting for it")
            block.used[stream.id] = tick
            block.written = (stream.id, tick) if writes else block.written
        with plainly(), generators[stream.device.index].drawing():
            for kernel, args, kwargs, result in self.tape:
                fresh = tensors_in(kernel(*args, **kwargs))
                for old, new in zip(tensors_in(result), fresh, strict=True):
                    if old is not new:
                        old.copy_(new)
