"""Versions that were written apart. A source's annotations are taken whole, from the newest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from reelcache.features.store.carrying import carry_digests, carry_outcomes
from reelcache.features.store.lineage import is_within, joined, settle, succeed, was_replaced
from reelcache.features.store.records import MEDIA, ORIGINS, PATHS, QUESTIONS, SourceRecord, Version


def merge(versions: Sequence[Version], first_wins: bool = False) -> tuple[Version, list[str]]:
    """The union, and what the versions disagree on.

    A disputed stage or file is left out, and sources that are rivals all stay.
    """
    if len(versions) < 2:
        return versions[0] if versions else Version(), []
    merged = Version(call=next((version.call for version in versions if version.call), {}))
    conflicts = []
    for stage in dict.fromkeys(stage for version in versions for stage in version.histories):
        history, agreed = settle([v.histories.get(stage, []) for v in versions], first_wins)
        merged.histories[stage] = history
        records = [v.stages[stage] for v in versions if stage in v.stages]
        if not agreed:
            conflicts.append(f"the settings of stage {stage}")
        elif records := [record for record in records if record.fingerprint == history[-1]]:
            merged.stages[stage] = max(records, key=lambda record: bool(record.modalities))
    merged.drop_orphaned_stages()

    for rivals, older in _lineages([s for version in versions for s in version.sources]):
        first = rivals[0]
        alike = [s for s in rivals if s.history == first.history or s.says_the_same(first)]
        others = [s for s in rivals if not any(s is same for same in alike)]
        if others and not first_wins:
            merged.sources += rivals
            conflicts.append(f"the annotations of {first.path or 'their source'}")
            continue
        source = _newest(alike)
        source.history = succeed(others, joined([s.history for s in alike]))
        # Format 1 kept no history of its files, so an older record of it disputes nothing.
        known = [*alike, *(s for s in older if not s.is_format_1)]
        disputed = carry_digests(source, known, first_wins)
        yielding = [s for s in older if s.is_format_1]
        disputed += carry_outcomes(source, known, merged, first_wins, yielding)
        merged.sources.append(source)
        conflicts += [f"item {id}" for id in disputed]
    merged.sources.sort(key=lambda source: bool(source.key))
    if len(kinds := sorted({source.kind for source in merged.sources} - {"media"})) > 1:
        conflicts.insert(0, f"the kind of dataset ({', '.join(kinds)})")
    return merged, conflicts


def _lineages(
    sources: Sequence[SourceRecord],
) -> list[tuple[list[SourceRecord], list[SourceRecord]]]:
    """For each source of the dataset: its newest records, and its older ones."""
    holding = defaultdict(list)
    for source in sources:
        for edit in set(source.history):
            holding[edit].append(source)
    lineages: list[tuple[list[SourceRecord], list[SourceRecord]]] = []
    places: dict[tuple[str, str], int] = {}
    surpassed = []
    for source in sources:
        newer = [
            other
            for other in holding[source.history[-1]]
            if len(other.history) > len(source.history) and is_within(source.history, other.history)
        ]
        if newer:
            surpassed.append((source, newer))
            continue
        marks = [("key", source.key), *[("path", source.path)] * bool(source.path)]
        place = next((places[mark] for mark in marks if mark in places), len(lineages))
        places |= dict.fromkeys(marks, place)
        if place == len(lineages):
            lineages.append(([], []))
        lineages[place][0].append(source)
    place_of = {id(s): place for place, (newest, _) in enumerate(lineages) for s in newest}
    for source, newer in surpassed:
        heirs = (s for s in newer if id(s) in place_of and not was_replaced(source, s))
        for place in {place_of[id(heir)] for heir in heirs}:
            lineages[place][1].append(source)
    return lineages


def _newest(alike: Sequence[SourceRecord]) -> SourceRecord:
    """The annotations alone. Copies of some splits add up."""
    pieces = [source for source in alike if not source.is_partial][:1] or alike
    tables = {
        name: {id: entry for piece in pieces for id, entry in piece.table(name).items()}
        for name in (MEDIA, QUESTIONS, PATHS, ORIGINS)
    }
    key = min(source.key for source in alike)
    return replace(pieces[0], key=key, tables=tables, read=None)
