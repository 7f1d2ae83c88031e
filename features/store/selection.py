"""What a copy takes of a dataset: some of its version, and the keys of the rows."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

from reelcache.features.annotations import Media, text_ids
from reelcache.features.keys import text_keys
from reelcache.features.store.catalog import keys_of_media
from reelcache.features.store.dataset import Dataset
from reelcache.features.store.history import History
from reelcache.features.store.records import (
    DIGESTS,
    MEDIA,
    ORIGINS,
    OTHERS,
    PATHS,
    QUESTIONS,
    Entries,
    SourceRecord,
    StageRecord,
    Version,
)
from reelcache.features.store.snapshots import Snapshot

Wanted: TypeAlias = list[tuple[str, StageRecord, set[str]]]  # stages, with the keys of their rows


def some_of(
    data: Dataset, stages: Collection[str], splits: Collection[str], named: Collection[str]
) -> Version:
    """The version with only these stages and splits. None given means all.

    The `named` splits come too, but without their rows.
    """
    whole = data.catalog.version
    kept = {n: record for n, record in whole.stages.items() if n in stages or not stages}
    left_out = {n: r for n, r in (whole.left_out | whole.stages).items() if n not in kept}
    part = Version([], kept, left_out, whole.call)
    for source, ids in data.catalog.renamed("text"):
        if not splits:
            tables = {name: source.table(name) for name in part.table_names()}
            part.sources.append(replace(source, tables=tables, read=None))
            continue
        questions = {
            id: entry | {"split": question.split}  # a made split would otherwise be made anew
            for id, entry in source.questions.items()
            if (question := data.annotations.questions.get(ids.get(id, id)))
        }
        with_rows = _of_splits(source, questions, splits)
        with_rows.take_outcomes([source], part)
        listed = _of_splits(source, questions, {*splits, *named})
        part.sources.append(replace(listed, tables=with_rows.tables | listed.tables))
    return part


def _of_splits(source: SourceRecord, entries: Entries, splits: Collection[str]) -> SourceRecord:
    questions = {id: entry for id, entry in entries.items() if entry["split"] in splits}
    media = {id for entry in questions.values() for id in entry["media"]}
    tables = {
        name: {id: value for id, value in source.table(name).items() if id in ids}
        for name, ids in ((MEDIA, media), (PATHS, media), (ORIGINS, questions), (OTHERS, questions))
    }
    tables |= {QUESTIONS: questions, DIGESTS: source.digests}  # all, so that a merge sees changes
    return replace(source, part_of=source.said, tables=tables, read=None)


def keys_of_splits(data: Dataset, stages: Collection[str], splits: Collection[str]) -> Wanted:
    questions = [q for q in data.annotations.questions.values() if q.split in splits]
    ids = {
        "media": {id for question in questions for id in question.media},
        "text": {id for q in questions for id in text_ids(q.id, len(q.choices))},
    }
    return [
        (name, stage, {k for i, k in data.keys(name).items() if not splits or i in ids[stage.per]})
        for name, stage in data.stages.items()
        if name in stages or not stages
    ]


def keys_of_every_version(history: History) -> Wanted:
    """A run may have pinned any version. Each table file is read once, not each version."""
    records: dict[tuple[str, str, bool], StageRecord] = {}
    listed: dict[str, set[str]] = defaultdict(set)
    files: dict[str, set[str]] = defaultdict(set)
    for snapshot in history.snapshots.values():
        records |= {(n, r.fingerprint, r.lists_keys): r for n, r in snapshot.stages.items()}
        if isinstance(snapshot, Snapshot):
            for table, file in snapshot.tables.items():
                files[table].update(history.tables.chain(file))
        else:
            for table in (record.tables(n).stored for n, record in snapshot.stages.items()):
                listed[table].update(snapshot.read_table(table).values())

    def variants(table: str) -> dict[tuple[str, str], list[Any]]:
        found: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for source, id, value in (row for f in files[table] for row in history.tables.own_rows(f)):
            if value not in found[source, id]:
                found[source, id].append(value)
        return found

    entries, digests = variants(MEDIA), variants(DIGESTS)
    items = [pair for item, values in digests.items() for pair in product(entries[item], values)]
    by_number = SourceRecord("media", tables={MEDIA: {str(n): e for n, (e, _) in enumerate(items)}})
    media, known = by_number.decode(Media).values(), {str(n): d for n, (_, d) in enumerate(items)}
    questions = [entry for values in variants(QUESTIONS).values() for entry in values]
    texts = {key for q in questions for key in text_keys(q["text"], q.get("choices") or [None])}

    def keys(stage: str, record: StageRecord) -> set[str]:
        if record.lists_keys:
            table = record.tables(stage).stored
            return listed[table].union(*variants(table).values())
        is_text = record.per == "text"
        return texts if is_text else set(keys_of_media(record.modalities, media, known).values())

    return [(stage, record, keys(stage, record)) for (stage, *_), record in records.items()]
