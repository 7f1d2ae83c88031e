"""Runs a plan's jobs on a cluster, and asks the store, not the workers, what is done."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelcache.extract.stages import Job, Outcome
from reelcache.features.common.progress import Advance, progress
from reelcache.features.common.rows import Failure
from reelcache.features.store.commits import Draft
from reelcache.features.store.part_writer import PART_SECONDS
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.cluster.local import Cluster, ThisProcess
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


_REMOVED = "its row was removed from the store while this ran"


def has_lost_rows(plan: Plan, after: Mapping[str, StageRows], tally: Tally) -> bool:
    """Whether a row that was cached or computed is gone, as `gc` beside the run can make it."""
    return any(
        _REMOVED in failure_reasons(plan, name, after[name], tally).values() for name in after
    )


def record_outcomes(
    plan: Plan, after: Mapping[str, StageRows], tally: Tally, draft: Draft, is_finished: bool
) -> dict[str, Any]:
    """Note each item's outcome in the draft, and return the counts and the failures."""
    counts, reasons = {}, dict[str, dict[str, str]]()
    for name, stage in plan.stages.items():
        keys, rows = plan.keys[name], after[name]
        failures = failure_reasons(plan, name, rows, tally)
        stored = {id: k for id, k in keys.items() if id not in failures} if failures else keys
        if stage.per == "media":
            done = list(stored)
        else:  # texts are many, so they are noted by their questions
            broken = {id.rpartition("/")[0] for id in failures}
            questions = (id for id in draft.source.questions if id not in broken)
            done = [id for id in questions if f"{id}/0" in stored or id in stored]
        if not is_finished:
            failures = {id: reason for id, reason in failures.items() if reason != _REMOVED}
        draft.record(name, dict.fromkeys(done, True), failures, stored)

        absent = sum(key not in rows.numbers for key in stored.values()) if rows.absent else 0
        computed = len(plan.todo[name] & rows.numbers.keys())
        counts[name] = {
            "computed": computed,
            "cached": len(stored) - absent - computed,
            "absent": absent,
            "failed": len(failures),
        }
        for id, reason in failures.items():
            reasons.setdefault(id, {})[name] = reason
    by_item = [
        {"id": id, "reason": "; ".join(dict.fromkeys(why.values())), "stages": list(why)}
        for id, why in reasons.items()
    ]
    return {"stages": counts, "failures": by_item}


def failure_reasons(plan: Plan, name: str, rows: StageRows, tally: Tally) -> dict[str, str]:
    """The reason for each item without a row."""
    keys, stage = plan.keys[name], plan.stages[name]
    is_complete = name in plan.complete and rows is plan.stored[name]
    lacking = set() if is_complete else rows.lacking(keys.values())
    # Equal items, and equal stages, shared one job, and so share its failure.
    twins = [other for other, s in plan.stages.items() if s.fingerprint == stage.fingerprint]
    by_key = {keys[id]: why for twin in twins for id, why in tally.failures.get(twin, {}).items()}
    unreadable = plan.unreadable if stage.per == "media" else {}
    failures = {
        id: by_key.get(key) or unreadable.get(id, _REMOVED)
        for id, key in (keys.items() if lacking else ())
        if key in lacking
    }
    return failures | {id: reason for id, reason in unreadable.items() if id not in keys}
