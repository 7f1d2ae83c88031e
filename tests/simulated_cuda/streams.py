"""Streams, events and random numbers.

Kernels run at once, and vector clocks tell what a GPU would have had to wait for.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from tests.simulated_cuda.state import MAX_DEVICES, call_site, contexts, machine, waits

Clock: TypeAlias = dict[int, int]  # by stream, how many of its kernels are known to have run

_CAPTURING = "CUDA error: operation not permitted when stream is capturing"
lock = threading.RLock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}


this_thread = _Thread()
_finished: Clock = {}  # what the host has waited for
unfinished: list[tuple[int, int, Callable[[], object]]] = []  # stream, tick, and what ends a copy
_streams: list["Stream"] = []
_default_streams: dict[int, "Stream"] = {}
sync_debug = SimpleNamespace(mode=0)


def device_index(device: Any = None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= machine.devices:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return this_thread.device if index is None or index < 0 else index


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        clock[stream] = max(tick, clock.get(stream, 0))


def host_waits(cause: str, *clocks: Clock) -> None:
    """The host stops until these kernels have run."""
    if sync_debug.mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if current_stream().graph:
        raise torch.AcceleratorError(_CAPTURING)
    with lock:
        waits[f"{cause} at {call_site()}"] += 1
        for clock in clocks:
            _merge(_finished, clock)
        for copy in [c for c in unfinished if c[1] <= _finished.get(c[0], 0)]:
            unfinished.remove(copy)
            copy[2]()


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.clock: Clock = {}

    def record(self, stream: "Stream | None" = None) -> None:
        self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream: "Stream | None" = None) -> None:
        _merge((stream or current_stream()).clock, self.clock)

    def synchronize(self) -> None:
        host_waits("event", self.clock)

    def query(self) -> bool:
        """Nothing has run until the host has waited for it."""
        return all(tick <= _finished.get(stream, 0) for stream, tick in self.clock.items())


class Stream:
    def __init__(self, device: Any = None, **_: Any) -> None:
        self.device, self.id = torch.device("cuda", device_index(device)), len(_streams)
        self.clock: Clock = {self.id: 0}
        self.graph: Any = None  # the one that is being captured
        self.freed_early: list[tuple[tuple[int, int], str]] = []  # another's last use, and where
        _streams.append(self)

    def is_after(self, stream: int, tick: int) -> bool:
        return tick <= max(self.clock.get(stream, 0), _finished.get(stream, 0))

    def is_capturing(self) -> bool:
        return self.graph is not None

    def query(self) -> bool:
        if self.graph:
            raise torch.AcceleratorError(_CAPTURING)
        return _finished.get(self.id, 0) >= self.clock[self.id]

    def wait_stream(self, other: "Stream") -> None:
        _merge(self.clock, other.clock)

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def synchronize(self) -> None:
        host_waits("stream", self.clock)


def default_stream(device: Any = None) -> Stream:
    with lock:
        if (index := device_index(device)) not in _default_streams:
            _default_streams[index] = Stream(index)
        return _default_streams[index]


def current_stream(device: Any = None) -> Stream:
    return this_thread.streams.get(device_index(device)) or default_stream(device)


def synchronize(device: Any = None) -> None:
    host_waits(
        "synchronize", *(s.clock for s in _streams if s.device.index == device_index(device))
    )


class OnDevice:
    def __init__(self, device: Any) -> None:
        self._index = device_index(device)

    def __enter__(self) -> None:
        self._before, this_thread.device = this_thread.device, self._index

    def __exit__(self, *_: object) -> None:
        this_thread.device = self._before


def set_device(device: Any) -> None:
    this_thread.device = device_index(device)
    contexts.add(this_thread.device)


def set_stream(stream: Stream) -> None:
    set_device(stream.device)
    this_thread.streams[this_thread.device] = stream


def run_kernel(stream: Stream, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = kernel(*args, **kwargs)
    if stream.graph:
        stream.graph.tape.append((kernel, args, kwargs, result))
    return result


class _Generator:
    """A device's own sequence, which differs from the CPU's under the same seed."""

    def __init__(self) -> None:
        self.numbers = torch.Generator()
        self.get_state, self.set_state = self.numbers.get_state, self.numbers.set_state
        self.clone_state, self.graphsafe_set_state = self.get_state, self.set_state

    def manual_seed(self, seed: int) -> None:
        self.numbers.manual_seed((int(seed) + 0x9E3779B9) % 2**63)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        before = torch.get_rng_state()
        torch.set_rng_state(self.get_state())
        try:
            yield
        finally:
            self.set_state(torch.get_rng_state())
            torch.set_rng_state(before)


generators = tuple(_Generator() for _ in range(MAX_DEVICES))


def seed_all(seed: int) -> None:
    for generator in generators:
        generator.manual_seed(seed)
