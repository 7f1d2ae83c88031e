"""Runs stages fused: one decode for all of them, ahead of the models, in batches across items."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain, groupby
from pathlib import Path
from queue import Full, Queue
from typing import Any, NamedTuple, NotRequired, Self, TypeAlias, TypedDict

import torch

from reelcache.extract.engine.device import (
    Transfers,
    as_current,
    check_device,
    count_lanes,
    keep_freed_memory,
    lanes,
    profile_of,
)
from reelcache.extract.engine.loaded_stage import LoadedStage
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import settings_by_stage
from reelcache.extract.extractor import Sample
from reelcache.extract.items import Job, MediaItem, Outcome, Result
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Frames, Piece, Request, Sound, Span
from reelcache.extract.stages import Stage
from reelcache.features.clips import has_rate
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
        self._pool, self._max_ahead = pool, 2 * pool.processes + 1
        # A full queue holds up the decoders, so a video of any length takes bounded memory.
        self._arrivals: Queue[tuple[Path, _Waiting, Piece] | BaseException] = Queue(self._max_ahead)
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
                while self._open_files >= self._max_ahead:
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


_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "av", "decord", "detectron2", "spacy")


class Provenance(TypedDict):
    """How a stage's rows were computed, beyond what its fingerprint holds. Each part stores it."""

    device: str
    libraries: dict[str, str]
    precision: NotRequired[str]
    batch_size: NotRequired[int]


class _Task(NamedTuple):
    """One stage on one item batch."""

    stage: str
    batch: Sequence[Step]
    samples: dict[int, Sample | Result | None] | None = None  # by step, if they are made already


