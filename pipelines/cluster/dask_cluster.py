"""Parcels of work on dask workers. Only parcels and small results pass through the scheduler."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from distributed import Client, Future, KilledWorker, LocalCluster, get_worker, wait

from reelcache.extract.media.pool import usable_cores
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.progress import notify
from reelcache.pipelines.cluster.local import Done, Parcel, local_devices, own_cores, stopping

_CONNECT_SECONDS = 15
_POLL_SECONDS = 1
_STOP_SECONDS = 20

# A worker may have many threads, but it has one device.
_one_at_a_time = threading.Lock()


class ClusterError(Error):
    exit_status = 1


class DaskCluster:
    def __init__(self, client: Client, choose_device: Callable[[], str]) -> None:
        self.client, self._choose_device = client, choose_device

    @property
    def size(self) -> int:
        return len(self.client.nthreads())

    def map(
        self, function: Callable[[Parcel, str], Done], parcels: Iterable[Parcel]
    ) -> Iterator[tuple[Parcel, Done]]:
        running: dict[Future[Done], tuple[str, Parcel]] = {}
        try:
            yield from self._keep_busy(function, iter(parcels), running)
        except KilledWorker:
            raise ClusterError(
                "The same work killed several workers in a row, perhaps for lack of memory. Their "
                "logs say why. What was finished is kept."
            ) from None
        finally:
            if running:
                self._stop(list(running))

    def on_each_worker(self, function: Callable[[], None]) -> None:
        with suppress(OSError):  # a worker that is gone needs nothing done
            self.client.run(function, on_error="ignore")

    def _keep_busy(
        self,
        function: Callable[[Parcel, str], Done],
        parcels: Iterator[Parcel],
        running: dict[Future[Done], tuple[str, Parcel]],
    ) -> Iterator[tuple[Parcel, Done]]:
        exhausted = said_waiting = False
        while running or not exhausted:
            # Asked anew each time, since a queue's workers come and go.
            workers = set(self.client.nthreads())
            for worker in workers - {worker for worker, _ in running.values()}:
                try:
                    parcel = next(parcels)
                except StopIteration:
                    exhausted = True
                    break
                # A partial, so that dask does not search the parcel for keys of its own.
                sharing = sum(urlsplit(w).hostname == urlsplit(worker).hostname for w in workers)
                call = partial(_call, function, parcel, self._choose_device, sharing)
                future = self.client.submit(
                    call, workers=[worker], allow_other_workers=True, pure=False
                )
                running[future] = worker, parcel
            if not (workers or said_waiting):
                notify("The scheduler has no workers. Waiting for one.")
            said_waiting = not workers
            if not running:
                time.sleep(0 if exhausted else _POLL_SECONDS)
                continue
            with suppress(TimeoutError):
                wait(list(running), _POLL_SECONDS, return_when="FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                yield running.pop(future)[1], future.result()

    def _stop(self, futures: Sequence[Future[Any]]) -> None:
        """Let running parcels store what they have finished."""
        self.on_each_worker(_request_stop)
        with suppress(Exception):  # the error that brought us here is the one to report
            wait(futures, _STOP_SECONDS)
        self.client.cancel(futures)


@contextmanager
def local_cluster(devices: Sequence[str]) -> Iterator[DaskCluster]:
    """One worker process for each device. Everything listens on loopback only."""
    with (
        LocalCluster(
            n_workers=len(devices),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # dask would pause or kill a worker for its models' size
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(_leave_signals_to_the_driver)
        yield DaskCluster(client, partial(_device_by_name, tuple(devices)))


@contextmanager
def joined_cluster(address: str, gpus: str | None) -> Iterator[DaskCluster]:
    """Someone else's workers. Each uses the first GPU that it sees, or else its CPU."""
    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError):
        raise UsageError(
            f"No dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "printed, such as tcp://node:8786."
        ) from None
    with client:
        yield DaskCluster(client, partial(_first_device, gpus))


def _call(
    function: Callable[[Parcel, str], Done],
    parcel: Parcel,
    choose_device: Callable[[], str],
    sharing: int,
) -> Done:
    with _one_at_a_time:
        stopping.clear()
        # A queue gives each job cores of its own, which are then fewer than the host's.
        cores = max(min(usable_cores(), (os.cpu_count() or 1) // sharing), 1)
        if (device := choose_device()) == "cpu":
            _use_cores(cores)
        else:  # or every worker would also hold memory on GPU 0
            import torch

            torch.cuda.set_device(device)
        context = copy_context()
        context.run(own_cores.set, cores)
        return context.run(function, parcel, device)


def _use_cores(count: int) -> None:
    """dask starts its workers with OMP_NUM_THREADS=1, unless the user has set another number."""
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":
        import torch

        torch.set_num_threads(count)


def _device_by_name(devices: Sequence[str]) -> str:
    return devices[int(str(get_worker().name))]


def _first_device(gpus: str | None) -> str:
    return local_devices(gpus)[0]


def _request_stop(*_: Any) -> None:
    stopping.set()


def _leave_signals_to_the_driver() -> None:
    """Ctrl-C and SLURM signal every process. Dying of it would lose the unwritten part."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _request_stop)
