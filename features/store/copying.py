"""Copying a store, or some of it, into another that may already hold rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Absent
from reelcache.features.datasets.splitting import with_splits
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.dataset import Dataset
from reelcache.features.store.history import History
from reelcache.features.store.layout import (
    METADATA,
    DamageError,
    checked_blocks,
    ensure_file,
    stage_folder,
)
from reelcache.features.store.legacy.models import doubt
from reelcache.features.store.merging import Merge
from reelcache.features.store.parts import ERASED, Part, marker_files, read_parts
from reelcache.features.store.records import Version
from reelcache.features.store.selection import (
    Wanted,
    keys_of_every_version,
    keys_of_splits,
    some_of,
)
from reelcache.features.store.snapshots import Snapshot
from reelcache.features.store.stage_rows import StageRows
from reelcache.features.store.store import Store


def copy(
    store: str | Path,
    destination: str | Path,
    *,
    datasets: Sequence[str] = (),
    stages: Sequence[str] = (),
    splits: Sequence[str] = (),
    replace: bool = False,
) -> dict[str, Any]:
    """Copy what the destination lacks, checking it on the way. A rerun resumes.

    Rows outside the chosen datasets, stages and splits are not copied.
    """
    source, target = Store.open(store), Store(destination)
    if source.location == target.location:
        raise UsageError("The two stores are the same. Give another destination.")
    target.check_vacant()
    for name in set(datasets) - set(source.datasets):
        raise unknown("dataset", name, source.datasets)
    histories = [h for name in datasets or source.datasets if (h := History(source.storage, name))]
    chosen = [Dataset(history) for history in histories]
    _check_names(chosen, stages, splits)
    is_whole = not (stages or splits)  # then every snapshot is copied, for the runs that pin them
    plans = []
    for history, data in zip(histories, chosen, strict=True):
        wanted = keys_of_splits(data, stages, splits)
        if is_whole or any(keys for _, _, keys in wanted):
            present = History.intact(target.storage, data.name)
            if is_whole:
                history.check_tables(history.snapshots)
            part = None if is_whole else _part(data, present, stages, splits)
            plans.append(
                (history, data, wanted, part, _merged(history, data, part, present, replace))
            )

    job = _Copy(source, Store.create(destination), _erased_keys(target))
    if is_whole and not datasets:
        for stage, fingerprint in source.fingerprints():
            job.folder(stage, fingerprint, None)
    else:
        job.rows_of(
            [w for h, _, now, *_ in plans for w in (keys_of_every_version(h) if is_whole else now)]
        )
    # Datasets come last, so that an interrupted copy lists nothing that it lacks.
    for history, data, wanted, part, merged in plans:
        job.note_missing(data, wanted)
        if part:
            History.intact(target.storage, data.name).add_partial_copy(part, history)
        else:
            job.snapshots(history)
        if merged and len((present := History.intact(target.storage, data.name)).heads) > 1:
            present.append(merged)
    names = [data.name for _, data, *_ in plans]
    return {"datasets": names, "rows": job.rows, "failures": job.failures}


def _check_names(chosen: Sequence[Dataset], stages: Sequence[str], splits: Sequence[str]) -> None:
    known = {stage for data in chosen for stage in data.stages}
    for stage in set(stages) - known:
        raise unknown("stage", stage, known)
    if splits:
        known = {q.split for data in chosen for q in data.annotations.questions.values()}
        for split in set(splits) - known:
            raise unknown("split", split, known)


def _part(data: Dataset, present: History, stages: Sequence[str], splits: Sequence[str]) -> Version:
    """Newer annotations must not take away the splits that the destination has."""
    there = Catalog(present.resolve(present.heads if splits else [])[0])
    placed = with_splits(there.annotations, there.digests).questions.values()
    return some_of(data, stages, splits, {question.split for question in placed})


def _merged(
    incoming: History, data: Dataset, part: Version | None, present: History, replace: bool
) -> Version | None:
    """The version that has to be written once both stores' snapshots lie together, if any."""
    heads, (before, _) = present.heads, present.resolve(present.heads)
    present.snapshots = incoming.snapshots | present.snapshots
    merge = Merge(force=replace)
    if not part:
        if not (conflicts := present.resolve(present.heads)[1]):
            return None
        merge.conflicts = [] if replace else conflicts
    merged = present.merged(part or data.catalog.version, data.snapshots, heads, merge)
    if merge.conflicts:
        raise UsageError(
            f"The two stores' {data.name!r} disagree on {some(dict.fromkeys(merge.conflicts))}. "
            "Nothing was copied. With --replace the copied version wins."
        )
    if outdated := sorted(before.stages.keys() & merged.left_out.keys()):
        raise UsageError(
            f"In {data.name!r}, newer settings have replaced the destination's {some(outdated)}. "
            "Nothing was copied. Add that to --stages."
        )
    return merged


def _erased_keys(store: Store) -> set[str]:
    """In any stage: a video has the same key in those that the store lacks."""
    folders = (stage_folder(*pair) for pair in store.fingerprints())
    parts = (part for folder in folders for part in read_parts(store.storage, folder).values())
    return {key for part in parts if part for key, why in part.absent.items() if why == ERASED}


