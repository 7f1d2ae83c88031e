"""Decoder processes, so that decoding overlaps with the caller and a crash costs one file.

They are plain subprocesses: `multiprocessing` would rerun the user's script, or fork a process
that holds CUDA, and refuses to start inside a dask worker.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from reelcache.extract.media import channel
from reelcache.extract.media.requests import Decoded, Piece, Request, Span
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Failure

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc hands each frame's memory back to the system, to fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}
_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's time and its period; "max" is no limit


def usable_cores() -> int:
    """A container sees all its host's cores, though it may have the time and memory for few."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        time, period = map(int, _QUOTA.read_text().split())
        count = min(count or 1, math.ceil(time / period))
    return count or 1


class DecoderPool:
    """Processes start on demand. One that makes no progress for `patience` seconds is replaced."""

    def __init__(
        self,
        processes: int | None = None,
        patience: float = 120,
        allocate: channel.Allocate = channel.plain_buffer,
    ) -> None:
        self.processes = processes or usable_cores()
        self._patience, self._allocate = patience, allocate
        self._threads = ThreadPoolExecutor(self.processes, thread_name_prefix="decoder")
        self._lock = threading.Lock()
        self._workers: dict[int, _Worker] = {}  # by the thread that talks to it
        self._closed = False

    def submit(self, path: str | Path, requests: Iterable[Request]) -> Future[Decoded]:
        """For requests that are not streamed. The caller bounds how many results are waiting."""
        return self._threads.submit(self._collect, Path(path).absolute(), tuple(requests))

    def stream(
        self, path: str | Path, requests: Iterable[Request], deliver: Callable[[Piece], None]
    ) -> Future[None]:
        """Calls `deliver` on a thread of the pool. While that call blocks, so does the decoder."""
        return self._threads.submit(self._decode, Path(path).absolute(), tuple(requests), deliver)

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

    def _collect(self, path: Path, requests: tuple[Request, ...]) -> Decoded:
        if any(request.streamed for request in requests):
            raise ValueError("A request at a fixed rate is answered in pieces: use `stream`.")
        results: Decoded = {}
        self._decode(path, requests, lambda piece: results.update(piece.results))
        return results

    def _decode(
        self, path: Path, requests: tuple[Request, ...], deliver: Callable[[Piece], None]
    ) -> None:
        unanswered: dict[Span | None, list[Request]] = {}
        for request in requests:
            unanswered.setdefault(request.span, []).append(request)

        def receive(piece: Piece) -> None:
            deliver(piece)
            if piece.last:
                del unanswered[piece.span]

        reason = self._ask((path, requests), receive)
        for span, asked in unanswered.items():
            deliver(Piece(span, dict.fromkeys(asked, Failure(reason)), True))

    def _ask(self, question: tuple[Path, Any], receive: Callable[[Any], None]) -> str:
        """Hands on each answer. Returns why they stopped short, or nothing."""
        worker = self._worker()
        try:
            channel.send(worker.connection, question)
            while not isinstance(sent := channel.receive(worker.connection, self._allocate), str):
                if sent is not None:  # more than a sign of progress
                    receive(sent)
                del sent
            return sent
        except BlockingIOError:
            worker.stop()
            return f"the decoder hung: no progress in {self._patience:g} s"
        except (EOFError, ConnectionError):
            return f"the decoder crashed ({worker.stop()})"
        except BaseException:
            worker.stop()  # it is in the middle of this file
            raise

    def _worker(self) -> "_Worker":
        """This thread's process. No file is to blame if it cannot start."""
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = self._workers.get(thread)
            if worker and worker.process.poll() is None:
                return worker
            if worker:
                worker.stop()
            worker = self._workers[thread] = _Worker(self._patience)
        try:
            channel.receive(worker.connection)
        except (EOFError, OSError):
            raise MediaError(
                f"A decoder process could not start ({worker.stop()}). `reelcache doctor` checks "
                "the installation, and --decoders N starts fewer."
            ) from None
        return worker


class _Worker:
    def __init__(self, patience: float) -> None:
        self.connection, theirs = socket.socketpair()
        self.connection.setblocking(True)
        channel.limit_silence(self.connection, patience)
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

    def stop(self) -> str:
        """How it ended."""
        self.process.kill()
        self.connection.close()
        status = self.process.wait()
        return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
