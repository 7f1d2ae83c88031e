"""`gc`: removing the datasets and fingerprints that are named, and what writers abandoned."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.store.history import History
from reelcache.features.store.layout import DATASETS, dataset_folder, stage_folder
from reelcache.features.store.legacy.format_1 import OldSnapshot
from reelcache.features.store.parts import finished_parts
from reelcache.features.store.run_references import Hold, read_holds
from reelcache.features.store.storage import TEMPORARY_PREFIX
from reelcache.features.store.store import Store

ABANDONED_SECONDS = 24 * 3600
_SHORTEST_PREFIX = 6


def gc(
    store: str | Path,
    *,
    datasets: Sequence[str] = (),
    fingerprints: Sequence[str] = (),
    ignore_runs: bool = False,
    yes: bool = False,
) -> dict[str, Any]:
    """List the named datasets and fingerprints, and old leftovers. With `yes`, remove them."""
    opened = Store.open(store)
    for name in set(datasets) - set(opened.datasets):
        raise unknown("dataset", name, opened.datasets)
    named = [folder for prefix in fingerprints for folder in _find(opened, prefix)]
    if named:
        _check_unused(opened, set(named), set(opened.datasets) - set(datasets))
    removed = {folder.rpartition("/")[2] for folder in named}
    holds = [
        hold
        for hold in read_holds(opened.storage)
        if hold.dataset in datasets or removed.intersection(hold.fingerprints)
    ]
    if not ignore_runs:
        _check_no_runs(holds)
    paths = dict.fromkeys(map(dataset_folder, datasets), "named dataset")
    paths |= dict.fromkeys(named, "named fingerprint")
    for path in paths.keys() & _of_format_1(opened) if paths else ():
        paths[path] += "; a run that reelcache 0.1 trained may need it, and left no note"
    paths |= dict.fromkeys(_abandoned(opened, named), "unfinished, and untouched for a day")
    entries = [
        {"path": path, "reason": reason, "bytes": sum(opened.storage.sizes(path).values())}
        for path, reason in paths.items()
    ]
    if yes:
        for name in datasets:
            # Heads last: if this is interrupted, no older version must take their place.
            snapshots = History(opened.storage, name).snapshots.values()
            for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.depth):
                opened.storage.remove(snapshot.path)
        for path in (*paths, *(hold.path for hold in holds if hold.dataset in datasets)):
            opened.storage.remove(path)
    return {"entries": entries, "removed": yes}


def _find(store: Store, prefix: str) -> list[str]:
    """The folders that a fingerprint names. It may be shortened, and may follow `stage/`."""
    stage, _, digits = prefix.rpartition("/")
    known = list(store.fingerprints())
    found = [
        (name, full) for name, full in known if full.startswith(digits) and stage in ("", name)
    ]
    if not found:
        raise unknown("fingerprint", prefix, (stage_folder(name, f[:12]) for name, f in known))
    if len(digits) < _SHORTEST_PREFIX or len({full for _, full in found}) > 1:
        raise UsageError(f"Give more digits of fingerprint {prefix!r}, as `reelcache ls` shows it.")
    return [stage_folder(*pair) for pair in found]


def _check_unused(store: Store, folders: set[str], remaining: set[str]) -> None:
    for name in sorted(remaining):
        history = History(store.storage, name)
        history.require_sound_heads()
        stages = [item for head in history.heads for item in history.snapshots[head].stages.items()]
        used = {stage_folder(stage, record.fingerprint) for stage, record in stages}
        extracted = {record.fingerprint for _, record in stages if record.recipe}
        used |= {folder for folder in folders if folder.rpartition("/")[2] in extracted}
        if used & folders:
            raise UsageError(
                f"Dataset {name!r} uses {some(sorted(used & folders))}. Name the dataset too, or "
                "point it at other features with `extract --replace`."
            )


def _check_no_runs(holds: Sequence[Hold]) -> None:
    if runs := sorted({f"{hold.run} on {hold.host}" for hold in holds if not hold.is_deleted}):
        raise UsageError(
            f"Runs were trained on this, and could no longer be evaluated: {some(runs)}. "
            "Delete them first, or give --ignore-runs."
        )


def _of_format_1(store: Store) -> Iterator[str]:
    """The folders of the datasets that reelcache 0.1 wrote, and of all their stages."""
    for history in (History(store.storage, name) for name in store.datasets):
        for snapshot in history.snapshots.values():
            if isinstance(snapshot, OldSnapshot):
                yield history.folder
                yield from (stage_folder(n, r.fingerprint) for n, r in snapshot.stages.items())


def _abandoned(store: Store, skipped: Sequence[str]) -> Iterator[str]:
    storage = store.storage
    leftovers = [
        f"{DATASETS}/{path}"
        for path in storage.sizes(DATASETS)
        if path.rpartition("/")[2].startswith(TEMPORARY_PREFIX)
    ]
    for folder in {stage_folder(*pair) for pair in store.fingerprints()} - set(skipped):
        parts = finished_parts(storage, folder)
        names = (
            n for n in storage.children(folder) if n.isalnum() or n.startswith(TEMPORARY_PREFIX)
        )
        leftovers += [path for name in names if (path := f"{folder}/{name}") not in parts]
    for path in sorted(leftovers):
        with suppress(FileNotFoundError):  # a live writer has moved on
            if time.time() - storage.last_touched(path) > ABANDONED_SECONDS:
                yield path
