"""A device's memory, pinned memory, and copies between them."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tests.simulated_cuda.state import call_site, hazards, machine, note_hazard, totals
from tests.simulated_cuda.streams import (
    Clock,
    Stream,
    current_stream,
    host_waits,
    lock,
    run_kernel,
    unfinished,
)

CPU = torch.device("cpu")
allocated: Counter[int] = Counter()  # bytes, by device


@dataclass(eq=False)
class Block:
    """One allocation on a device. It hangs on the storage, and so is freed with it."""

    host: torch.UntypedStorage
    home: Stream  # the allocator hands it out again in this stream's order
    size: int
    written: tuple[int, int] | None = None  # stream and tick
    used: Clock = field(default_factory=dict)
    recorded: set[Stream] = field(default_factory=set)  # by `record_stream`
    lasting: bool = False  # a weight or its state, or a graph's own

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        allocated[self.home.device.index] -= self.size
        for use in () if self.lasting else self.used.items():
            if not any(stream.is_after(*use) for stream in (self.home, *self.recorded)):
                self.home.freed_early.append((use, call_site()))


def block_of(tensor: Tensor) -> Block:
    block: Block = tensor.untyped_storage().block
    return block


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    view = _empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(block_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor: Tensor, stream: Stream) -> Tensor:
    """The same memory as a new CUDA tensor."""
    host, device = tensor.untyped_storage(), stream.device
    if allocated[device.index] + host.nbytes() > machine.memory:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {host.nbytes()} bytes")
    while stream.freed_early:
        use, site = stream.freed_early.pop()
        if not stream.is_after(*use):
            hazards[f"memory is reused without record_stream, after it was freed at {site}"] += 1
    allocated[device.index] += host.nbytes()
    totals["peak MB"] = max(totals["peak MB"], allocated[device.index] >> 20)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.block = Block(host, stream, host.nbytes())
    if stream.graph:
        stream.graph.made.add(host.data_ptr())
    layout = {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}
    layout |= {"storage_offset": tensor.storage_offset(), "device": device}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def launch(stream: Stream, read: list[Tensor], written: list[Tensor]) -> None:
    """Notes one kernel on `stream`, and whether it races with another stream's."""
    if stream.graph:
        stream.graph.needs(read, written)
        return
    totals["kernels"] += 1
    tick = stream.clock[stream.id] = stream.clock[stream.id] + 1
    for block in map(block_of, read + written):
        if block.written and not stream.is_after(*block.written):
            note_hazard("a stream uses what another writes, without waiting for it")
        block.used[stream.id] = tick
    for block in map(block_of, written):
        if not all(stream.is_after(*use) for use in block.used.items()):
            note_hazard("a stream overwrites what another reads, without waiting for it")
        block.written = stream.id, tick


_pinned: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_empty = torch.empty


def pin(tensor: Tensor) -> Tensor:
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    with lock:
        _pinned.add(tensor.untyped_storage())
    return tensor


def pinned_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """By address, as CUDA knows it: a round trip through numpy stays pinned."""
    with lock:
        at = tensor.data_ptr()
        return next((s for s in _pinned if 0 <= at - s.data_ptr() < s.nbytes()), None)


def pinnable_empty(*args: Any, pin_memory: bool | None = False, **kwargs: Any) -> Tensor:
    return pin(_empty(*args, **kwargs)) if pin_memory else _empty(*args, **kwargs)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def spoil(tensor: Tensor) -> None:
    tensor.data.fill_(
        torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 99
    )


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.is_cuda and source.is_cuda:
        stream = current_stream(target.device)
        stream.wait_stream(current_stream(source.device))
        launch(stream, [source], [target])
        current_stream(source.device).wait_stream(stream)
        run_kernel(stream, Tensor.copy_, (on_host(target), on_host(source)), {})
    elif target.numel():
        (_upload if target.is_cuda else _download)(target, source, non_blocking)
    return target


def _upload(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    stream, pinned = current_stream(target.device), pinned_storage(source)
    if stream.graph and non_blocking and pinned is None:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
    launch(stream, [], [target])
    if not non_blocking:
        host_waits("upload", stream.clock)
    run_kernel(stream, Tensor.copy_, (on_host(target), source), {})
    totals["pageable bytes up" if pinned is None else "pinned bytes up"] += source.nbytes
    if pinned is None or not non_blocking or stream.graph:
        return  # CUDA has staged pageable memory by the time it returns
    # torch holds pinned memory back for a copy only if it knows the tensor for its own.
    is_held = source.untyped_storage() is pinned or source.data_ptr() == pinned.data_ptr()
    held, alive, site = pinned if is_held else None, weakref.ref(pinned), call_site()
    offset = (source.data_ptr() - pinned.data_ptr()) // source.element_size()
    place, sent = (offset, source.shape, source.stride()), _bytes(source)
    dtype = source.dtype

    def finish() -> None:
        if (storage := alive() if held is None else held) is None:
            hazards[f"pinned memory is freed before its upload ends, at {site}"] += 1
        elif not torch.equal(_bytes(_empty(0, dtype=dtype).set_(storage, *place)), sent):
            hazards[f"pinned memory changes before its upload ends, at {site}"] += 1

    unfinished.append((stream.id, stream.clock[stream.id], finish))


def _download(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    stream = current_stream(source.device)
    launch(stream, [source], [])
    totals["bytes down"] += source.nbytes
    if non_blocking and pinned_storage(target) is not None:
        arrive = torch.inference_mode()(partial(target.data.copy_, on_host(source).clone()))
        spoil(target)
        unfinished.append((stream.id, stream.clock[stream.id], arrive))
    else:
        host_waits("download", stream.clock)
        target.copy_(on_host(source))


def to_copy(tensor: Tensor, **options: Any) -> Tensor:
    device, non_blocking = (
        options.get("device") or tensor.device,
        options.get("non_blocking", False),
    )
    like = on_host(tensor) if tensor.is_cuda else tensor
    layout = options.get("memory_format") or torch.preserve_format
    result = torch.empty_like(like, dtype=options.get("dtype"), memory_format=layout)
    if device.type == "meta":
        return result.to(device)
    if device.type == "cuda":
        result = on_device(result, current_stream(device))
    elif non_blocking:
        pin(result)
    return copy(result, tensor, non_blocking)