@dataclass
class _Copy:
    source: Store
    target: Store
    erased: set[str]  # keys whose rows must not arrive
    rows: int = 0
    failures: list[dict[str, str]] = field(default_factory=list)

    def rows_of(self, wanted: Wanted) -> None:
        stored = set(self.source.fingerprints())
        by_folder: dict[tuple[str, str], set[str]] = {}
        for stage, record, keys in wanted:
            for name, fingerprint in stored:
                if fingerprint == record.fingerprint and (
                    name == stage or record.origin == "extracted"
                ):
                    self.target.add_stage(name, record)
                    by_folder.setdefault((name, fingerprint), set()).update(keys)
        for (stage, fingerprint), keys in sorted(by_folder.items()):
            self.folder(stage, fingerprint, keys)

    def folder(self, stage: str, fingerprint: str, wanted: set[str] | None) -> None:
        for group in (stage, stage_folder(stage, fingerprint)):
            path = f"{group}/{METADATA}"
            if wanted is None and METADATA in self.source.storage.children(group):
                ensure_file(self.target.storage, path, self.source.storage.read(path))
        folders, ends = [stage_folder(stage, fingerprint)], (self.source, self.target)
        rows, present = (StageRows(end.storage, folders) for end in ends)
        absent = set(present.absent)
        if len(ranks := {doubt(part) for part in (*rows.parts, *present.parts)}) < 2:
            self._parts(stage, fingerprint, rows, present, wanted, absent)
            return
        for rank in ranks:  # apart, or a wrong row could be kept in place of the right one
            is_other = partial(lambda rank, part: doubt(part) != rank, rank)
            rows, present = (StageRows(end.storage, folders, (), is_other) for end in ends)
            self._parts(stage, fingerprint, rows, present, wanted, absent)

    def _parts(
        self,
        stage: str,
        fingerprint: str,
        rows: StageRows,
        present: StageRows,
        wanted: set[str] | None,
        absent: set[str],
    ) -> None:
        have = {*present.numbers, *absent}
        with progress(stage, len(rows.parts), "parts", transient=True) as advance:
            for part in reversed(rows.parts):
                keys = [*part.keys, *part.absent]
                chosen = keys if wanted is None else filter(wanted.__contains__, keys)
                usable = [key for key in chosen if rows.serves(part, key)]
                needed = [key for key in usable if key not in have]
                is_whole = len(usable) == len(keys) and self.erased.isdisjoint(part.keys)
                if needed and not (is_whole and self._whole_part(part)):
                    needed = self._repack(stage, fingerprint, rows, part, needed)
                self.rows += len(needed)
                advance()

    def snapshots(self, history: History) -> None:
        # Newest first: an interrupted copy must not leave an old version standing as the head.
        snapshots = sorted(history.snapshots.values(), key=lambda snapshot: -snapshot.depth)
        files = {file for s in snapshots if isinstance(s, Snapshot) for file in s.tables.values()}
        tables = {history.tables.path(n) for file in files for n in history.tables.chain(file)}
        notices = [f"{history.folder}/{name}" for name in history.notices]
        for path in (*notices, *sorted(tables), *(snapshot.path for snapshot in snapshots)):
            ensure_file(self.target.storage, path, history.storage.read(path))
        copied = History(self.target.storage, history.name)
        for name in copied.missing:
            copied.set_aside(name)
        self.failures += [{"id": history.name, "reason": str(e)} for e in history.damaged.values()]

    def note_missing(self, data: Dataset, wanted: Wanted) -> None:
        for stage, record, keys in wanted:
            copied = self.target.rows_of(stage, record)
            reason = f"its {stage} row of {data.name!r} is damaged or missing in the source"
            lost = copied.lacking(keys)
            ids = [id for id, key in data.keys(stage).items() if key in lost] if lost else []
            self.failures += [{"id": id, "reason": reason} for id in ids]

    def _whole_part(self, part: Part) -> bool:
        """Copy a part's files as they are, the manifest last. False if one is damaged."""
        source, target = self.source.storage, self.target.storage
        manifest = f"{part.folder}/{METADATA}"
        if marker_files(target.sizes(part.folder)):
            return False  # the destination has marked its copy, so the rows need a new home
        try:
            for name, expected in part.files.items():
                path = f"{part.folder}/{name}"
                target.write(path, checked_blocks(source.blocks(path), expected, path))
        except DamageError:
            if METADATA not in target.children(part.folder):
                target.remove(part.folder)
            return False
        target.write(manifest, [source.read(manifest)])
        return True

    def _repack(
        self, stage: str, fingerprint: str, rows: StageRows, part: Part, keys: list[str]
    ) -> list[str]:
        """Write these rows into a new part, and return those that passed their checksums."""
        writer = self.target.part_writer(stage, fingerprint, lambda: part.provenance)
        copied = []
        for key in keys:
            with suppress(DamageError):
                writer.add(key, Absent(ERASED) if key in self.erased else rows.read(key))
                copied.append(key)
        writer.flush()
        return copied
