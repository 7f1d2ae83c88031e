"""Feeds the engine: files are decoded ahead, and taken in the order in which they are ready."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from queue import Full, Queue
from typing import NamedTuple, TypeAlias

from reelcache.extract.items import Job, Result
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Frames, Piece, Request, Sound, Span
from reelcache.features.common.rows import Absent, Failure

Answers: TypeAlias = dict[str, Frames | Sound | Absent | Failure]  # by stage


@dataclass(eq=False)
class Work:
    """A job on its way through the engine."""

    job: Job
    stages: Sequence[str]  # to compute: the wanted ones, and inputs that are not known
    results: dict[str, Result]
    requests: dict[str, tuple[Path, Request]] = field(default_factory=dict)  # by stage
    parts: dict[str, list[Result]] = field(default_factory=dict)  # of streamed stages, so far
    held: Answers = field(default_factory=dict)  # until all its files are decoded
    open_files: int = 0


class Step(NamedTuple):
    """What can be computed now: pieces of streamed stages, and in the last step all the others."""

    work: Work
    answers: Answers
    last: bool
    pieces: dict[str, Result]  # what streamed stages have made of this step

    @property
    def size(self) -> int:
        return sum(map(_size, self.answers.values()))


_Waiting: TypeAlias = dict[Span | None, list[Work]]  # for one file


class Intake:
    def __init__(self, pool: DecoderPool) -> None:
        self._pool, self._most_ahead = pool, 2 * pool.processes + 1
        # A full queue holds up the decoders, so a video of any length takes bounded memory.
        self._arrivals: Queue[tuple[Path, _Waiting, Piece] | BaseException] = Queue(
            self._most_ahead
        )
        self._futures: set[Future[None]] = set()
        self._open_files, self._abandoned = 0, False

    def steps(self, works: Iterable[Work]) -> Generator[Step, None, None]:
        """Neighbours that read the same file, as its segments do, share one opening of it."""
        try:
            for file, neighbours in groupby(works, _first_file):
                if file is None:
                    yield from (Step(work, {}, True, {}) for work in neighbours)
                    continue
                self._submit(neighbours)
                while self._open_files >= self._most_ahead:
                    yield from self._receive()
            while self._open_files:
                yield from self._receive()
        finally:
            self._abandoned = True
            for future in list(self._futures):
                future.cancel()

    def _submit(self, works: Iterable[Work]) -> None:
        waiting: dict[Path, _Waiting] = defaultdict(dict)
        requests: dict[Path, list[Request]] = defaultdict(list)
        for work in works:
            for path, request in work.requests.values():
                requests[path].append(request)
            for path, span in {(path, request.span) for path, request in work.requests.values()}:
                waiting[path].setdefault(span, []).append(work)
                work.open_files += 1
        for path, asked in requests.items():
            future = self._pool.stream(path, asked, partial(self._deliver, path, waiting[path]))
            self._futures.add(future)
            future.add_done_callback(self._finished)
            self._open_files += 1

    def _receive(self) -> Iterator[Step]:
        arrival = self._arrivals.get()
        if isinstance(arrival, BaseException):
            raise arrival
        path, waiting, piece = arrival
        for work in waiting.pop(piece.span) if piece.last else waiting[piece.span]:
            answers: Answers = {}
            for stage, (file, request) in work.requests.items():
                if file == path and request in piece.results:
                    (answers if request.streamed else work.held)[stage] = piece.results[request]
            work.open_files -= piece.last
            if not work.open_files:
                answers, work.held = answers | work.held, {}
            yield Step(work, answers, not work.open_files, {})
        self._open_files -= not waiting

    # The rest runs on the pool's threads.

    def _deliver(self, path: Path, waiting: _Waiting, piece: Piece) -> None:
        if not self._put((path, waiting, piece)):
            raise CancelledError

    def _finished(self, future: Future[None]) -> None:
        self._futures.discard(future)
        if not future.cancelled() and (error := future.exception()):
            self._put(error)

    def _put(self, arrival: tuple[Path, _Waiting, Piece] | BaseException) -> bool:
        while not self._abandoned:
            with suppress(Full):
                self._arrivals.put(arrival, timeout=0.1)
                return True
        return False


def _first_file(work: Work) -> Path | None:
    return next((path for path, _ in work.requests.values()), None)


def _size(answer: Frames | Sound | Absent | Failure) -> int:
    if isinstance(answer, Frames):
        return answer.pixels.nbytes
    return sum(window.nbytes for window in answer.windows) if isinstance(answer, Sound) else 0
