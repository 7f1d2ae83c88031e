"""A device: what suits it, and copies to and from it. One code path serves CPUs and GPUs."""

import ctypes
import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from threading import Barrier
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reelcache.features.common.errors import UsageError
from reelcache.features.common.processor import has_bfloat16_units
from reelcache.features.common.rows import Array

Kernels: TypeAlias = Literal["cudnn", "onednn", "plain"]

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
DEVICE_ERRORS = (*OUT_OF_MEMORY, torch.AcceleratorError)  # never a model's or a speed-up's fault

_SMALL_BYTES = 2**16  # joined on the host, since each copy to a GPU has a fixed cost
_MAX_PINNED_BYTES = 2**26  # of one array; torch never gives pinned memory back


@dataclass(frozen=True)
class DeviceProfile:
    """Everything that is done differently on a GPU."""

    # An item batch goes through the stages together. It bounds memory, and what Ctrl-C loses.
    max_media: int
    max_bytes: int
    max_texts: int
    large_batches: bool
    asynchronous: bool  # it computes by itself, so the host has time and cores for the next stage
    precision: Literal["float32", "float16", "bfloat16"]
    compile_after: float | None  # seconds
    kernels: Kernels
    plain_grouped_3d: bool  # such networks run fastest in TF32, with their channels first
    max_lanes: int  # batches that run side by side; more would queue for Python's lock


CPU_PROFILE = DeviceProfile(
    max_media=8,
    max_bytes=16 * 2**20,
    max_texts=1024,
    large_batches=False,
    asynchronous=False,
    precision="bfloat16" if has_bfloat16_units() else "float32",
    compile_after=None,
    kernels="onednn" if torch.backends.mkldnn.is_available() else "plain",
    plain_grouped_3d=False,
    max_lanes=4,
)
GPU_PROFILE = DeviceProfile(
    max_media=32,
    max_bytes=256 * 2**20,
    max_texts=8192,
    large_batches=True,
    asynchronous=True,
    precision="float16",
    compile_after=120.0,  # about what compiling takes, so a job this long will probably repay it
    kernels="cudnn",
    plain_grouped_3d=True,
    max_lanes=1,
)


def profile_of(device: torch.device) -> DeviceProfile:
    return GPU_PROFILE if device.type == "cuda" else CPU_PROFILE


def has_bfloat16(device: torch.device) -> bool:
    """In its hardware. `torch.cuda.is_bf16_supported` asks the current GPU, not this one."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return CPU_PROFILE.precision == "bfloat16"


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Streams and libraries use the current GPU, and take memory on it. By default that is 0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def check_device(device: torch.device) -> None:
    """Runs one kernel, so that no model is blamed for a GPU that cannot run any."""
    if device.type != "cuda":
        return
    try:
        with as_current(device):
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "Choose another with --gpus"
        if "no kernel image" in cause:
            capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
            cause = f"torch {torch.__version__} has no kernels for compute capability {capability}"
            advice = "Install a build of torch that has them (pytorch.org lists the builds)"
        raise UsageError(
            f"The GPU {device} ({torch.cuda.get_device_name(device)}) cannot be used: {cause}. "
            f"{advice}, or use the CPU with --gpus none."
        ) from error


@contextmanager
def kernel_choices(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """Overrides two of CUDA's defaults while a network runs.

    Convolutions round float32 to TF32 on Ampere and later. cuDNN's attention, which Hopper prefers,
    makes a plan for each new shape, and texts and last batches have hundreds of shapes.
    """
    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        if device.type == "cuda" and not tf32:
            operators = [cuda.matmul, cudnn.conv, cudnn.rnn]
            for each in operators:
                stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            # torch's older switch raises when it is read, unless it agrees with the newer ones.
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
            cudnn.allow_tf32 = False
            for each in operators:
                each.fp32_precision = "ieee"
        yield


def keep_freed_memory() -> None:
    """Otherwise glibc hands a pass's tensors back to the system, and the next faults them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for option, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


def count_lanes(most: int) -> int:
    """Among which torch's threads divide evenly."""
    return max(count for count in range(1, most + 1) if torch.get_num_threads() % count == 0)


def lanes(count: int) -> ThreadPoolExecutor:
    """Threads that share out torch's. Cores with a batch each do not wait for one another."""
    return _lanes(count, torch.get_num_threads(), os.getpid())  # a fork has no threads


@cache
def _lanes(count: int, threads: int, _process: int) -> ThreadPoolExecutor:
    pool, all_started = ThreadPoolExecutor(count, "lane"), Barrier(count)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets its number to the default
        torch.set_num_threads(threads // count)
        all_started.wait()

    list(pool.map(take_share, range(count)))
    torch.set_num_threads(threads)  # the last call is also the default of later threads
    return pool


def to_device(array: Array | Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that is queued there."""
    if not isinstance(array, Tensor):
        array = torch.from_numpy(np.require(array, None, ["C", "W"]))
    return array.to(device, non_blocking=device.type == "cuda")


class Transfers:
    """Each direction has a stream beside the one that computes. A CPU's copies are no copies."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_gpu = device, device.type == "cuda"
        self.seconds_waited = 0.0
        if self._is_gpu:
            self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        # torch cannot tell that a view of pinned memory is being read, so they are held here.
        self._uploading: deque[Sequence[Array | Tensor]] = deque()
        self._uploaded = 0  # how many have left that queue

    def host_buffer(self, size: int) -> Array:
        """Bytes that a GPU can fetch by itself, while the host goes on."""
        if self._is_gpu and _SMALL_BYTES <= size <= _MAX_PINNED_BYTES:
            with suppress(RuntimeError):  # the system limits pinned memory
                pinned: Array = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
                return pinned
        return np.empty(size, np.uint8)

    def upload(self, pieces: Sequence[Array | Tensor]) -> list[Tensor]:
        arrays = [piece for piece in pieces if not isinstance(piece, Tensor)]
        if len(arrays) > 1 and len(arrays) == len(pieces) and arrays[0].nbytes < _SMALL_BYTES:
            pieces = [np.concatenate(arrays)]
        if not self._is_gpu:
            return [to_device(piece, self.device) for piece in pieces]
        self._uploading.append(arrays)
        computing = torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.stream(self._up):
                moved = [to_device(piece, self.device) for piece in pieces]
        finally:
            computing.wait_stream(self._up)
        for tensor in moved:
            tensor.record_stream(computing)
        return moved

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        """Queues the copies. The function that it returns waits for them, and for no later work."""
        if not (self._is_gpu and any(tensor.device == self._down.device for tensor in tensors)):
            arrays = [tensor.cpu().numpy() for tensor in tensors]
            return lambda: arrays
        on_host = []
        self._down.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in tensors:
            if tensor.device != self._down.device:
                on_host.append(tensor.cpu())
                continue
            tensor.record_stream(self._down)
            with torch.cuda.stream(self._down):
                on_host.append(tensor.to("cpu", non_blocking=True))
        arrived, uploads = self._down.record_event(), self._uploaded + len(self._uploading)

        def wait() -> list[Array]:
            started = time.perf_counter()
            arrived.synchronize()
            self.seconds_waited += time.perf_counter() - started
            while self._uploaded < uploads:
                self._uploading.popleft()
                self._uploaded += 1
            return [tensor.numpy() for tensor in on_host]

        return wait

    def close(self) -> None:
        """A run that was left midway may still be uploading."""
        if self._uploading:
            with suppress(*DEVICE_ERRORS):
                self._up.synchronize()
