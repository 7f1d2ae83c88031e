"""Decoder processes, so that decoding overlaps with the caller and a crash costs one file.

They are plain subprocesses: `multiprocessing` would rerun the user's script, or fork a process
that holds CUDA, and refuses to start inside a dask worker.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from reelcache.extract.media import channel
from reelcache.extract.media.requests import Decoded, Request
from reelcache.features.common.rows import Failure

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc hands each frame's memory back to the system, to fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class DecoderPool:
    """Processes start on demand. One that makes no progress for `patience` seconds is replaced."""

    def __init__(self, processes: int | None = None, patience: float = 120) -> None:
        self.processes = processes or usable_cores()
        self._patience = patience
        self._threads = ThreadPoolExecutor(self.processes, thread_name_prefix="decoder")
        self._lock = threading.Lock()
        self._workers: dict[int, _Worker] = {}  # by the thread that talks to it
        self._closed = False

    def submit(self, path: str | Path, requests: Iterable[Request]) -> Future[Decoded]:
        """Never blocks, so the caller bounds how many results are waiting."""
        return self._threads.submit(self._decode, Path(path).absolute(), tuple(requests))

    def close(self) -> None:
        """Stop at once, abandoning unfinished files."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.process.kill()
        self._threads.shutdown()
        while self._workers:
            self._workers.popitem()[1].stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode(self, path: Path, requests: tuple[Request, ...]) -> Decoded:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                return dict.fromkeys(requests, Failure("decoding was stopped"))
            worker = self._workers.get(thread)
            if worker is None or worker.process.poll() is not None:
                if worker:
                    worker.stop()
                worker = self._workers[thread] = _Worker(self._patience)
        try:
            return worker.decode(path, requests)
        except BlockingIOError:
            worker.stop()
            reason = f"the decoder hung: no progress in {self._patience:g} s"
        except (EOFError, ConnectionError):
            status = worker.stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            reason = f"the decoder crashed ({cause})"
        return dict.fromkeys(requests, Failure(reason))


class _Worker:
    def __init__(self, patience: float) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(True)
        channel.limit_silence(self._connection, patience)
        search_path = os.pathsep.join(map(str, sys.path))
        module = "reelcache.extract.media.worker"
        with theirs:
            theirs.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the caller to handle
            )

    def decode(self, path: Path, requests: tuple[Request, ...]) -> Decoded:
        channel.send(self._connection, (path, requests))
        results: Decoded | None = None
        while results is None:  # a sign of progress
            results = channel.receive(self._connection)
        return results

    def stop(self) -> int:
        self.process.kill()
        self._connection.close()
        return self.process.wait()
