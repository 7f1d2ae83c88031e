"""The snapshots of reelcache 0.2, merged as it merged them, so that its runs see the same rows.

Each source, stage and file had a history, the list of its values. A history that holds another's
values in their order is the newer one.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from reelcache.features.store.legacy import format_1
from reelcache.features.store.legacy.format_1 import OldSnapshot
from reelcache.features.store.legacy.models import upgraded
from reelcache.features.store.records import (
    DIGESTS,
    MEDIA,
    OPENED,
    ORIGINS,
    PATHS,
    QUESTIONS,
    Entries,
    SourceRecord,
    Version,
    outdated_ids,
)
from reelcache.features.store.snapshots import SOURCES, Snapshot

_REPLACED = "replaced"  # in a source's history: what stands before this was another source


@dataclass(eq=False)
class _Source(SourceRecord):
    history: list[str] = field(default_factory=list)  # a digest for each edit, oldest first

    def values(self, table: str, id: str) -> list[Any]:
        past, value = self.table(f"past/{table}").get(id, []), self.table(table).get(id)
        return [*past, value] if past or value else []


@dataclass
class _Head:
    version: Version
    sources: list[_Source]
    histories: dict[str, list[str]]  # each stage's fingerprints


def resolve(
    names: Sequence[str], snapshots: Mapping[str, Snapshot | OldSnapshot]
) -> tuple[Version, list[str]]:
    """The union of snapshots of formats 1 and 2, and what they disagree on."""
    first = {name: s for name, s in snapshots.items() if isinstance(s, OldSnapshot)}
    heads = [_read(s) for name in names if isinstance(s := snapshots[name], Snapshot)]
    conflicts: list[str] = []
    if oldest := [first[name] for name in names if name in first]:
        version, conflicts = format_1.read_version(oldest, first)
        line = sorted({name for head in oldest for name in (*head.parents, head.name)})
        source = _Source(**vars(version.sources[0]), history=line)
        past = sorted((first[name] for name in line if name in first), key=lambda s: s.depth)
        histories = {}
        for stage, record in version.stages.items():
            fingerprints = [s.stages[stage].fingerprint for s in past if stage in s.stages]
            histories[stage] = [f for f, _ in groupby([*fingerprints, record.fingerprint])]
        heads.append(_Head(version, [source], histories))
    return (heads[0].version if len(heads) == 1 else _merge(heads, conflicts)), conflicts


def _read(snapshot: Snapshot) -> _Head:
    def entries(key: str, table: str) -> Entries:
        if table != OPENED:
            return snapshot.read_entries(key, table)
        unopened = entries(key, "unopened")
        return {id: True for id in entries(key, DIGESTS) if id not in unopened}

    sources = []
    for key, about in snapshot.read_table(SOURCES).items():
        history = list(entries(key, "histories").values())
        source = _Source(about["kind"], about["path"], about["path"], about["videos"], key)
        source.part_of = history[-1] if about["is_partial"] else ""
        source.history, source.read = history, partial(entries, key)
        if about["is_format_1"]:
            source.is_format_1, source.name = True, format_1.NAME
        sources.append(source)
    stages = {name: upgraded(record) for name, record in snapshot.stages.items()}
    version = Version(list(sources), stages, call=snapshot.contents["call"])
    return _Head(version, sources, snapshot.contents["histories"])


def _merge(heads: Sequence[_Head], conflicts: list[str]) -> Version:
    merged = Version(call=next((head.version.call for head in heads if head.version.call), {}))
    for stage in dict.fromkeys(stage for head in heads for stage in head.histories):
        fingerprint = _newest_value([head.histories.get(stage, []) for head in heads])
        records = [head.version.stages[stage] for head in heads if stage in head.version.stages]
        if fingerprint is ...:
            conflicts.append(f"the settings of stage {stage}")
        elif records := [record for record in records if record.fingerprint == fingerprint]:
            merged.stages[stage] = max(records, key=lambda record: not record.lists_keys)
    merged.drop_orphaned_stages()

    for rivals, older in _lineages([source for head in heads for source in head.sources]):
        first = rivals[0]
        if not all(s.history == first.history or s.says_the_same(first) for s in rivals):
            merged.sources.append(replace(first, is_disputed=True, tables={DIGESTS: {}}))
            conflicts.append(f"the source {first.name}".strip())
            continue
        pieces = [source for source in rivals if not source.part_of][:1] or rivals
        tables = {
            name: {id: entry for piece in pieces for id, entry in piece.table(name).items()}
            for name in (MEDIA, QUESTIONS, PATHS, ORIGINS)
        }
        source = replace(pieces[0], key=min(s.key for s in rivals), tables=tables, read=None)
        # Format 1 kept no history of its files, so an older record of it disputes nothing.
        known = [*rivals, *(s for s in older if not s.is_format_1)]
        disputed = _take_digests(source, known)
        source.take_outcomes([*(s for s in older if s.is_format_1), *known], merged)
        for stage, record in merged.stages.items():
            name, histories = record.tables(stage).stored, defaultdict(list)
            for old in known if record.lists_keys else ():
                for id in old.table(name).keys() - outdated_ids(old, source)[record.per]:
                    histories[id].append(old.values(name, id))
            disputed += _take_values(source, name, histories)
        merged.sources.append(source)
        conflicts += [f"item {id}" for id in disputed]
    merged.sources.sort(key=lambda source: bool(source.key))
    if len(kinds := sorted({source.kind for source in merged.sources} - {"media"})) > 1:
        conflicts.insert(0, f"its kind ({', '.join(kinds)})")
    return merged


def _lineages(sources: Sequence[_Source]) -> list[tuple[list[_Source], list[_Source]]]:
    """For each source of the dataset: its newest records, and its older ones."""
    holding = defaultdict(list)
    for source in sources:
        for edit in set(source.history):
            holding[edit].append(source)
    lineages: list[tuple[list[_Source], list[_Source]]] = []
    places: dict[tuple[str, str], int] = {}
    surpassed = []
    for source in sources:
        longer = (s for s in holding[source.history[-1]] if len(s.history) > len(source.history))
        if newer := [other for other in longer if _is_within(source.history, other.history)]:
            surpassed.append((source, newer))
            continue
        marks = [("key", source.key), *[("path", source.path)] * bool(source.path)]
        place = next((places[mark] for mark in marks if mark in places), len(lineages))
        places |= dict.fromkeys(marks, place)
        if place == len(lineages):
            lineages.append(([], []))
        lineages[place][0].append(source)
    place_of = {source: place for place, (newest, _) in enumerate(lineages) for source in newest}
    for source, newer in surpassed:
        for place in {place_of[s] for s in newer if s in place_of and not _was_replaced(source, s)}:
            lineages[place][1].append(source)
    return lineages


def _was_replaced(old: _Source, new: _Source) -> bool:
    cut = max((n for n, edit in enumerate(new.history) if edit == _REPLACED), default=0)
    return _is_within(old.history, new.history[:cut])


def _take_digests(source: SourceRecord, earlier: Sequence[_Source]) -> list[str]:
    histories: dict[str, list[list[Any]]] = defaultdict(list)
    for old in earlier:
        by_path = {path: id for id, path in old.paths.items()}
        for id in source.media:
            old_id = id if id in old.media else by_path.get(source.paths.get(id), "")
            if values := old.values(DIGESTS, old_id):
                if id not in histories and old_id in old.paths:
                    source.paths[id] = old.paths[old_id]
                histories[id].append(values)
    return _take_values(source, DIGESTS, histories)


def _take_values(
    source: SourceRecord, table: str, histories: Mapping[str, list[list[Any]]]
) -> list[str]:
    """Give each entry its newest value. Returns the ids of those that have none."""
    newest = {id: _newest_value(rivals) for id, rivals in histories.items()}
    entries = (source.table(table) | newest).items()
    source.tables[table] = {id: value for id, value in entries if value and value is not ...}
    return sorted(id for id, value in newest.items() if value is ...)


def _newest_value(histories: Sequence[list[Any]]) -> Any:
    """An ellipsis if the histories disagree."""
    newest = [h for h in histories if not any(h != o and _is_within(h, o) for o in histories)]
    return newest[0][-1] if all(history[-1] == newest[0][-1] for history in newest) else ...


def _is_within(older: Sequence[Any], newer: Sequence[Any]) -> bool:
    remaining = iter(newer)
    return all(value in remaining for value in older)
