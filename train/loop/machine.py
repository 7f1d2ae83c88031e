"""The device to train on, and how much of its memory features may take."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reelcache.features.common.errors import Error, UsageError

# Not cuDNN's, which torch prefers on Hopper: it makes a plan for each new length of text.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DeviceError(Error):
    """The device ran out of memory, or torch cannot use it."""

    exit_status = 1


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name == "cuda" and len(present) > 1:
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in present:
        raise UsageError(f"There is no device {name!r} here. Use one of: {', '.join(present)}.")
    return torch.device(name)


@contextmanager
def on_device(device: torch.device, hint: str = "") -> Iterator[None]:
    """Makes `device` the one that streams and graphs belong to, and words its failures."""
    try:
        current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with current, sdpa_kernel(_ATTENTION):
            yield
    except Exception as error:
        if "no kernel image" in str(error):
            raise DeviceError(
                f"This build of torch has no kernels for {device}. `reelcache doctor` says which "
                "cards it serves; until then, use --set device=cpu."
            ) from None
        if not is_out_of_memory(error):
            raise
        raise DeviceError(
            f"{device} ran out of memory. {hint}Use another device, or train with --set "
            "memory_gb=0, which resumes, or into a new --out with a smaller batch_size."
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("allocate memory", "bad_alloc", "out of memory")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def feature_budget(device: torch.device, memory_gb: float | None) -> float:
    """Bytes. Half of what is free stays for the network and its activations."""
    if memory_gb is not None:
        return memory_gb * 1e9
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) / 2
    return _free_host_bytes() / 2


def _free_host_bytes() -> int:
    """Docker, SLURM and ulimit each cap a process below what the machine has."""
    used = psutil.Process().memory_info()
    free = [psutil.virtual_memory().available, *(cap - used.rss for cap in _cgroup_caps())]
    for limit, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        cap = resource.getrlimit(limit)[0]
        if cap != resource.RLIM_INFINITY:
            free.append(cap - getattr(used, field, used.rss))
    return int(max(0, min(free)))


def _cgroup_caps() -> list[int]:
    """The memory limits of this process's control group and those above it."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            files += [Path("/sys/fs/cgroup", controllers, g, name) for g in (group, *group.parents)]
    limits = (file.read_text().strip() for file in files if file.is_file())
    return [int(limit) for limit in limits if limit.isdigit()]
