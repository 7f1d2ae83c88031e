"""Extending a dataset's name with new items and stages."""

from dataclasses import dataclass, field

from reelcache.features.annotations import Annotations, Kind
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import canonical_json
from reelcache.features.common.progress import notify
from reelcache.features.store.history import History
from reelcache.features.store.merging import drop_orphaned_stages, outdated_ids
from reelcache.features.store.snapshots import (
    DIGESTS,
    MEDIA,
    ORIGINS,
    PATHS,
    QUESTIONS,
    Contents,
    StageRecord,
    describe,
    write_snapshot,
)
from reelcache.features.store.storage import Storage


@dataclass
class Update:
    """What one run learned about a dataset."""

    annotations: Annotations
    stages: dict[str, StageRecord] = field(default_factory=dict)
    keys: dict[str, dict[str, str]] = field(default_factory=dict)  # stage -> id -> stored key
    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # stage -> id -> reason
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # id -> role -> digest
    videos: str = ""
    replace: bool = False  # may point a stage at another fingerprint, and settles conflicts
    prune: bool = False  # drop the items that the annotations lack
    whole_files: bool = True  # the annotations hold every question of the files that they name


def latest(storage: Storage, name: str) -> tuple[History, Contents, list[str]]:
    """What a writer builds on: the union of the sound heads, and their conflicts."""
    history, checked = History(storage, name), set[str]()
    while unchecked := set(history.heads) - checked:
        history.check_tables(unchecked)
        checked |= unchecked
    return history, *history.resolve(history.heads)


def check_extends(
    history: History, current: Contents, conflicts: list[str], update: Update
) -> None:
    """Refuse an update that would change the meaning of what the name already holds."""
    if update.replace:
        return
    if conflicts:
        raise history.conflict_error(conflicts)
    way_out = "Use another --name, or --replace to point this one at the new"
    if _kinds_clash(current.kind, update.annotations.kind):
        raise UsageError(
            f"Dataset {history.name!r} holds {current.kind} questions, and this source has "
            f"{update.annotations.kind} ones. {way_out} questions."
        )
    for stage, record in update.stages.items():
        old = current.stages.get(stage, record)
        if old.fingerprint != record.fingerprint and current.count(old.keys_table(stage)):
            raise UsageError(
                f"Dataset {history.name!r} already has {stage} with other settings: "
                f"{some(changed_settings(old, record), 3)}. {way_out} features."
            )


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


def commit(storage: Storage, name: str, update: Update) -> None:
    """Write a snapshot that takes in the heads and the update, unless it would add nothing."""
    history, current, conflicts = latest(storage, name)
    check_extends(history, current, conflicts, update)
    for snapshot in history.damaged.keys() - history.ancestors:
        notify(f"A snapshot of {name!r} was damaged. What it alone listed needs `extract` again.")
        history.set_aside(snapshot)
    contents = _apply(current, update)
    unchanged = canonical_json(describe(contents)) == canonical_json(describe(current)) and all(
        contents.table(table) == current.table(table) for table in contents.table_names()
    )
    if len(history.heads) != 1 or not unchanged:
        write_snapshot(storage, history.folder, contents, history.ancestors | {*history.snapshots})


def _kinds_clash(old: Kind, new: Kind) -> bool:
    return old != new and "media" not in (old, new)


def _apply(current: Contents, update: Update) -> Contents:
    contents = _annotate(current, update)
    contents.stages = current.stages | update.stages
    if dropped := drop_orphaned_stages(contents):
        notify(f"Left out {some(dropped)}, made from the replaced features: extract it again.")
    outdated = outdated_ids(current, contents)
    for stage, record in contents.stages.items():
        stale, fresh = outdated[record.per], update.keys.get(stage, {})
        keys_table, failures_table = record.keys_table(stage), record.failures_table(stage)
        old_keys, old_failures = current.table(keys_table), current.table(failures_table)
        keys = {id: key for id, key in old_keys.items() if id in fresh or id not in stale} | fresh
        failures = {id: reason for id, reason in old_failures.items() if id not in stale}
        failures |= update.failures.get(stage, {})
        contents.tables[keys_table] = keys
        contents.tables[failures_table] = {
            id: why for id, why in failures.items() if id not in keys
        }
        changed = (stale & old_keys.keys()) - keys.keys()
        if changed and stage not in update.stages:
            notify(f"{stage} no longer lists {len(changed):,} items that changed or were removed.")
    return contents


def _annotate(current: Contents, update: Update) -> Contents:
    """The old annotations with the update's laid over them."""
    new = Contents.of(update.annotations)
    kind = current.kind if new.kind == "media" and not update.prune else new.kind
    contents = Contents(kind, update.videos or current.videos)
    dropped = _dropped_questions(current, new, update)
    if dropped:
        notify(f"Dropped {len(dropped):,} questions that the source no longer has.")
    for name in (QUESTIONS, ORIGINS):
        kept = {id: value for id, value in current.table(name).items() if id not in dropped}
        contents.tables[name] = kept | new.table(name)
    if new.kind == "media" and not update.prune:  # a bare folder knows of no boxes or labels
        new.tables[MEDIA] = new.table(MEDIA) | current.table(MEDIA)
    old_digests = current.table(DIGESTS)
    new.tables[DIGESTS] = {
        id: old_digests.get(id, {}) | files for id, files in update.digests.items()
    }
    for name in (MEDIA, PATHS, DIGESTS):
        old = current.table(name)
        if update.prune:
            old = {id: value for id, value in old.items() if id in update.annotations.media}
        contents.tables[name] = old | new.table(name)
    return contents


def _dropped_questions(current: Contents, new: Contents, update: Update) -> set[str]:
    """A row deleted from a file leaves the dataset; another file of that name only adds to it."""
    old, origins = current.table(QUESTIONS), current.table(ORIGINS)
    gone = old.keys() - new.table(QUESTIONS).keys()
    if update.prune or _kinds_clash(current.kind, new.kind):
        return gone
    if not (gone and update.whole_files):
        return set()
    read_now = {(q.origin, id) for q in update.annotations.questions.values() for id in q.media}
    reread = {
        origin
        for id, origin in origins.items()
        if id in old and any((origin, media_id) in read_now for media_id in old[id][2])
    }
    return {id for id in gone if origins.get(id) in reread}
