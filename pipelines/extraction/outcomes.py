"""What an extraction achieved. The store itself says what is done, not the workers."""

from collections.abc import Mapping
from typing import Any

from reelcache.features.store.commits import Draft
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.extraction.execution import Tally
from reelcache.pipelines.extraction.plan import Plan

_REMOVED = "its row was removed from the store while this ran"


def has_lost_rows(plan: Plan, after: Mapping[str, StageRows], tally: Tally) -> bool:
    """Whether a row that was cached or computed is gone, as `gc` beside the run can make it."""
    return any(_REMOVED in _failures(plan, name, after[name], tally).values() for name in after)


def record_outcomes(
    plan: Plan, after: Mapping[str, StageRows], tally: Tally, draft: Draft, is_finished: bool
) -> dict[str, Any]:
    """Note each item's outcome in the draft, and return the counts and the failures."""
    counts, reasons = {}, dict[str, dict[str, str]]()
    for name, stage in plan.stages.items():
        keys, rows = plan.keys[name], after[name]
        failures = _failures(plan, name, rows, tally)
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


def _failures(plan: Plan, name: str, rows: StageRows, tally: Tally) -> dict[str, str]:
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
