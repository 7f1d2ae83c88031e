"""Making a dataset's next version."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import canonical_json, digest_json
from reelcache.features.common.progress import notify
from reelcache.features.store.carrying import carry_digests, carry_outcomes
from reelcache.features.store.history import History
from reelcache.features.store.lineage import joined, succeed
from reelcache.features.store.merging import merge
from reelcache.features.store.records import (
    DIGESTS,
    MEDIA,
    PATHS,
    QUESTIONS,
    SourceRecord,
    StageRecord,
    Version,
)
from reelcache.features.store.sameness import find_same, other_files
from reelcache.features.store.storage import Storage

_EDIT_DIGITS = 16


class Draft:
    """The next version. It descends from the one that was current when it was begun."""

    source: SourceRecord  # once it is set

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
        self._is_trial, self.is_replacement = is_trial, replace or prune
        self.name, self._add, self._replace, self._prune = name, add, replace, prune
        self._history = History.sound(storage, name)
        self.before, conflicts = self._history.resolve(self._history.heads)
        if conflicts and not replace:
            raise self._history.conflict_error(conflicts)
        before = self.before
        self.version = Version([], dict(before.stages), dict(before.histories), before.call)
        self._notes: list[str] = []

    def set_stage(self, stage: str, record: StageRecord) -> None:
        """Refuses to change what a stage's name means, unless told to or its rows were wrong."""
        old = self.before.stages.get(stage, record)
        has_rows = any(source.table(old.tables(stage).stored) for source in self.before.sources)
        may_change = self._replace or self._is_trial
        if old.fingerprint == record.info.get("corrects"):
            self.is_replacement = True
            self._notes.append(f"An earlier release computed {stage} otherwise: it is replaced.")
        elif old.fingerprint != record.fingerprint and has_rows and not may_change:
            raise UsageError(
                f"Dataset {self.name!r} already has {stage} with other settings: "
                f"{some(changed_settings(old, record), 3)}. Use another --name, or --replace to "
                "point this one at the new features."
            )
        self.version.stages[stage] = record
        history = self.version.histories.get(stage, [])
        if history[-1:] != [record.fingerprint] or stage not in self.before.stages:
            self.version.histories[stage] = [*history, record.fingerprint]

    def set_source(self, source: SourceRecord, found: Mapping[str, dict[str, str]]) -> None:
        """Put the annotations in place of their earlier ones. `found` are the files' digests."""
        source.tables[DIGESTS] = dict(found)
        same = find_same(source, self.before.sources, self._add)
        kept, replaced = self._others(source, same)
        if same and source.is_listing and not self._prune:
            _keep_absent_files(source, same[0])
        self._inherit(source, same, found)
        # Another source's rows are of use only for the very same bytes and words.
        carry_outcomes(source, same or [s for s in replaced if s.table(DIGESTS)], self.version)

        if same:
            source.key, source.history = same[0].key, joined([old.history for old in same])
            source.path, source.videos = (
                source.path or same[0].path,
                source.videos or same[0].videos,
            )
        elif self._add:
            source.key = _new_key(source, self.before.sources)
        if not (len(same) == 1 and same[0].says_the_same(source)):
            edit = _edit(source)
            source.history += [edit] * (len(same) != 1 or source.history[-1] != edit)
        source.history = succeed(replaced, source.history)

        gone = sum(
            len(old.table(QUESTIONS).keys() - source.table(QUESTIONS).keys()) for old in same
        )
        for old in same:
            if old.is_format_1 and (rest := other_files(old, source)):
                self._inherit(rest, [old], {})
                carry_outcomes(rest, [old], self.version)
                rest.key = _new_key(rest, self.before.sources)
                rest.history, gone = [_edit(rest)], gone - len(rest.table(QUESTIONS))
                kept += [] if self._replace and self._prune else [rest]
        if gone > 0:
            self._notes.append(f"Dropped {gone:,} questions that the source no longer has.")
        places = {old.key: place for place, old in enumerate(self.before.sources)} | {"": -1}
        ordered = sorted([*kept, source], key=lambda s: places.get(s.key, len(places)))
        self.source, self.version.sources = source, ordered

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
        source.tables[names.stored] = {**earlier, **stored}
        if not record.sources:
            changed = [id for id, key in stored.items() if earlier.get(id, key) != key]
            past = {id: source.values(names.stored, id)[:-1] for id in changed}
            source.set_values(names.stored, {i: [*past[i], earlier[i], stored[i]] for i in changed})
        reasons = {id: why for id, why in source.table(names.failures).items() if id not in solved}
        source.tables[names.failures] = reasons | dict(failures)

    def commit(self) -> None:
        """Write the version, together with whatever others have written meanwhile."""
        version, history = self.version, History.sound(self._history.storage, self.name)
        if dropped := version.drop_orphaned_stages():
            notify(f"Left out {some(dropped)}, made from the replaced features: extract it again.")
        if meanwhile := [head for head in history.heads if head not in self._history.heads]:
            version, conflicts = merge([*history.versions(meanwhile)[0], version])
            if conflicts:
                raise UsageError(
                    f"Dataset {self.name!r} was changed while this ran, and that version "
                    f"disagrees on {some(conflicts)}. It stands. The rows computed here are "
                    "stored: run the command again to list them."
                )
            if self.version.call != self.before.call:
                version.call = self.version.call
        for name in history.damaged.keys() - history.ancestors:
            notify(f"A snapshot of {self.name!r} was damaged. What it alone held needs `extract`.")
            history.set_aside(name)
        history.append(version)
        for note in self._notes:
            notify(note)

    def _others(
        self, source: SourceRecord, same: Sequence[SourceRecord]
    ) -> tuple[list[SourceRecord], list[SourceRecord]]:
        """Of the other sources, those that stay and those that go."""
        others = [old for old in self.before.sources if not any(old is s for s in same)]
        if self._replace and not self._add and (self._prune or not same):
            return [], others
        if others and not (same or self._add):
            names = some((old.path or old.videos or "an unnamed one" for old in others), 3)
            raise UsageError(
                f"Dataset {self.name!r} holds another source: {names}. Give --add to keep both, "
                "--replace to keep only this one, or another --name."
            )
        kept, replaced = [], []
        for old in others:
            rivals = [s for s in self.before.sources if s is not old and _are_rivals(s, old)]
            if not rivals:
                kept.append(old)
            elif any(rival is s for rival in rivals for s in same):
                replaced.append(old)
            else:
                self._notes.append(f"Left out {old.path}, which was disputed: extract it again.")
                replaced.append(old)
        kinds = {old.kind for old in kept if old.table(QUESTIONS)} - {source.kind}
        if kinds and source.table(QUESTIONS):
            raise UsageError(
                f"Dataset {self.name!r} holds {some(kinds)} questions, and this source has "
                f"{source.kind} ones. Use another --name, or --replace --prune to keep only these."
            )
        if kept and self._prune:
            self._notes.append("The other sources stay. --replace --prune keeps only this one.")
        return kept, replaced

    def _inherit(
        self, source: SourceRecord, same: Sequence[SourceRecord], found: Mapping[str, Any]
    ) -> None:
        """An absent file keeps its digest and its path. A changed one gets a longer history."""
        paths = {id: path for id, path in source.table(PATHS).items() if id in found}
        source.tables[DIGESTS] = {}
        carry_digests(source, same)
        source.tables[PATHS] |= paths
        known = source.table(DIGESTS)
        changed = {id: f for id, f in found.items() if not f.items() <= known.get(id, {}).items()}
        source.set_values(DIGESTS, {i: [*source.values(DIGESTS, i), f] for i, f in changed.items()})
        known = source.table(DIGESTS)
        source.tables[DIGESTS] = {id: known[id] for id in source.table(MEDIA) if id in known}


