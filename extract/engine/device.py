"""A device: what suits it, and copies to and from it. One code path serves CPUs and GPUs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reelcache.features.common.processor import has_bfloat16_units
from reelcache.features.common.rows import Array

Kernels: TypeAlias = Literal["cudnn", "onednn", "plain"]

_SMALL_BYTES = 2**16  # joined on the host, since each copy to a GPU has a fixed cost
_MOST_PINNED_BYTES = 2**26  # of one array; torch never gives pinned memory back


@dataclass(frozen=True)
class Habits:
    """Everything that is done differently on a GPU. A CPU can take on a GPU's habits."""

    # A wave goes through the stages together. It bounds memory, and what Ctrl-C loses.
    wave_media: int
    wave_bytes: int
    wave_texts: int
    large_batches: bool
    host_threads: int | None  # of torch, which otherwise take the decoders' cores
    precision: Literal["float32", "float16", "bfloat16"]
    compile_after: float | None  # seconds
    kernels: Kernels
    plain_grouped_3d: bool  # such networks run fastest in float32, with their channels first


CPU_HABITS = Habits(
    wave_media=4,
    wave_bytes=16 * 2**20,
    wave_texts=1024,
    large_batches=False,
    host_threads=None,
    precision="bfloat16" if has_bfloat16_units() else "float32",
    compile_after=None,
    kernels="onednn" if torch.backends.mkldnn.is_available() else "plain",
    plain_grouped_3d=False,
)
GPU_HABITS = Habits(
    wave_media=32,
    wave_bytes=256 * 2**20,
    wave_texts=8192,
    large_batches=True,
    host_threads=1,
    precision="float16",
    compile_after=120.0,  # about what compiling takes, so a job this long will probably repay it
    kernels="cudnn",
    plain_grouped_3d=True,
)


def habits_of(device: torch.device) -> Habits:
    return GPU_HABITS if device.type == "cuda" else CPU_HABITS


class Transfers:
    """A CPU's streams do nothing, and its copies are no copies."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_gpu = device, device.type == "cuda"
        self._backend = torch.get_device_module(device)
        self._copies = torch.cuda.Stream(device) if self._is_gpu else torch.cpu.Stream()

    def host_buffer(self, size: int) -> Array:
        """Bytes that a GPU can fetch by itself, while the host goes on."""
        if self._is_gpu and _SMALL_BYTES <= size <= _MOST_PINNED_BYTES:
            with suppress(RuntimeError):  # the system limits pinned memory
                pinned: Array = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
                return pinned
        return np.empty(size, np.uint8)

    def upload(self, pieces: Sequence[Array | Tensor]) -> list[Tensor]:
        """On a stream of their own, beside the queued work. Arrays must outlive a `wait`."""
        arrays = [piece for piece in pieces if not isinstance(piece, Tensor)]
        if len(arrays) > 1 and len(arrays) == len(pieces) and arrays[0].nbytes < _SMALL_BYTES:
            pieces = [np.concatenate(arrays)]
        with self._backend.stream(self._copies):
            moved = [_as_tensor(piece).to(self.device, non_blocking=True) for piece in pieces]
        computing = self._backend.current_stream(self.device)
        computing.wait_stream(self._copies)
        for tensor in moved if self._is_gpu else ():
            tensor.record_stream(computing)
        return moved

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        """With one wait for all of them."""
        on_host = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self.wait()
        return [tensor.numpy() for tensor in on_host]

    def wait(self) -> None:
        self._backend.synchronize(self.device)


def _as_tensor(piece: Array | Tensor) -> Tensor:
    return (
        piece
        if isinstance(piece, Tensor)
        else torch.from_numpy(np.require(piece, None, ["C", "W"]))
    )
