"""What an extraction has to do: each item's key, and which keys the store lacks."""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reelcache.extract.items import span_of
from reelcache.extract.stages import Job, MediaItem, Stage
from reelcache.features.annotations import Media, Source, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import dataset_kind
from reelcache.features.store import StageRecord, Store
from reelcache.features.store.catalog import keys_of_media, keys_of_texts
from reelcache.features.store.records import SourceRecord, Version
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.extraction.hashing import Hashed


class Shard(NamedTuple):
    """One of `count` disjoint shares of the items. An id's share does not depend on the others."""

    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        """Counting from 0 or from 1 both cover everything: shard n/n is shard 0/n."""
        if text is None:
            return cls()
        number, _, count = text.partition("/")
        if not (number.isdecimal() and count.isdecimal() and int(number) <= int(count) > 0):
            raise UsageError(f"--shard takes i/n with i from 0 to n, such as 3/8; not {text!r}.")
        return cls(int(number) % int(count), int(count))

    def holds(self, id: str) -> bool:
        return self.of == 1 or zlib.crc32(ascii(id).encode()) % self.of == self.number

    def media(self, source: Source) -> list[Media]:
        """A file's segments stay together, so that it is opened once."""
        media = source.annotations.media.values()
        return [m for m in media if self.holds(m.id if m.start is None else m.path)]

    def ids_to_hash(self, source: Source, before: Version) -> Collection[str]:
        """Its own files, and enough of the others that all shards make one version of the source.

        Those are the first file, the files that may have changed, and any that may have moved.
        """
        known = {id for old in before.sources for id in old.digests}
        listed = source.annotations.media.keys()
        if self.of == 1 or not all(old.media.keys() <= listed for old in before.sources):
            return listed
        return {*known, *list(source.files)[:1], *(media.id for media in self.media(source))}


@dataclass
class Plan:
    stages: Mapping[str, Stage]
    stored: dict[str, StageRows]  # by stage, as the store was before the run
    keys: dict[str, dict[str, str]] = field(default_factory=dict)  # stage -> id -> key
    unreadable: dict[str, str] = field(default_factory=dict)  # media id -> reason
    todo: dict[str, set[str]] = field(default_factory=dict)  # stage -> keys to compute
    complete: set[str] = field(default_factory=set)  # the stages whose keys were all stored
    jobs: dict[str, list[Job]] = field(default_factory=dict)  # by what they read


def stored_rows(store: Store, stages: Mapping[str, Stage]) -> dict[str, StageRows]:
    return {name: store.rows_of(name, record) for name, record in stage_records(stages).items()}


def make_plan(
    source: Source,
    stages: Mapping[str, Stage],
    stored: dict[str, StageRows],
    hashed: Hashed,
    record: SourceRecord,
    shard: Shard,
) -> Plan:
    """The record's digests stand in for files that this machine lacks, whose rows may be stored."""
    plan = Plan(stages, stored, todo={name: set() for name in stages})
    per = {stage.per for stage in stages.values()}
    if "media" in per:
        _plan_media(plan, source, hashed, record, shard.media(source))
    if "text" in per:
        questions = [q for q in source.annotations.questions.values() if shard.holds(q.id)]
        keys = keys_of_texts(questions)
        plan.keys |= {name: keys for name, stage in stages.items() if stage.per == "text"}
        _plan_jobs(plan, "text", (text for q in questions if q.text for text in q.texts))
    return plan


def stage_records(stages: Mapping[str, Stage]) -> dict[str, StageRecord]:
    """What a store keeps of each stage."""
    return {
        name: StageRecord(
            stage.fingerprint,
            stage.identity,
            stage.per,
            {input_stage: stages[input_stage].fingerprint for input_stage in stage.inputs},
            stage.recipe,
            stage.info,
            list(stage.modalities),
        )
        for name, stage in stages.items()
    }


def recorded_revisions(stages: Iterable[Stage | StageRecord]) -> dict[str, str]:
    """The hub commit that each model was taken from. Only commits pass, as these become paths."""
    return {
        repository: commit
        for stage in stages
        for repository, commit in stage.info.get("revisions", {}).items()
        if re.fullmatch("[0-9a-f]{40}", str(commit))
    }


def _plan_media(
    plan: Plan, source: Source, hashed: Hashed, record: SourceRecord, media: list[Media]
) -> None:
    digests, kind = record.digests, dataset_kind(source.annotations.kind)
    media = [item for item in media if item.id in digests or not kind.is_unreleased(item)]
    for item in media:
        if item.id in hashed.unreadable:
            plan.unreadable[item.id] = hashed.unreadable[item.id]
        elif hashed.digests.get(item.id, {}) != digests.get(item.id):
            lacking = "file" if item.id not in hashed.digests else "longer every file of"
            reason = f"there is no {lacking} {item.path or item.id}; --videos names their folder"
            if item.id in hashed.changed:
                reason = f"{item.path or item.id} is no longer the dataset's file; name its source"
            plan.unreadable[item.id] = reason
    known = [item for item in media if item.id not in hashed.unreadable]
    stages = {name: stage for name, stage in plan.stages.items() if stage.per == "media"}
    keys = {s: keys_of_media(s, known, digests) for s in {st.modalities for st in stages.values()}}
    plan.keys |= {name: keys[stage.modalities] for name, stage in stages.items()}
    for id in {item.id for of_stage in keys.values() for item in media if item.id not in of_stage}:
        plan.unreadable.setdefault(id, "it has no video; --videos names their folder")

    failed = {
        id
        for name, stage in stage_records(plan.stages).items()
        for id in record.table(stage.tables(name).failures)
    }
    places = {path: place for place, path in enumerate(dict.fromkeys(m.path for m in media))}
    # A stage gives up if all its first items fail, so those that failed before come last.
    found = sorted(
        (item for item in media if item.id in hashed.digests),
        key=lambda item: (item.id in failed, places[item.path]),
    )
    items = (
        MediaItem(m.id, source.files[m.id], hashed.digests[m.id], m.box, span_of(m)) for m in found
    )
    _plan_jobs(plan, "media", items)


def _plan_jobs(plan: Plan, per: str, items: Iterable[MediaItem | Text]) -> None:
    stages = {name: stage for name, stage in plan.stages.items() if stage.per == per}
    # By fingerprint, so that neither an equal item nor an equal stage is computed twice.
    lacking = {
        stage.fingerprint: plan.stored[name].due(plan.keys[name].values())
        for name, stage in stages.items()
    }
    plan.complete |= {name for name, stage in stages.items() if not lacking[stage.fingerprint]}
    jobs = plan.jobs[per] = []
    shared_sets: dict[tuple[str, ...], frozenset[str]] = {}
    for item in items if any(lacking.values()) else ():
        wanted: tuple[str, ...] = ()
        is_whole = per == "text" or item.id not in plan.unreadable
        for name, stage in stages.items():
            key = plan.keys[name].get(item.id)
            # An item of several files may have lost some, and still have those that this one reads.
            if key in lacking[stage.fingerprint] and (is_whole or stage.item_key(item) == key):
                lacking[stage.fingerprint].remove(key)
                plan.todo[name].add(key)
                wanted += (name,)
        if wanted:
            jobs.append(Job(item, shared_sets.setdefault(wanted, frozenset(wanted)), {}))
