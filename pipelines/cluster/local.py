"""What a cluster does with parcels of work, its devices, and this process as a cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol, TypeVar

from reelcache.features.common.errors import UsageError


def parse_gpus(gpus: str | None) -> list[int] | None:
    """The numbers in `--gpus`, or None for all."""
    if gpus is None or gpus == "all":
        return None
    if gpus in ("none", "cpu"):
        return []
    words = [word.strip() for word in gpus.split(",")]
    if not all(word.isdecimal() for word in words):
        raise UsageError(f"--gpus takes numbers such as 0,2, or all, or none; not {gpus!r}.")
    return sorted({int(word) for word in words})


def local_devices(gpus: str | None) -> list[str]:
    """The chosen GPUs as torch names them, or the CPU if there are none."""
    chosen = parse_gpus(gpus)
    if chosen == []:
        return ["cpu"]
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if chosen and chosen[-1] >= count:
        raise UsageError(
            f"--gpus names GPU {chosen[-1]}, but torch sees {count} here, numbered from 0. "
            "`reelcache doctor` lists them."
        )
    return [f"cuda:{number}" for number in chosen or range(count)] or ["cpu"]


Parcel = TypeVar("Parcel")
Done = TypeVar("Done")

# Set in a dask worker when the run is being stopped, so that a parcel can keep what it has.
stopping = threading.Event()
# In a dask worker, its share of the cores of a machine that it may share with others.
own_cores: ContextVar[int | None] = ContextVar("own_cores", default=None)


class Cluster(Protocol):
    @property
    def size(self) -> int:
        """How many workers there are now."""

    def map(
        self, function: Callable[[Parcel, str], Done], parcels: Iterable[Parcel]
    ) -> Iterator[tuple[Parcel, Done]]:
        """Call `function(parcel, device)` on each parcel, one at a time in a worker.

        Parcels are drawn as workers fall idle, and results come in the order that they finish.
        """

    def on_each_worker(self, function: Callable[[], None]) -> None: ...


class ThisProcess:
    size = 1

    def __init__(self, device: str) -> None:
        self.device = device

    def map(
        self, function: Callable[[Parcel, str], Done], parcels: Iterable[Parcel]
    ) -> Iterator[tuple[Parcel, Done]]:
        for parcel in parcels:
            yield parcel, function(parcel, self.device)

    def on_each_worker(self, function: Callable[[], None]) -> None:
        function()
