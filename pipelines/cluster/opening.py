"""Chooses the cluster. dask is imported only where it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager

from reelcache.pipelines.cluster.devices import local_devices
from reelcache.pipelines.cluster.interface import Cluster, ThisProcess


@contextmanager
def open_cluster(gpus: str | None = None, scheduler: str | None = None) -> Iterator[Cluster]:
    """The scheduler's workers if there is one, or else one worker for each GPU of this machine."""
    devices = [] if scheduler else local_devices(gpus)
    if len(devices) == 1:
        yield ThisProcess(devices[0])
        return
    from reelcache.pipelines.cluster.dask_cluster import joined_cluster, local_cluster

    with joined_cluster(scheduler, gpus) if scheduler else local_cluster(devices) as cluster:
        yield cluster
