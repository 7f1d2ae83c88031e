"""Runs a plan's jobs on a cluster, with progress."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelcache.extract.stages import Job, Outcome
from reelcache.features.common.progress import Advance, progress
from reelcache.features.common.rows import Failure
from reelcache.features.store.part_writer import PART_SECONDS
from reelcache.pipelines.cluster.interface import Cluster, ThisProcess
from reelcache.pipelines.extraction.plan import Plan
from reelcache.pipelines.extraction.worker import Assignment, release_models, run_jobs

_UNITS = {"media": "files", "text": "texts"}
_SMALLEST_TASK = {"media": 2, "text": 1024}


@dataclass
class Tally:
    """What the workers have reported so far. It outlives an interruption."""

    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # stage -> id -> reason
    waits: Counter[str] = field(default_factory=Counter)

    def fail(self, stage: str, id: str, reason: str) -> None:
        self.failures.setdefault(stage, {})[id] = reason


def execute(
    plan: Plan,
    store: str,
    cluster: Cluster,
    settings: Mapping[str, Any],
    decoders: int | None,
    tally: Tally,
) -> None:
    settings = {f"{k}.batch_size" if k in plan.stages else k: v for k, v in settings.items()}
    assignment = Assignment(secrets.token_hex(8), store, plan.stages, settings, decoders)
    try:
        for per, jobs in plan.jobs.items():
            with progress(f"Extracting {per}", len(jobs), _UNITS[per]) as advance:
                if isinstance(cluster, ThisProcess):
                    _run_here(assignment, jobs, cluster.device, advance, tally)
                else:
                    _spread(assignment, jobs, _SMALLEST_TASK[per], cluster, advance, tally)
    finally:
        cluster.on_each_worker(release_models)


def _run_here(
    assignment: Assignment, jobs: Sequence[Job], device: str, advance: Advance, tally: Tally
) -> None:
    """One unbroken stream, so that the decoders never run dry."""
    remaining = {job.item.id: len(job.wanted) for job in jobs}

    def on_outcome(outcome: Outcome, failure: Failure | None) -> None:
        id = outcome.item.id
        if failure:
            tally.fail(outcome.stage, id, failure.reason)
        remaining[id] -= 1
        if not remaining[id]:
            advance()

    if jobs:
        tally.waits.update(run_jobs((assignment, jobs), device, on_outcome).waits)


def _spread(
    assignment: Assignment,
    jobs: Sequence[Job],
    smallest: int,
    cluster: Cluster,
    advance: Advance,
    tally: Tally,
) -> None:
    """Tasks grow until each fills a part, and shrink at the end so that workers finish together."""
    size = smallest
    started_at: dict[int, float] = {}

    def tasks() -> Iterator[tuple[Assignment, Sequence[Job]]]:
        start = 0
        while start < len(jobs):
            fair_share = (len(jobs) - start) // max(cluster.size, 1)
            share = jobs[start : start + max(smallest, min(size, fair_share))]
            started_at[id(share)] = time.monotonic()
            start += len(share)
            yield assignment, share

    for (_, share), report in cluster.map(run_jobs, tasks()):
        seconds = time.monotonic() - started_at.pop(id(share))
        size = int(len(share) * min(4, 0.9 * PART_SECONDS / seconds))
        for failure in report.failures:
            tally.fail(*failure)
        tally.waits.update(report.waits)
        advance(len(share))
