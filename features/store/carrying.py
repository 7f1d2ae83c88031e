"""What a source keeps from its earlier records: all that is known of its unchanged items."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reelcache.features.annotations import text_ids
from reelcache.features.common.hashing import canonical_json
from reelcache.features.store.lineage import settle
from reelcache.features.store.records import DIGESTS, Entries, SourceRecord, Version, past_table


def carry_digests(
    source: SourceRecord, earlier: Sequence[SourceRecord], first_wins: bool = False
) -> list[str]:
    """Give annotations the digests that earlier records of their source have for their items.

    Returns the ids that those records disagree on.
    """
    histories: dict[str, list[list[Any]]] = defaultdict(list)
    paths = dict(source.paths)
    for old in earlier:
        by_path = {path: id for id, path in old.paths.items()}
        for id in source.media:
            # An id changes when its video gains a second box.
            old_id = id if id in old.media else by_path.get(paths.get(id))
            if old_id is None:
                continue
            values, old_path = old.values(DIGESTS, old_id), old.paths.get(old_id)
            if old_path and (id not in paths or (values and id not in histories)):
                paths[id] = old_path  # where the file was found
            if values:
                histories[id].append(values)
    source.paths = paths
    disputed = _settle_entries(source, DIGESTS, histories, first_wins)
    source.unopened = _still_unopened(source, earlier)
    return disputed


def _still_unopened(source: SourceRecord, earlier: Sequence[SourceRecord]) -> Entries:
    if not any(old.unopened for old in earlier):
        return {}
    opened = {
        canonical_json(files)
        for old in earlier
        for id, files in old.digests.items()
        if id not in old.unopened
    }
    return {id: True for id, f in source.digests.items() if canonical_json(f) not in opened}


def carry_outcomes(
    source: SourceRecord,
    earlier: Sequence[SourceRecord],
    version: Version,
    first_wins: bool = False,
    yielding: Sequence[SourceRecord] = (),
) -> list[str]:
    """The same for what the stages made of the unchanged items. `yielding` only fill gaps."""
    disputed = []
    stale = [(old, outdated_ids(old, source)) for old in (*yielding, *earlier)]
    for stage, record in version.stages.items():
        stored, failures = record.tables(stage)
        for name in (failures, stored):
            tables = [(old, _without(old.table(name), ids[record.per])) for old, ids in stale]
            source.tables[name] = {}
            for _, table in tables:
                source.tables[name] |= table
        if record.lists_keys:  # an imported row's key can change, as a file's digest can
            keys, rivals = source.table(stored), tables[len(yielding) :]
            changed = {id for _, table in rivals for id in table if table[id] != keys[id]}
            changed.update(*(old.table(past_table(stored)).keys() & t for old, t in rivals))
            histories = {
                id: [old.values(stored, id) for old, table in rivals if id in table]
                for id in sorted(changed)
            }
            disputed += _settle_entries(source, stored, histories, first_wins)
    return disputed


def _without(table: Entries, ids: set[str]) -> Entries:
    return {id: value for id, value in table.items() if id not in ids} if ids else table


def _settle_entries(
    source: SourceRecord, table: str, histories: Mapping[str, list[list[Any]]], first_wins: bool
) -> list[str]:
    settled = {
        id: settle(rivals, first_wins) if len(rivals) > 1 else (rivals[0], True)
        for id, rivals in histories.items()
    }
    source.set_values(
        table, {id: h if agreed else [*h, None] for id, (h, agreed) in settled.items()}
    )
    return [id for id, (_, agreed) in settled.items() if not agreed]


def outdated_ids(before: SourceRecord, after: SourceRecord) -> dict[str, set[str]]:
    """By what a stage reads, the ids whose rows in `before` do not hold for `after`."""
    media, digests, questions = after.media, after.digests, after.questions
    media_ids = {id for id, files in before.digests.items() if files != digests.get(id)}
    for id, entry in _not_shared(before.media, media):
        if id not in media or entry | {"labels": ()} != media[id] | {"labels": ()}:
            media_ids.add(id)
    texts: set[str] = set()
    for id, entry in _not_shared(before.questions, questions):
        now, choices = questions.get(id, {}), entry.get("choices", ())
        if now.get("text") != entry["text"] or now.get("choices", ()) != choices:
            texts.update([id, *text_ids(id, len(choices))])
    return {"media": media_ids, "text": texts}


def _not_shared(before: Entries, after: Entries) -> Iterable[tuple[str, Any]]:
    return () if before is after else before.items()
