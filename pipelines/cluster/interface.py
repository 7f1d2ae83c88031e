"""What a cluster does with parcels of work, and the cluster that is this process alone."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

Parcel = TypeVar("Parcel")
Done = TypeVar("Done")

# Set in a dask worker when the run is being stopped, so that a parcel can keep what it has.
stopping = threading.Event()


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
