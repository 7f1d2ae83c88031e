"""`gc`: removing the datasets and fingerprints that are named, and what writers abandoned."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.progress import notify
from reelcache.features.store.history import History
from reelcache.features.store.layout import DATASETS, DamageError, dataset_folder, stage_folder
from reelcache.features.store.legacy.format_1 import OldSnapshot
from reelcache.features.store.parts import ERASED, Part, finished_parts, read_parts, replace_part
from reelcache.features.store.run_references import describe_runs, read_run_references
from reelcache.features.store.selection import keys_of_every_version
from reelcache.features.store.storage import TEMPORARY_PREFIX
from reelcache.features.store.store import Store

ABANDONED_SECONDS = 24 * 3600
_SHORTEST_PREFIX = 6


class _Unused(NamedTuple):
    """What nothing needs of one part."""

    part: Part
    rows: set[str]
    absent: set[str]

    @property
    def nbytes(self) -> int:
        """Estimated by the share of the rows."""
        size = sum(file.size for file in self.part.files.values())
        return size * len(self.rows) // max(len(self.part.keys), 1)


class _Keys:
    """Those that datasets list. Only extracted rows may lie under another stage's name."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str | None, str], set[str]] = defaultdict(set)

    def add(self, history: History) -> None:
        for stage, record, keys in keys_of_every_version(history):
            self._keys[stage if record.origin == "imported" else None, record.fingerprint] |= keys

    def under(self, stage: str, fingerprint: str) -> set[str]:
        return self._keys[stage, fingerprint] | self._keys[None, fingerprint]


def gc(
    store: str | Path,
    *,
    datasets: Sequence[str] = (),
    fingerprints: Sequence[str] = (),
    orphans: bool = False,
    ignore_runs: bool = False,
    yes: bool = False,
) -> dict[str, Any]:
    """List the named datasets and fingerprints, and old leftovers. With `yes`, remove them.

    A dataset's rows go with it, unless some version of another dataset uses them. With `orphans`,
    so do the rows that no dataset uses.
    """
    opened = Store.open(store)
    storage = opened.storage
    datasets, named = _existing(opened, datasets, fingerprints)
    remaining = set(opened.datasets) - set(datasets)
    if named:
        _check_unused(opened, set(named), remaining)
    removed = {folder.rpartition("/")[2] for folder in named}
    references = [
        reference
        for reference in read_run_references(storage)
        if reference.dataset in datasets or removed.intersection(reference.fingerprints)
    ]
    if not ignore_runs and (runs := describe_runs(references)):
        raise UsageError(
            f"Runs were trained on this, and could no longer be evaluated: {some(runs)}. "
            "Delete them first, or give --ignore-runs."
        )
    paths = dict.fromkeys(map(dataset_folder, datasets), "named dataset")
    paths |= dict.fromkeys(named, "named fingerprint")
    for path in paths.keys() & _of_format_1(opened) if paths else ():
        paths[path] += "; a run that reelcache 0.1 trained may need it, and left no note"
    abandoned = list(_abandoned(opened, named))
    paths |= dict.fromkeys(abandoned, "unfinished, and untouched for a day")
    entries = [
        {"path": path, "reason": reason, "bytes": sum(storage.sizes(path).values())}
        for path, reason in paths.items()
    ]
    unused = _unused_rows(opened, datasets, remaining, orphans, named)
    for folder, parts in unused.items():
        reason = f"{sum(len(part.rows) for part in parts):,} rows that nothing else uses"
        entries.append({"path": folder, "reason": reason, "bytes": sum(p.nbytes for p in parts)})
    if not yes:
        return {"entries": entries, "removed": False}

    # Datasets go last, since they tell a rerun which rows were theirs.
    for path in (*abandoned, *named):
        storage.remove(path)
    every_part = (part for parts in unused.values() for part in parts)
    # Those with the least to rewrite first, which makes room on a full disk.
    for part, rows, absent in sorted(every_part, key=lambda p: len(p.part.keys) - len(p.rows)):
        replace_part(storage, part, rows, {k: v for k, v in part.absent.items() if k not in absent})
    for reference in references:
        if reference.dataset in datasets:
            storage.remove(reference.path)
    for name in datasets:
        # Heads last: if this is interrupted, no older version must take their place.
        snapshots = History(storage, name).snapshots.values()
        for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.depth):
            storage.remove(snapshot.path)
        storage.remove(dataset_folder(name))
    return {"entries": entries, "removed": True}


def _existing(
    store: Store, datasets: Sequence[str], fingerprints: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The datasets and fingerprints' folders. Some may be gone, after a `gc` that was killed."""
    known, folders = store.datasets, {prefix: _find(store, prefix) for prefix in fingerprints}
    shown = [stage_folder(stage, full[:12]) for stage, full in store.fingerprints()]
    errors = [unknown("dataset", name, known) for name in datasets if name not in known]
    errors += [unknown("fingerprint", name, shown) for name in fingerprints if not folders[name]]
    for error in errors:
        if len(errors) == len(datasets) + len(fingerprints):
            raise error
        notify(f"Passed over: {error}")
    named = dict.fromkeys(folder for found in folders.values() for folder in found)
    return [name for name in known if name in datasets], list(named)


def _find(store: Store, prefix: str) -> list[str]:
    """The folders that a fingerprint names. It may be shortened, and may follow `stage/`."""
    stage, _, digits = prefix.rpartition("/")
    found = [
        (name, full)
        for name, full in store.fingerprints()
        if full.startswith(digits) and stage in ("", name)
    ]
    if found and (len(digits) < _SHORTEST_PREFIX or len({full for _, full in found}) > 1):
        raise UsageError(f"Give more digits of fingerprint {prefix!r}, as `reelcache ls` shows it.")
    return [stage_folder(*pair) for pair in found]


def _unused_rows(
    store: Store,
    datasets: Collection[str],
    remaining: Collection[str],
    orphans: bool,
    skipped: Collection[str],
) -> dict[str, list[_Unused]]:
    """By stage folder. The note that a row was erased is kept, so that it stays erased."""
    theirs, used = _Keys(), _Keys()
    for name in datasets:
        with suppress(DamageError):  # a damaged dataset can still be removed
            theirs.add(History(store.storage, name))
    for name in remaining if datasets or orphans else ():
        history = History(store.storage, name)
        for error in history.damaged.values():
            raise error
        used.add(history)
    found = defaultdict(list)
    for stage, fingerprint in store.fingerprints():
        folder = stage_folder(stage, fingerprint)
        own, needed = theirs.under(stage, fingerprint), used.under(stage, fingerprint)
        if folder in skipped or not (orphans or own):
            continue
        for part in filter(None, read_parts(store.storage, folder).values()):
            keys = {*part.keys, *(key for key, reason in part.absent.items() if reason != ERASED)}
            if keys := (keys if orphans else keys & own) - needed:
                found[folder].append(_Unused(part, keys & {*part.keys}, keys & {*part.absent}))
    return found


def _check_unused(store: Store, folders: set[str], remaining: set[str]) -> None:
    for name in sorted(remaining):
        history = History(store.storage, name)
        history.require_intact_heads()
        stages = [item for head in history.heads for item in history.snapshots[head].stages.items()]
        used = {stage_folder(stage, record.fingerprint) for stage, record in stages}
        extracted = {record.fingerprint for _, record in stages if record.origin == "extracted"}
        used |= {folder for folder in folders if folder.rpartition("/")[2] in extracted}
        if used & folders:
            raise UsageError(
                f"Dataset {name!r} uses {some(sorted(used & folders))}. Name the dataset too, or "
                "point it at other features with `extract --replace`."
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