def _are_rivals(one: SourceRecord, other: SourceRecord) -> bool:
    return one.key == other.key or one.path == other.path != ""


def _keep_absent_files(folder: SourceRecord, old: SourceRecord) -> None:
    """A folder's listing does not unsay a file that is gone, unless the file has a new name."""
    listed, digests = folder.table(MEDIA), old.table(DIGESTS)
    arrived = {
        f.get("video") for id, f in folder.table(DIGESTS).items() if id not in old.table(MEDIA)
    }
    stay = [id for id in old.table(MEDIA) if digests.get(id, {}).get("video", "") not in arrived]
    folder.tables[MEDIA] = {id: old.table(MEDIA)[id] for id in stay} | listed
    paths = {id: old.table(PATHS)[id] for id in stay if id in old.table(PATHS)}
    folder.tables[PATHS] = paths | folder.table(PATHS)


def _edit(source: SourceRecord) -> str:
    said = [source.key, source.kind, source.table(MEDIA), source.table(QUESTIONS)]
    return digest_json(said)[:_EDIT_DIGITS]


def _new_key(source: SourceRecord, sources: Iterable[SourceRecord]) -> str:
    """The same from each of a job's shards, and never that of a source that was here before."""
    used = {name for old in sources for name in (old.key, *old.history)}
    seed = [_edit(source), next(iter(source.table(DIGESTS).values()), None)]
    for attempt in count():
        source.key = digest_json([seed, attempt])[:_EDIT_DIGITS]
        if source.key not in used and _edit(source) not in used:
            break
    return source.key


def changed_settings(old: StageRecord, new: StageRecord) -> list[str]:
    """Why two stages have different fingerprints, in the words of the user's settings."""
    if bool(old.recipe) != bool(new.recipe):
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
