"""`extract`: from a source and a recipe to a dataset in a store."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from reelcache.extract.media.pool import usable_cores
from reelcache.extract.stages import resolve_stages
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.progress import notify
from reelcache.features.datasets import read_source
from reelcache.features.store import Store
from reelcache.features.store.commits import Update, check_extends, commit, latest
from reelcache.features.store.layout import check_name
from reelcache.features.store.snapshots import DIGESTS
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.cluster.devices import parse_gpus
from reelcache.pipelines.cluster.opening import open_cluster
from reelcache.pipelines.extraction.execution import Tally, execute
from reelcache.pipelines.extraction.forecast import forecast
from reelcache.pipelines.extraction.plan import (
    Plan,
    Shard,
    make_plan,
    recorded_revisions,
    stage_records,
)
from reelcache.pipelines.recipes import load_for_any_source, load_recipe


def extract_features(
    source: str | Path,
    store: str | Path,
    *,
    recipe: str | Path = "light",
    name: str | None = None,
    videos: str | Path | None = None,
    labels: str | Path | None = None,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    replace: bool = False,
    prune: bool = False,
    shard: str | None = None,
    gpus: str | None = None,
    scheduler: str | None = None,
    decoders: int | None = None,
) -> dict[str, Any]:
    """Compute what the store lacks of a recipe's stages, and list it under the dataset `name`.

    An item that fails is returned under "failures", and does not stop the others.
    """
    share, target = Shard.parse(shard), Store(store)
    parse_gpus(gpus)
    if not target.exists():
        target.check_vacant()
    found = read_source(source, videos, labels)
    for note in found.notes:
        notify(note)
    name = _default_name(Path(source)) if name is None else name
    history, current, conflicts = latest(target.storage, name)

    recipe_settings = {k: v for k, v in (settings or {}).items() if not _is_batch_size(k)}
    specs = load_recipe(recipe, found.annotations.task, stages, recipe_settings)
    batch_sizes = _batch_sizes(settings or {}, list(specs))
    for stage in specs:
        check_name("a stage", stage)
    resolved = resolve_stages(specs, recorded_revisions(current.stages.values()))
    records = stage_records(resolved)
    update = Update(found.annotations, records, videos=str(found.videos.absolute()))
    update.replace, update.prune = replace, prune
    if not dry_run:
        check_extends(history, current, conflicts, update)

    plan = make_plan(found, resolved, target, current.table(DIGESTS), share)
    update.digests = plan.digests
    if dry_run:
        return {"dataset": name, "dry_run": True, **forecast(plan, records, current)}

    tally = Tally()
    with open_cluster(gpus, scheduler) if any(plan.jobs.values()) else nullcontext() as cluster:
        target = Store.create(store)
        for stage, record in records.items():
            target.add_stage(stage, record)
        try:
            if cluster:
                if not (decoders or scheduler):
                    decoders = max(1, usable_cores() // cluster.size)
                execute(plan, target.location, cluster, batch_sizes, decoders, tally)
        except KeyboardInterrupt:
            # Half of a replacement would break a dataset that works, so that awaits the rerun.
            if not (replace or prune):
                _gather(plan, target, tally, update)
                commit(target.storage, name, update)
            notify("Stopped. What was finished is kept, and the same command goes on from there.")
            raise
    counts = _gather(plan, target, tally, update)
    commit(target.storage, name, update)
    return {
        "dataset": name,
        "stages": counts,
        "failures": _failures_by_item(update.failures),
        "random_weights": [stage for stage, r in records.items() if r.info.get("random_weights")],
        "seconds": {wait: round(seconds, 2) for wait, seconds in tally.waits.items()},
        "pace": max(tally.waits, key=tally.waits.__getitem__, default=None),
    }


def fetch_weights(
    recipe: str | Path = "light",
    *,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Download a recipe's weights, so that `extract` needs no network later."""
    resolved = resolve_stages(load_for_any_source(recipe, stages, settings))
    return {"stages": {name: stage.recipe for name, stage in resolved.items()}}


def _default_name(source: Path) -> str:
    return source.resolve().name if source.is_dir() else source.stem


def _is_batch_size(key: str) -> bool:
    return key.rpartition(".")[2] == "batch_size"


def _batch_sizes(settings: Mapping[str, Any], stages: Sequence[str]) -> dict[str, int]:
    """These change no result, so they go to the engine and not into a stage's settings."""
    sizes: dict[str, int] = {}
    for key in sorted(filter(_is_batch_size, settings), key=len):
        stage, size = key.rpartition(".")[0], str(settings[key])
        if stage and stage not in stages:
            raise unknown("stage", stage, stages)
        if not (size.isdecimal() and int(size)):
            raise UsageError(f"{key} must be a whole number from 1 up, not {size!r}.")
        sizes |= dict.fromkeys([stage] if stage else stages, int(size))
    return sizes


def _gather(plan: Plan, store: Store, tally: Tally, update: Update) -> dict[str, dict[str, int]]:
    """Fill the update, and count. The store itself says what is done, not the workers."""
    counts = {}
    for name, stage in plan.stages.items():
        keys, before = plan.keys[name], plan.stored[name]
        after: StageRows = store.rows(name, stage.fingerprint) if plan.todo[name] else before
        stored = update.keys[name] = {id: key for id, key in keys.items() if key in after}
        # Equal items shared one job, and so share its failure.
        reasons = {keys[id]: reason for id, reason in tally.failures.get(name, {}).items()}
        failures = {id: reasons[key] for id, key in keys.items() if key in reasons}
        if stage.per == "media":
            failures |= plan.unreadable
        failures = update.failures[name] = {
            i: why for i, why in failures.items() if i not in stored
        }
        absent = sum(key not in after.numbers for key in stored.values())
        computed = len(plan.todo[name] & after.numbers.keys())
        counts[name] = {
            "computed": computed,
            "cached": len(stored) - absent - computed,
            "absent": absent,
            "failed": len(failures),
        }
    return counts


def _failures_by_item(failures: Mapping[str, Mapping[str, str]]) -> list[dict[str, Any]]:
    by_item: dict[str, dict[str, str]] = {}
    for stage, reasons in failures.items():
        for id, reason in reasons.items():
            by_item.setdefault(id, {})[stage] = reason
    return [
        {"id": id, "reason": "; ".join(dict.fromkeys(reasons.values())), "stages": list(reasons)}
        for id, reasons in by_item.items()
    ]
