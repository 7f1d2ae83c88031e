"""One worker's share of an extraction: run the engine, and write its rows straight to the store."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Self, TypeAlias

from reelcache.extract.stages import Job, MediaItem, Outcome, Stage, resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.digests import file_stamp, remembered_digests
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import Store
from reelcache.features.store.layout import DamageError
from reelcache.features.store.part_writer import BadRowError, PartWriter
from reelcache.pipelines.cluster.local import own_cores, stopping
from reelcache.pipelines.extraction.hashing import files_by_role
from reelcache.pipelines.extraction.plan import recorded_revisions

OnOutcome: TypeAlias = Callable[[Outcome, Failure | None], None]


class RowWriter:
    """All that it was given is durable once it is closed, also after an error or Ctrl-C."""

    def __init__(
        self, stages: Mapping[str, Stage], parts: Mapping[str, PartWriter], on_outcome: OnOutcome
    ) -> None:
        self._stages, self._parts, self._on_outcome = stages, parts, on_outcome
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._pending: deque[Future[None]] = deque()

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Waits only if the store is a whole item batch behind."""
        self._pending.append(self._thread.submit(self._write, outcomes))
        while self._pending and (
            len(self._pending) > len(self._parts) + 1 or self._pending[0].done()
        ):
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pending.append(self._thread.submit(self._flush))
        self._thread.shutdown()
        for future in self._pending:
            future.result()

    def _write(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self._on_outcome(outcome, self._store(outcome))

    def _store(self, outcome: Outcome) -> Failure | None:
        item, stage, result = outcome
        if isinstance(result, Failure):
            return result
        if _changed_meanwhile(item):
            return Failure("the file changed while it was being extracted")
        try:
            self._parts[stage].add(self._stages[stage].item_key(item), result)
        except BadRowError as error:
            return Failure(f"the result was refused: {error}")
        return None

    def _flush(self) -> None:
        with ExitStack() as stack:
            for writer in self._parts.values():
                stack.callback(writer.flush)


def _changed_meanwhile(item: MediaItem | Text) -> bool:
    """A file that was still being downloaded, say, must not be stored under its earlier key."""
    if not isinstance(item, MediaItem):
        return False
    with suppress(OSError):
        paths = files_by_role(item.files).items()
        return any(
            _digest(path, file_stamp(path)) != item.digests.get(role) for role, path in paths
        )
    return True


@lru_cache(maxsize=256)
def _digest(path: Path, stamp: str) -> str | OSError:
    return remembered_digests([path])[path]


@dataclass(frozen=True)
class Assignment:
    """What stays the same through a run, so that a worker loads its models once."""

    run_id: str
    store: str
    stages: Mapping[str, Stage]
    settings: Mapping[str, Any]  # the engine's
    decoders: int | None

    def __hash__(self) -> int:
        return hash(self.run_id)


@dataclass
class Report:
    """All that goes back from a task. The rows themselves are in the store."""

    failures: list[tuple[str, str, str]] = field(default_factory=list)  # stage, id, reason
    waits: dict[str, float] = field(default_factory=dict)  # seconds


def run_jobs(
    task: tuple[Assignment, Sequence[Job]],
    device: str,
    on_outcome: OnOutcome = lambda outcome, failure: None,
) -> Report:
    """Every row is durable when this returns, and also when it is interrupted."""
    assignment, jobs = task
    return _worker(assignment, device).run(jobs, on_outcome)


def release_models() -> None:
    _worker.cache_clear()
    _open_engines.close()


_open_engines = ExitStack()


class _Worker:
    def __init__(self, assignment: Assignment, device: str) -> None:
        from reelcache.extract.engine.pipeline import Engine

        self._stages = _resolve_here(assignment.stages)
        decoders = assignment.decoders or own_cores.get()
        engine = Engine(self._stages, device, decoders, **assignment.settings)
        self._engine = _open_engines.enter_context(engine)
        self._store = Store.open(assignment.store)
        self._rows = cache(lambda name: self._store.rows(name, self._stages[name].fingerprint))

    def run(self, jobs: Sequence[Job], on_outcome: OnOutcome) -> Report:
        report, waited = Report(), dict(self._engine.waits)

        def note(outcome: Outcome, failure: Failure | None) -> None:
            if failure:
                report.failures.append((outcome.stage, outcome.item.id, failure.reason))
            on_outcome(outcome, failure)

        parts = {
            name: self._part_writer(name) for name in set[str]().union(*{j.wanted for j in jobs})
        }
        with (
            RowWriter(self._stages, parts, note) as writer,
            closing(self._engine.run_in_batches(self._with_inputs(jobs))) as batches,
        ):
            for outcomes in batches:
                writer.add(outcomes)
                if stopping.is_set():
                    break
        report.waits = {wait: total - waited[wait] for wait, total in self._engine.waits.items()}
        return report

    def _part_writer(self, name: str) -> PartWriter:
        provenance = partial(self._engine.provenance, name)
        fingerprint = self._stages[name].fingerprint
        return self._store.part_writer(name, fingerprint, provenance, self._rows(name).schema)

    def _with_inputs(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Hand over cached rows, such as detections, that would otherwise be computed again."""
        for job in jobs:
            known = {}
            for name in {n for want in job.wanted for n in self._stages[want].stored_inputs}:
                key = self._stages[name].item_key(job.item)
                if name not in job.wanted and key in self._rows(name):
                    try:
                        row = self._rows(name).read(key)
                    except DamageError:  # the engine computes it afresh
                        continue
                    if not isinstance(row, Absent):
                        known[name] = row
            yield replace(job, known=known) if known else job


@cache
def _worker(assignment: Assignment, device: str) -> _Worker:
    release_models()  # those of a run whose driver was killed
    return _Worker(assignment, device)


def _resolve_here(planned: Mapping[str, Stage]) -> dict[str, Stage]:
    """Find the weights on this machine, and make sure that they are the planned ones."""
    revisions = recorded_revisions(planned.values())
    stages = resolve_stages({name: stage.recipe for name, stage in planned.items()}, revisions)
    for name, stage in stages.items():
        if stage.fingerprint != planned[name].fingerprint:
            raise UsageError(
                f"A worker has other weights or another reelcache version for {name} than the "
                "machine that planned the run. Give every machine the same."
            )
    return stages
