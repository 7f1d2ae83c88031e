"""Making a dataset's next version."""

from collections.abc import Container, Mapping
from dataclasses import replace as with_fields
from typing import Any

from reelcache.features.annotations import Per
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import canonical_json
from reelcache.features.common.progress import notify
from reelcache.features.store import sources
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.history import History
from reelcache.features.store.legacy import format_1, models
from reelcache.features.store.merging import Merge
from reelcache.features.store.records import (
    DIGESTS,
    SourceRecord,
    StageRecord,
    outdated_ids,
)
from reelcache.features.store.storage import Storage


class Draft:
    """The next version. It descends from the one that was current when it was begun."""

    source: SourceRecord  # what the command works on, once that is set

    def __init__(
        self,
        storage: Storage,
        name: str,
        *,
        add: bool = False,
        replace: bool = False,
        prune: bool = False,
        is_trial: bool = False,
    ) -> None:
        """A trial is never committed, and so may try out other settings."""
        self.name, self._add, self._replace, self._prune = name, add, replace, prune
        self._may_change, self.is_replacement = replace or is_trial, replace or prune
        self._history = History.intact(storage, name)
        self.before, conflicts = self._history.resolve(self._history.heads)
        if conflicts and not replace:
            raise self._history.conflict_error(conflicts)
        copies = [with_fields(source, tables=dict(source.tables)) for source in self.before.sources]
        self.version = with_fields(self.before, sources=copies, stages=dict(self.before.stages))
        # Where `source` is not one of the version's: those that have its items, under which ids.
        self._holders: list[tuple[SourceRecord, dict[Per, dict[str, str]]]] = []
        self._notes: list[str] = []  # told once they are true

    def set_stage(self, stage: str, record: StageRecord) -> None:
        """Refuses to change what a stage's name means, unless told to or its rows were wrong."""
        before = self.before
        old = before.stages.get(stage) or before.left_out.get(stage, record)
        has_rows = any(source.table(old.tables(stage).stored) for source in before.sources)
        is_changed = old.fingerprint != record.fingerprint
        if models.is_correction(old, record):
            self.is_replacement = True
            self._notes.append(f"An earlier release computed {stage} otherwise: it is replaced.")
        elif is_changed and (has_rows or stage in before.left_out) and not self._may_change:
            raise UsageError(
                f"Dataset {self.name!r} already has {stage} with other settings: "
                f"{some(changed_settings(old, record), 3)}. Use another --name, or --replace to "
                "point this one at the new features."
            )
        self.version.stages[stage] = record
        self.version.left_out = {n: r for n, r in self.version.left_out.items() if n != stage}

    def set_source(self, new: SourceRecord) -> None:
        """`new` has the digests of the files that were found. Refuses what breaks the rules."""
        self.source, version = new, self.version
        version.sources = format_1.separate(version.sources, new)
        old = None if self._add else sources.predecessor(new, version)
        for source in [s for s in version.sources if s.is_disputed and s is not old]:
            version.sources.remove(source)
            self._notes.append(f"Left out {source.name}, which was disputed: extract it again.")
        if self._add:
            if sources.has_already(version.sources, new, version):
                return self._share_with_holder()
            old = sources.extended(new, version)
        named = sources.namesakes(new, version)
        others = [source for source in version.sources if source is not old]
        is_alone = self._replace and not self._add and (self._prune or not (old or named))
        if others and not (old or self._add or is_alone):
            raise sources.refusal(self.name, new, version)
        kinds = {source.kind for source in others if source.questions} - {new.kind}
        if kinds and new.questions and not is_alone:
            raise UsageError(
                f"Dataset {self.name!r} is of the kind {some(kinds)}, and this source of the kind "
                f"{new.kind}. Use another --name, or --replace --prune to keep only this one."
            )

        if old:
            if old in named or new.name in ("", old.path):
                new.name = old.name
            new.key, new.path = old.key, new.path or old.path
            if new.is_listing and (self._add or not self._prune):
                kept = sources.keep_absent_files(new, old)
                if kept and not self._add:
                    self._notes.append(
                        f"Gone from the folder, and kept until you give --prune ({len(kept):,}): "
                        f"{some(kept, 3)}."
                    )
            sources.carry_over(old, new, self.before)
            self._notes += format_1.split_notes(old, new)
            if gone := len(old.questions.keys() - new.questions.keys()):
                self._notes.append(
                    f"Questions that the source no longer has are dropped: {gone:,}."
                )
        elif self._add or self.before.sources or new.name != new.path:
            new.key = sources.new_key(new, version)
            sources.carry_by_content(others if is_alone else [], new, self.before)
        if others and self._prune and not is_alone:
            self._notes.append("The other sources stay. --replace --prune keeps only this one.")
        listed = [new if s is old else s for s in version.sources] if old else [*others, new]
        version.sources = [new] if is_alone else listed
        return None

    def set_all_sources(self) -> Catalog:
        """Work on the dataset as it stands. Its sources do not change."""
        if disputed := [source.name for source in self.before.sources if source.is_disputed]:
            raise self._history.conflict_error(disputed)
        catalog, pers = Catalog(self.before), self.before.outcome_tables()
        self.source = SourceRecord.of(catalog.annotations)
        self.source.digests = catalog.digests
        self.source.read = lambda name: catalog.table(name, pers.get(name, "media"))
        self._holders = [(source, {}) for source in self.version.sources]
        for per in ("media", "text"):
            for (source, ids), (_, renamed) in zip(
                self._holders, catalog.renamed(per), strict=False
            ):
                ids[per] = {id: renamed.get(id, id) for id in source.ids(per)}
        return catalog

    def record(
        self,
        stage: str,
        stored: Mapping[str, Any],
        failures: Mapping[str, str],
        solved: Container[str],
    ) -> None:
        """Note which ids got their rows, which failed, and whose earlier failures are over."""
        source, record = self.source, self.version.stages[stage]
        names = record.tables(stage)
        earlier = source.table(names.stored)
        if self._add and record.origin == "imported" and source not in self.version.sources:
            held = {id for _, ids in self._holders for id in ids[record.per]}
            if clashes := [i for i, k in stored.items() if i not in held or earlier.get(i, k) != k]:
                raise UsageError(
                    f"Dataset {self.name!r} has these items already, and --add does not change "
                    f"their {stage}: {some(clashes, 3)}. Import for their own source without "
                    "--add. If they are other videos, give --videos, so that their bytes tell."
                )
        source.tables[names.stored] = {**earlier, **stored}
        reasons = {id: why for id, why in source.table(names.failures).items() if id not in solved}
        source.tables[names.failures] = reasons | dict(failures)

    def commit(self) -> None:
        """Write the version, together with whatever others have written meanwhile."""
        version = self.version
        tables: dict[str, Per] = {DIGESTS: "media", **version.outcome_tables()}
        for holder, ids in self._holders:
            for name, per in tables.items():
                given, own = self.source.table(name), ids[per]
                kept = {
                    i: v
                    for i, v in holder.table(name).items()
                    if own.get(i) in given or i not in own
                }
                holder.tables[name] = kept | {i: given[g] for i, g in own.items() if g in given}
        history = History.intact(self._history.storage, self.name, self._history.tables)
        if dropped := version.drop_orphaned_stages():
            notify(f"Left out {some(dropped)}, made from the replaced features: extract it again.")
        if meanwhile := [head for head in history.heads if head not in self._history.heads]:
            merge = Merge()
            version = history.merged(version, self._history.heads, meanwhile, merge)
            if merge.conflicts:
                raise UsageError(
                    f"Dataset {self.name!r} was changed while this ran, and that version "
                    f"disagrees on {some(merge.conflicts)}. It stands. The rows computed here are "
                    "stored: run the command again to list them."
                )
        for name in history.damaged.keys() - history.ancestors:
            notify(f"A snapshot of {self.name!r} was damaged. What it alone held needs `extract`.")
            history.set_aside(name)
        history.append(version)
        for note in self._notes:
            notify(note)

    def _share_with_holder(self) -> None:
        """What is there already is not added. Its rows go to the source that has it, if any."""
        new, version = self.source, self.version
        candidates = (*sources.namesakes(new, version), *version.sources)
        holder = next((s for s in candidates if sources.has_already([s], new, version)), None)
        if not (holder and holder.name == new.name):
            self._notes.append("The dataset has all of this source already, so it is not added.")
        if holder:
            sources.carry_over(holder, new, self.before)
            stale = outdated_ids(holder, new)
            ids = {per: {id: id for id in holder.ids(per) if id not in stale[per]} for per in stale}
            self._holders = [(holder, ids)]


def changed_settings(old: StageRecord, new: StageRecord) -> list[str]:
    """Why two stages have different fingerprints, in the words of the user's settings."""
    if old.origin != new.origin:
        return ["one is imported and the other extracted"]
    before, after = old.recipe or old.identity, new.recipe or new.identity
    changes = [
        f"{key}: {before.get(key)} → {after.get(key)}"
        for key in sorted(before.keys() | after.keys())
        if canonical_json(before.get(key)) != canonical_json(after.get(key))
    ]
    changes += [
        f"it reads {n}, which changed" for n, f in new.inputs.items() if old.inputs.get(n) != f
    ]
    hashed = [key for key in new.identity if old.identity.get(key) != new.identity[key]]
    return changes or [f"the {' and '.join(hashed)} changed"]
