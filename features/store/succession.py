"""What becomes of a dataset's sources when one is extracted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.store.carrying import carry_digests, carry_outcomes
from reelcache.features.store.legacy.format_1 import other_files
from reelcache.features.store.lineage import joined, succeed
from reelcache.features.store.records import DIGESTS, MEDIA, PATHS, QUESTIONS, SourceRecord, Version
from reelcache.features.store.sameness import find_same

_EDIT_DIGITS = 16

Digests = Mapping[str, dict[str, str]]  # media id -> role -> digest


@dataclass
class Succession:
    name: str
    before: Version
    add: bool
    replace: bool
    prune: bool
    notes: list[str] = field(default_factory=list)

    def sources_with(self, source: SourceRecord, found: Digests) -> list[SourceRecord]:
        """The next version's sources. `found` are the digests of the files as they are now."""
        source.digests = dict(found)
        same = find_same(source, self.before.sources, self.add)
        kept, replaced = self._others(source, same)
        if same and source.is_listing and not self.prune:
            _keep_absent_files(source, same[0])
        for name in (MEDIA, QUESTIONS) if same else ():
            old, new = same[0].table(name), source.table(name)
            if old == new and list(old) == list(new):
                source.tables[name] = old  # which makes each later comparison quick
        _update_digests(source, same, found)
        # What was imported for another source holds only for the very same bytes and words.
        carry_outcomes(source, same or [s for s in replaced if s.digests], self.before)
        self._continue_history(source, same)
        source.history = succeed(replaced, source.history)

        rests = [rest for old in same if old.is_format_1 and (rest := self._rest(old, source))]
        staying = {id for each in (source, *rests) for id in each.questions}
        if gone := sum(len(old.questions.keys() - staying) for old in same):
            self.notes.append(f"Questions that the source no longer has are dropped: {gone:,}.")
        if any(_loses_splits(old, source) for old in same if old.is_format_1):
            self.notes.append(
                "reelcache 0.1 split this table by its file names, and it is now split by the "
                "videos' bytes, so new runs report other questions than old ones. A split column "
                "fixes the split."
            )
        places = {old.key: place for place, old in enumerate(self.before.sources)} | {"": -1}
        return sorted([*kept, *rests, source], key=lambda s: places.get(s.key, len(places)))

    def _others(
        self, source: SourceRecord, same: Sequence[SourceRecord]
    ) -> tuple[list[SourceRecord], list[SourceRecord]]:
        """Of the other sources, those that stay and those that go."""
        others = [old for old in self.before.sources if not any(old is s for s in same)]
        if self.replace and not self.add and (self.prune or not same):
            return [], others
        if others and not (same or self.add):
            names = some((old.path or old.videos or "an unnamed one" for old in others), 3)
            raise UsageError(
                f"Dataset {self.name!r} holds another source: {names}. Give --add to keep both, "
                "--replace to keep only this one, or another --name."
            )
        kept, replaced = list[SourceRecord](), list[SourceRecord]()
        for old in others:  # they have rivals only where --replace settles a conflict
            pool = self.before.sources if self.replace else ()
            rivals = [s for s in pool if s is not old and _are_rivals(s, old)]
            (replaced if rivals else kept).append(old)
            if rivals and not any(rival is s for rival in rivals for s in same):
                self.notes.append(f"Left out {old.path}, which was disputed: extract it again.")
        kinds = {old.kind for old in kept if old.questions} - {source.kind}
        if kinds and source.questions:
            raise UsageError(
                f"Dataset {self.name!r} is of the kind {some(kinds)}, and this source of the kind "
                f"{source.kind}. Use another --name, or --replace --prune to keep only this one."
            )
        kept = [replace(old, path="") if old.path == source.path else old for old in kept]
        if kept and self.prune:
            self.notes.append("The other sources stay. --replace --prune keeps only this one.")
        return kept, replaced

    def _continue_history(self, source: SourceRecord, same: Sequence[SourceRecord]) -> None:
        if same:
            source.key, source.history = same[0].key, joined([old.history for old in same])
            source.path = source.path or same[0].path
            source.videos = source.videos or same[0].videos
        elif self.add:
            self._give_key(source)
        if len(same) != 1:
            source.history.append(_edit(source))
        elif not same[0].says_the_same(source) and source.history[-1] != (edit := _edit(source)):
            source.history.append(edit)

    def _rest(self, old: SourceRecord, source: SourceRecord) -> SourceRecord | None:
        rest = other_files(old, source)
        if not rest or (self.prune and (self.replace or not rest.questions)):
            return None
        carry_digests(rest, [old])
        carry_outcomes(rest, [old], self.before)
        self._give_key(rest)
        rest.history = [*old.history, _edit(rest)]
        return rest

    def _give_key(self, source: SourceRecord) -> None:
        """The same from each of a job's shards, and never that of a source that was here before."""
        used = {name for old in self.before.sources for name in (old.key, *old.history)}
        seed = [_edit(source), next(iter(source.digests.values()), None)]
        for attempt in count():
            source.key = digest_json([seed, attempt])[:_EDIT_DIGITS]
            if source.key not in used and _edit(source) not in used:
                return


def _loses_splits(old: SourceRecord, new: SourceRecord) -> bool:
    before = old.questions
    unsplit = (id for id, entry in new.questions.items() if not entry["split"])
    return any(before[id]["split"] for id in unsplit if id in before)


def _are_rivals(one: SourceRecord, other: SourceRecord) -> bool:
    return one.key == other.key or one.path == other.path != ""


def _edit(source: SourceRecord) -> str:
    said = [source.key, source.kind, source.media, source.questions]
    return digest_json(said)[:_EDIT_DIGITS]


def _keep_absent_files(folder: SourceRecord, old: SourceRecord) -> None:
    """A folder's listing does not unsay a file that is gone, unless the file has a new name."""
    listed, digests = old.media, old.digests
    arrived = {f.get("video") for id, f in folder.digests.items() if id not in listed}
    stay = [id for id in listed if digests.get(id, {}).get("video", "") not in arrived]
    for name in (MEDIA, PATHS):
        earlier = old.table(name)
        folder.tables[name] = {id: earlier[id] for id in stay if id in earlier} | folder.table(name)


def _update_digests(source: SourceRecord, same: Sequence[SourceRecord], found: Digests) -> None:
    """An absent file keeps its digest and its path. A changed one gets a longer history."""
    paths = {id: path for id, path in source.paths.items() if id in found}
    source.digests = {}
    carry_digests(source, same)
    source.paths |= paths
    known = source.digests
    changed = {id: f for id, f in found.items() if not f.items() <= known.get(id, {}).items()}
    source.set_values(DIGESTS, {id: [*source.values(DIGESTS, id), f] for id, f in changed.items()})
    known = source.digests
    source.digests = {id: known[id] for id in source.media if id in known}
    source.unopened = {i: True for i in source.unopened if found.get(i) != known[i]}
