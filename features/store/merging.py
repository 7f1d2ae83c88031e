"""The three-way merge of two versions of a dataset, by source and by stage."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import eq
from typing import TypeVar

from reelcache.features.keys import ROLES
from reelcache.features.store.legacy.format_1 import with_outcomes
from reelcache.features.store.records import (
    MEDIA,
    ORIGINS,
    OTHERS,
    PATHS,
    QUESTIONS,
    SourceRecord,
    StageRecord,
    Version,
    outdated_ids,
)

Value = TypeVar("Value")


@dataclass
class Merge:
    """Where both changed one thing, ours wins if `force`. Otherwise that is noted as a conflict.

    A stage or an imported row is then left out, and a source is marked as disputed.
    """

    force: bool = False
    conflicts: list[str] = field(default_factory=list)

    def versions(self, ours: Version, theirs: Version, base: Version) -> Version:
        merged = Version(call=theirs.call if ours.call in (base.call, {}) else ours.call)
        stages = [version.left_out | version.stages for version in (ours, theirs, base)]
        for name in {**ours.stages, **theirs.stages, **stages[0], **stages[1]}:
            one, two, old = (each.get(name) for each in stages)
            what = f"the settings of stage {name}"
            record, is_agreed = self._pick(one, two, old, what, _same_stage)
            if record and is_agreed:
                shown = [v.stages.get(name) for v in (ours, theirs)]
                alike = [r for r in shown if r and _same_stage(r, record)]
                latest = max(alike or [record], key=lambda r: (not r.lists_keys, r != old))
                (merged.stages if alike else merged.left_out)[name] = latest
        merged.drop_orphaned_stages()

        mine, other, before = ({s.key: s for s in v.sources} for v in (ours, theirs, base))
        added = {s.name: key for key, s in mine.items() if s.name and key not in {*other, *before}}
        for key in other.keys() - mine.keys() - before.keys():
            if twin := added.pop(other[key].name, None):  # as one's first, and by the other's --add
                other[twin] = replace(other.pop(key), key=twin)
        for key in {**before, **mine, **other}:
            if source := self._source(mine.get(key), other.get(key), before.get(key), merged):
                if before and key not in before:
                    source = with_outcomes(source, theirs if key in mine else ours, merged)
                merged.sources.append(source)
        merged.sources.sort(key=lambda source: bool(source.key))

        kinds = sorted({source.kind for source in merged.sources} - {"media"})
        new = [side.keys() - before.keys() for side in (mine, other)]
        if len(kinds) > 1:
            self._dispute(merged, other.keys() - mine.keys(), f"its kind ({', '.join(kinds)})")
        elif before.keys() - {*mine, *other} and new[0] - new[1] and new[1] - new[0]:
            self._dispute(merged, new[1] - new[0], "the source that replaces another")
        return merged

    def _pick(
        self,
        ours: Value,
        theirs: Value,
        base: Value,
        what: str,
        same: Callable[[Value, Value], bool] = eq,
    ) -> tuple[Value, bool]:
        """The side that has changed, and whether that stands."""
        if same(ours, theirs) or same(theirs, base):
            return ours, True
        if same(ours, base):
            return theirs, True
        self.conflicts += [] if self.force else [what]
        return ours, self.force

    def _dispute(self, merged: Version, theirs: set[str], what: str) -> None:
        self.conflicts += [] if self.force else [what]
        if self.force:
            merged.sources = [source for source in merged.sources if source.key not in theirs]
        else:
            merged.sources = [replace(source, is_disputed=True) for source in merged.sources]

    def _source(
        self,
        ours: SourceRecord | None,
        theirs: SourceRecord | None,
        base: SourceRecord | None,
        merged: Version,
    ) -> SourceRecord | None:
        either, before = ours or theirs, base or SourceRecord("media")
        if not either:
            return None
        recut = _recut(ours, theirs) if ours and theirs else set()
        if not recut <= before.digests.keys():  # each was the first to see a file, and they differ
            base = None
        elif before.is_disputed:  # both have settled it, so whatever either kept is a change
            base = SourceRecord("disputed")
        what = f"the source {either.name}".strip()
        winner, is_agreed = self._pick(ours, theirs, base, what, _same_source)
        if not (winner and ours and theirs):
            return winner if is_agreed else replace(either, is_disputed=True)

        loser = theirs if winner is ours else ours
        is_alike = _same_source(winner, loser)
        is_moved = (loser.name, loser.videos) != (before.name, before.videos)
        if is_alike and not loser.part_of and (winner.part_of or is_moved):
            winner, loser = loser, winner
        pieces = (loser, winner) if is_alike and winner.part_of else (winner,)  # splits add up
        tables = {
            name: {id: entry for piece in pieces for id, entry in piece.table(name).items()}
            for name in (MEDIA, QUESTIONS, PATHS, ORIGINS, OTHERS)
        }
        if is_alike and not loser.part_of and winner.others == before.others:
            tables[OTHERS] = loser.others
        is_disputed = not is_agreed or winner.is_disputed or loser.is_disputed
        source = replace(winner, tables=tables, read=None, is_disputed=is_disputed)
        is_one = is_alike or winner.name == loser.name or _same_source(loser, base)
        digests = {id: f for id, f in winner.digests.items() if is_agreed or id not in recut}
        for id in loser.digests.keys() - recut if is_one else ():
            if is_alike or (id in source.media and id not in before.digests):
                digests[id] = loser.digests[id] | digests.get(id, {})
        source.digests = {id: digests[id] for id in winner.digests | loser.digests if id in digests}
        source.take_outcomes([loser, winner] if is_one else [winner], merged)
        if is_one:
            self._imported_rows(source, [ours, theirs, before], merged)
        return source

    def _imported_rows(
        self, source: SourceRecord, sides: list[SourceRecord], merged: Version
    ) -> None:
        for stage, record in merged.stages.items():
            if record.lists_keys:
                name = record.tables(stage).stored
                keys, (ours, theirs, base) = source.table(name), (s.table(name) for s in sides)
                stale = set().union(*(outdated_ids(s, source)[record.per] for s in sides[:2]))
                for id in sorted(ours.keys() & theirs.keys() - stale):
                    keys[id], is_agreed = self._pick(
                        ours[id], theirs[id], base.get(id), f"item {id}"
                    )
                    if not is_agreed:
                        del keys[id]


def _same_stage(one: StageRecord | None, other: StageRecord | None) -> bool:
    return (one and one.fingerprint) == (other and other.fingerprint)


def _same_source(one: SourceRecord | None, other: SourceRecord | None) -> bool:
    """Seeing a file for the first time, as each shard does, changes nothing."""
    if not (one and other):
        return one is other
    return one.says_the_same(other) and not _recut(one, other)


def _recut(one: SourceRecord, other: SourceRecord) -> set[str]:
    """The items whose files have other bytes."""
    theirs = other.digests
    unequal = (id for id, files in one.digests.items() if theirs.get(id, files) != files)
    return {i for i in unequal if any(one.digests[i].get(r) != theirs[i].get(r) for r in ROLES)}
