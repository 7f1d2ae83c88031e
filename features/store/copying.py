"""Copying a store, or some of it, into another that may already hold rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.progress import progress
from reelcache.features.store.commits import Update, check_extends, commit, latest
from reelcache.features.store.dataset import Dataset
from reelcache.features.store.history import History
from reelcache.features.store.layout import (
    METADATA,
    DamageError,
    checked_blocks,
    ensure_file,
    stage_folder,
)
from reelcache.features.store.parts import Part, marker_files
from reelcache.features.store.snapshots import DIGESTS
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
    if not target.exists():
        target.check_vacant()
    chosen = [source.dataset(name) for name in datasets or source.datasets]
    _check_names(chosen, stages, splits)
    updates = {data.name: _select(data, stages, splits, replace) for data in chosen}
    updates = {name: update for name, update in updates.items() if update.stages}
    # Whole datasets keep their snapshots, so that the runs which pin them work on the copy.
    histories = {} if stages or splits else {n: History(source.storage, n) for n in updates}
    for name, update in updates.items():
        if name not in histories:
            check_extends(*latest(target.storage, name), update)
        elif not replace:
            _check_merges(histories[name], History(target.storage, name))

    job = _Copy(source, Store.create(destination))
    wanted: dict[tuple[str, str], set[str] | None] = {}
    for update in updates.values():
        for stage, record in update.stages.items():
            job.target.add_stage(stage, record)
            keys = wanted.get((stage, record.fingerprint)) or set()
            wanted[stage, record.fingerprint] = keys.union(update.keys[stage].values())
    if not (datasets or stages or splits):
        wanted = dict.fromkeys(source.fingerprints())
    for (stage, fingerprint), keys_or_all in wanted.items():
        job.stage(stage, fingerprint, keys_or_all)
    # Datasets come last, so that an interrupted copy lists nothing that it lacks.
    for name, update in updates.items():
        job.note_missing(name, update)
        if name in histories:
            job.snapshots(histories[name])
        if replace or name not in histories:
            commit(target.storage, name, update)
    return {"datasets": list(updates), "rows": job.rows, "failures": job.failures}


def _check_names(chosen: Sequence[Dataset], stages: Sequence[str], splits: Sequence[str]) -> None:
    known = {stage for data in chosen for stage in data.stages}
    for stage in set(stages) - known:
        raise unknown("stage", stage, known)
    if splits:
        known = {q.split for data in chosen for q in data.annotations.questions.values()}
        for split in set(splits) - known:
            raise unknown("split", split, known)


def _select(data: Dataset, stages: Sequence[str], splits: Sequence[str], replace: bool) -> Update:
    annotations = data.annotations
    if splits:
        questions = {id: q for id, q in annotations.questions.items() if q.split in splits}
        media = {id: annotations.media[id] for q in questions.values() for id in q.media}
        annotations = Annotations(annotations.kind, media, questions)
    ids = {"media": annotations.media.keys(), "text": {text.id for text in annotations.texts()}}
    update = Update(annotations, videos=data.videos, replace=replace, whole_files=False)
    update.digests = {id: d for id, d in data.contents.table(DIGESTS).items() if id in ids["media"]}
    for stage, record in data.stages.items():
        if annotations.media and (stage in stages or not stages):
            kept = ids[record.per]
            update.stages[stage] = record
            update.keys[stage] = {id: key for id, key in data.keys(stage).items() if id in kept}
            update.failures[stage] = {id: r for id, r in data.failures(stage).items() if id in kept}
    return update


def _check_merges(incoming: History, present: History) -> None:
    present.snapshots |= incoming.snapshots
    if conflicts := present.resolve(present.heads)[1]:
        raise UsageError(
            f"The two stores' {present.name!r} disagree on {some(conflicts)}. "
            "Nothing was copied. With --replace the copied version wins."
        )


@dataclass
class _Copy:
    source: Store
    target: Store
    rows: int = 0
    failures: list[dict[str, str]] = field(default_factory=list)

    def stage(self, stage: str, fingerprint: str, wanted: set[str] | None) -> None:
        for group in (stage, stage_folder(stage, fingerprint)):
            path = f"{group}/{METADATA}"
            if wanted is None and METADATA in self.source.storage.children(group):
                ensure_file(self.target.storage, path, self.source.storage.read(path))
        rows, present = (store.rows(stage, fingerprint) for store in (self.source, self.target))
        have = {*present.numbers, *present.absent}
        with progress(stage, len(rows.parts), "parts", transient=True) as advance:
            for part in reversed(rows.parts):
                keys = [*part.keys, *part.absent]
                usable = [
                    k for k in keys if rows.serves(part, k) and (wanted is None or k in wanted)
                ]
                needed = [key for key in usable if key not in have]
                if needed and not (len(usable) == len(keys) and self._whole_part(part)):
                    needed = self._repack(stage, fingerprint, rows, part, needed)
                self.rows += len(needed)
                advance()

    def snapshots(self, history: History) -> None:
        history.check_tables(history.snapshots)
        # Newest first: an interrupted copy must not leave an old version standing as the head.
        for snapshot in sorted(history.snapshots.values(), key=lambda s: -len(s.ancestors)):
            ensure_file(self.target.storage, snapshot.path, history.storage.read(snapshot.path))
        copied = History(self.target.storage, history.name)
        for name in copied.missing:
            copied.set_aside(name)
        self.failures += [{"id": history.name, "reason": str(e)} for e in history.damaged.values()]

    def note_missing(self, name: str, update: Update) -> None:
        for stage, record in update.stages.items():
            copied = self.target.rows(stage, record.fingerprint)
            reason = f"its {stage} row of {name!r} is damaged or missing in the source"
            lost = [id for id, key in update.keys[stage].items() if key not in copied]
            self.failures += [{"id": id, "reason": reason} for id in lost]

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
            try:
                row = rows.read(key)
            except DamageError:
                continue
            writer.add(key, row)
            copied.append(key)
        writer.flush()
        return copied
