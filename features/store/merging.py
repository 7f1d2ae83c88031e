"""The union of a dataset's heads: each contributes what it changed since they parted."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from reelcache.features.annotations import text_ids
from reelcache.features.store.snapshots import DIGESTS, MEDIA, ORIGINS, PATHS, QUESTIONS, Contents

Value = TypeVar("Value")

_HINT_TABLES = (PATHS, ORIGINS, "failures/")  # no row depends on these, so they never conflict


def merge(heads: Sequence[Contents], base: Contents) -> tuple[Contents, list[str]]:
    """The union, and what the heads disagree on. The union leaves those entries out."""
    merged = Contents(videos=next((head.videos for head in heads if head.videos), ""))
    conflicts = []
    kinds = sorted({head.kind for head in heads} - {"media"})
    merged.kind = kinds[0] if kinds else "media"
    if len(kinds) > 1:
        conflicts.append(f"the kind of dataset ({', '.join(kinds)})")

    def fingerprints(contents: Contents) -> dict[str, str]:
        return {stage: record.fingerprint for stage, record in contents.stages.items()}

    chosen, disputed = _three_way([fingerprints(head) for head in heads], fingerprints(base))
    conflicts += [f"the settings of stage {stage}" for stage in disputed]
    for head in heads:
        for stage, record in head.stages.items():
            if chosen.get(stage) == record.fingerprint:
                merged.stages.setdefault(stage, record)
    drop_orphaned_stages(merged)

    for name in merged.table_names():
        tables = [head.table(name) for head in heads]
        merged.tables[name], disputed = _three_way(tables, base.table(name))
        if name.startswith(_HINT_TABLES):
            merged.tables[name].update(disputed)
        else:
            conflicts += [f"item {id}" for id in disputed]

    # One head may have added a stage for a video that another has since replaced.
    stale = [outdated_ids(head, merged) for head in heads]
    for stage, record in merged.stages.items():
        name = record.keys_table(stage)
        keys = merged.table(name)
        for id in set().union(*(ids[record.per] for ids in stale)) & keys.keys():
            vouching = (
                head for head, ids in zip(heads, stale, strict=True) if id not in ids[record.per]
            )
            if all(head.table(name).get(id) != keys[id] for head in vouching):
                del keys[id]
    return merged, list(dict.fromkeys(conflicts))


def outdated_ids(before: Contents, after: Contents) -> dict[str, set[str]]:
    """By what a stage reads, the ids whose rows in `before` do not hold for `after`."""
    media, digests, questions = after.table(MEDIA), after.table(DIGESTS), after.table(QUESTIONS)
    media_ids = {
        id for id, (box, _) in before.table(MEDIA).items() if id not in media or media[id][0] != box
    }
    for id, files in before.table(DIGESTS).items():
        if not files.items() <= digests.get(id, {}).items():
            media_ids.add(id)
    texts: set[str] = set()
    for id, (_, text, _, choices, *_) in before.table(QUESTIONS).items():
        if id not in questions or (questions[id][1], questions[id][3]) != (text, choices):
            texts.update(text_ids(id, len(choices)))
    return {"media": media_ids, "text": texts}


def drop_orphaned_stages(contents: Contents) -> list[str]:
    """Remove the stages that were computed from a stage which now has other settings."""
    dropped: list[str] = []
    current = {stage: record.fingerprint for stage, record in contents.stages.items()}
    while orphans := [
        stage
        for stage, record in contents.stages.items()
        if any(
            name in dropped or current.get(name, fingerprint) != fingerprint
            for name, fingerprint in record.inputs.items()
        )
    ]:
        for stage in orphans:
            del contents.stages[stage]
        dropped += orphans
    return dropped


def _three_way(
    heads: Sequence[Mapping[str, Value]], base: Mapping[str, Value]
) -> tuple[dict[str, Value], dict[str, Value]]:
    """The agreed entries, and for each disputed one the first head's value."""
    changes: dict[str, Value] = {}
    disputed: dict[str, Any] = {}
    removed: set[str] = set()
    for head in heads:
        removed |= base.keys() - head.keys()
        for id, value in head.items():
            if value != base.get(id) and changes.setdefault(id, value) != value:
                disputed[id] = changes[id]
    agreed = {id: value for id, value in base.items() if id not in removed} | changes
    for id in disputed:
        del agreed[id]
    return agreed, disputed
