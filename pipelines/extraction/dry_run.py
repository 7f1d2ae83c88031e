"""`extract --dry-run`: what a plan would compute, why, and how many bytes that would take."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from reelcache.extract.stages import Job
from reelcache.features.common.errors import some
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import StageRecord
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.commits import changed_settings
from reelcache.features.store.legacy.models import is_correction
from reelcache.features.store.records import Version
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.cluster.local import local_devices
from reelcache.pipelines.extraction.plan import Plan

_SAMPLED_TEXTS = 64
_MAX_SAMPLED_FILES = 3  # the first that gives a row is enough


def estimate_work(
    plan: Plan, records: Mapping[str, StageRecord], before: Version, gpus: str | None = None
) -> dict[str, Any]:
    current = Catalog(before)
    row_bytes = {name: _mean_row_bytes(rows) for name, rows in plan.stored.items() if rows.numbers}
    unknown = {name for name in plan.stages if plan.todo[name] and name not in row_bytes}
    if unknown:
        row_bytes |= _sample_row_bytes(plan, unknown, gpus)
    stages, failed = {}, set[str]()
    for name, record in records.items():
        keys, rows, todo = plan.keys[name], plan.stored[name], plan.todo[name]
        twins = (n for n, other in records.items() if other.fingerprint == record.fingerprint)
        planned = set().union(*(plan.todo[twin] for twin in twins))
        coming = {id for id, key in keys.items() if key in rows or key in planned}
        lacking = plan.unreadable.keys() - coming if record.per == "media" else set()
        absent = sum(key in rows.absent for key in keys.values())
        failed |= lacking
        stages[name] = {
            "computed": len(todo),
            "cached": len(coming) - absent - len(todo),
            "absent": absent,
            "failed": len(lacking),
            "bytes": round(len(todo) * row_bytes.get(name, 0)),
            "why": _why(name, record, plan, current),
        }
    failures = [{"id": id, "reason": why} for id, why in plan.unreadable.items() if id in failed]
    return {"stages": stages, "failures": failures}


def _why(name: str, record: StageRecord, plan: Plan, current: Catalog) -> str:
    old = current.version.stages.get(name)
    if old and old.fingerprint != record.fingerprint:
        if is_correction(old, record):
            return "an earlier release computed it otherwise"
        return f"{some(changed_settings(old, record), 3)} (needs --replace)"
    if not plan.todo[name]:
        return ""
    if not old:
        return "a new stage"
    keys, failed = current.keys(name), current.failures(name)
    listed = {id: keys[id] for id in current.expected(name, keys)}
    counts = dict.fromkeys(["new", "changed", "failed before", "lost from the store"], 0)
    for id, key in plan.keys[name].items():
        if key in plan.todo[name]:
            if id in listed:
                counts["lost from the store" if listed[id] == key else "changed"] += 1
            else:
                counts["failed before" if id in failed else "new"] += 1
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.items() if count)


def _mean_row_bytes(rows: StageRows) -> float:
    return sum(
        float(rows.lengths(name).mean()) * math.prod(inner_shape) * dtype.itemsize
        for name, dtype, inner_shape in rows.schema or ()
    )


def _sample_row_bytes(plan: Plan, stages: set[str], gpus: str | None) -> dict[str, float]:
    """Only a model knows its output's size, so run it on a file or a few texts, storing nothing."""
    from reelcache.extract.engine.pipeline import Engine

    texts = plan.jobs.get("text", [])
    rounds = [texts[:: max(1, len(texts) // _SAMPLED_TEXTS)]]
    rounds += [[job] for job in plan.jobs.get("media", [])[:_MAX_SAMPLED_FILES]]
    sizes: dict[str, list[int]] = {}
    with Engine(plan.stages, local_devices(gpus)[0]) as engine:
        for jobs in rounds:
            open_stages = stages - sizes.keys()
            trimmed = [Job(job.item, job.wanted & open_stages) for job in jobs]
            for _, stage, result in engine.run(job for job in trimmed if job.wanted):
                if not isinstance(result, Absent | Failure):
                    sizes.setdefault(stage, []).append(sum(a.nbytes for a in result.values()))
    return {stage: float(np.mean(sampled)) for stage, sampled in sizes.items()}
