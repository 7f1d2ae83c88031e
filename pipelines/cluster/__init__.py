"""Where work runs: in this process, or on dask workers. dask is imported only if needed."""

from collections.abc import Iterator
from contextlib import contextmanager

from reelcache.pipelines.cluster.local import Cluster, ThisProcess, local_devices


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