class Engine:
    def __init__(
        self,
        stages: Mapping[str, Stage],
        device: str | torch.device = "cpu",
        decoders: int | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those of `EngineSettings`, as `key` or `stage.key`."""
        self.stages, self.device = stages, torch.device(device)
        self.waits = {"decoding": 0.0, "models": 0.0}  # seconds
        self._settings, self._profile = settings_by_stage(settings, stages), profile_of(self.device)
        check_device(self.device)
        if not self._profile.asynchronous:
            keep_freed_memory()
        self._pool = DecoderPool(decoders, allocate=Transfers(self.device).host_buffer)
        self._threads = ThreadPoolExecutor(self._pool.processes, thread_name_prefix="prepare")
        self._loaded: dict[str, LoadedStage] = {}
        self._made_of_pieces = {
            name
            for name, stage in stages.items()
            if stage.inputs
            and all(has_rate(stages[source].recipe) for source in stage.inputs)
            and stage.extractor().takes_raw_rows
        }
        self._needs = cache(self._work_out_needs)

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        """One outcome for each wanted stage of each job, as they become ready."""
        with closing(self.run_in_batches(jobs)) as batches:
            yield from chain.from_iterable(batches)

    def run_in_batches(self, jobs: Iterable[Job]) -> Generator[list[Outcome], None, None]:
        """The same, by stage and item batch. Jobs are pulled a bounded number ahead."""
        with ExitStack() as stack:
            if self._profile.asynchronous:  # torch's threads would take the decoders' cores
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            steps = stack.enter_context(closing(Intake(self._pool).steps(map(self._start, jobs))))
            yield from filter(None, self._run_tasks(self._tasks(steps)))

    def provenance(self, stage: str) -> Provenance:
        on_gpu = self.device.type == "cuda"
        device = torch.cuda.get_device_name(self.device) if on_gpu else self.device.type
        facts = Provenance(device=device, libraries=_library_versions())
        for runner in self._loaded[stage].runtime.runners if stage in self._loaded else ():
            facts["precision"], facts["batch_size"] = runner.fast.precision, runner.batch_size
        return facts

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)
        for loaded in self._loaded.values():
            loaded.runtime.close()
        self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, job: Job) -> Work:
        stages, usable = self._needs(job.wanted, frozenset(job.known))
        work = Work(job, stages, {name: job.known[name] for name in usable})
        for name in stages:
            loaded = self._load(name)
            if not (loaded.request and isinstance(job.item, MediaItem)):
                continue
            if path := job.item.file(loaded.extractor.reads):
                work.requests[name] = path, replace(loaded.request, span=job.item.span)
        return work

    def _work_out_needs(
        self, wanted: frozenset[str], known: frozenset[str]
    ) -> tuple[list[str], set[str]]:
        """The stages to compute, in order, and the known rows that spare computing others."""
        needed, used = set(wanted), set[str]()
        for name, stage in reversed(list(self.stages.items())):
            if name in needed:
                usable = known.intersection(
                    () if name in self._made_of_pieces else stage.stored_inputs
                )
                used |= usable
                needed |= set(stage.inputs) - usable
        return [name for name in self.stages if name in needed], used

    def _load(self, name: str) -> LoadedStage:
        if name not in self._loaded:
            stage = self.stages[name]
            # It happens while an item batch is being filled.
            with as_current(self.device), self._timed("decoding", sign=-1):
                own_code = "source" in stage.identity
                runtime = Runtime(name, self.device, self._settings[name], own_code)
                self._loaded[name] = LoadedStage(stage, runtime)
        return self._loaded[name]

    def _next_batch(self, steps: Iterator[Step]) -> list[Step]:
        batch: list[Step] = []
        media = size = 0
        with self._timed("decoding"):
            for step in steps:
                batch.append(step)
                if isinstance(step.work.job.item, MediaItem):
                    media, size = media + 1, size + step.size
                    if media >= self._profile.max_media or size >= self._profile.max_bytes:
                        break
                elif len(batch) >= self._profile.max_texts:
                    break
        return batch

    def _tasks(self, steps: Iterator[Step]) -> Iterator[_Task]:
        """On a GPU, the stages that read others come after the next item batch's first stage.

        The host must wait for their inputs, and the device has that to work on meanwhile.
        """
        postponed: list[_Task] = []
        while batch := self._next_batch(steps):
            needed = {name for step in batch for name in step.work.stages}
            tasks = [_Task(name, batch) for name in self.stages if name in needed]
            if self._profile.asynchronous:
                first = [
                    self._begun(t, self._threads) for t in tasks if not self.stages[t.stage].inputs
                ]
                readers = [task for task in tasks if self.stages[task.stage].inputs]
                tasks, postponed = [*first[:1], *postponed, *first[1:]], readers
            yield from tasks
            del batch, tasks  # their frames' memory serves the next
        yield from postponed

    def _begun(self, task: _Task, threads: Executor) -> _Task:
        """With its samples made, and other threads preparing them."""
        loaded = self._loaded[task.stage]
        return task._replace(
            samples={
                number: loaded.prepare_ahead(each, threads) if isinstance(each, Sample) else each
                for number, each in self._samples(task).items()
            }
        )

    def _run_tasks(self, tasks: Iterator[_Task]) -> Iterator[list[Outcome]]:
        """On a GPU, each task is queued before the host waits for the one before it."""
        running: deque[tuple[_Task, Callable[[], list[Outcome]]]] = deque()

        def finish_oldest() -> list[Outcome]:
            with as_current(self.device), self._timed("models"):
                return running.popleft()[1]()

        try:
            for task in tasks:
                inputs = self.stages[task.stage].inputs
                if any(t.batch is task.batch and t.stage in inputs for t, _ in running):
                    yield finish_oldest()
                with as_current(self.device), self._timed("models"):
                    running.append((task, self._launch(task)))
                del task
                if len(running) > self._profile.asynchronous:
                    yield finish_oldest()
        except Exception:
            with suppress(Exception):  # what was already computed is kept
                yield finish_oldest() if running else []
            raise
        if running:
            yield finish_oldest()

    def _launch(self, task: _Task) -> Callable[[], list[Outcome]]:
        name, loaded = task.stage, self._loaded[task.stage]
        if not self._profile.asynchronous and not loaded.runtime.own_code:
            # A lane has a core's threads. With all of them, each step would wait for a decoder.
            task = self._begun(task, lanes(count_lanes(self._profile.max_lanes)))
        samples = self._samples(task) if task.samples is None else task.samples
        pending = loaded.start([s for s in samples.values() if isinstance(s, Sample)])

        def finish() -> list[Outcome]:
            computed, outcomes, streamed = iter(pending()), [], self._is_streamed(name)
            for number, sample in samples.items():
                work, _, last, pieces = task.batch[number]
                result = next(computed) if isinstance(sample, Sample) else sample
                if streamed:
                    if result is not None:
                        pieces[name] = result
                        work.parts.setdefault(name, []).append(loaded.stored(result))
                    result = loaded.joined(work.parts.pop(name)) if last else None
                if result is not None:
                    work.results[name] = result
                    if name in work.job.wanted:
                        outcomes.append(Outcome(work.job.item, name, loaded.stored(result)))
            return outcomes

        return finish

    def _is_streamed(self, name: str) -> bool:
        request = self._loaded[name].request
        return name in self._made_of_pieces or bool(request and request.streamed)

    def _samples(self, task: _Task) -> dict[int, Sample | Result | None]:
        loaded, streamed = self._loaded[task.stage], self._is_streamed(task.stage)
        return {
            number: self._sample(loaded, step, streamed)
            for number, step in enumerate(task.batch)
            if task.stage in step.work.stages and (streamed or step.last)
        }

    def _sample(self, loaded: LoadedStage, step: Step, streamed: bool) -> Sample | Result | None:
        """Or what stands in for the result. None: this step has no piece of a streamed stage."""
        work, rows = step.work, []
        for source in loaded.extractor.inputs:
            row = step.pieces.get(source) if streamed else work.results[source]
            if row is None or isinstance(row, Absent | Failure):
                return row
            rows.append(row)
        if not loaded.request:
            return Sample(work.job.item, None, tuple(rows), streamed)
        if loaded.name not in work.requests:
            return Failure(f"it has no {loaded.extractor.reads} file")
        answer = step.answers.get(loaded.name)
        if answer is None or isinstance(answer, Absent | Failure):
            return answer
        return Sample(work.job.item, answer, tuple(rows), streamed)

    @contextmanager
    def _timed(self, wait: str, sign: int = 1) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waits[wait] += sign * (time.perf_counter() - started)


@cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
