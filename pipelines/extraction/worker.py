"""One worker's share of an extraction: run the engine, and write its rows straight to the store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from reelcache.extract.stages import Job, Outcome, Stage, resolve_stages
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import Store
from reelcache.features.store.layout import DamageError
from reelcache.features.store.part_writer import PartWriter
from reelcache.pipelines.cluster.interface import stopping
from reelcache.pipelines.extraction.plan import recorded_revisions
from reelcache.pipelines.extraction.writing import OnOutcome, RowWriter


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
        engine = Engine(self._stages, device, assignment.decoders, **assignment.settings)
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
            closing(self._engine.run_in_lots(self._with_inputs(jobs))) as lots,
        ):
            for outcomes in lots:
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
