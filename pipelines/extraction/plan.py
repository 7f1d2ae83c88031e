"""What an extraction has to do: each item's key, and which keys the store lacks."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reelcache.extract.stages import Job, MediaItem, Stage
from reelcache.features.annotations import MediaFiles, Source, Text
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import progress
from reelcache.features.store import StageRecord, Store
from reelcache.features.store.stage_rows import StageRows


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


@dataclass
class Plan:
    stages: Mapping[str, Stage]
    stored: dict[str, StageRows]  # by stage, as the store was before the run
    keys: dict[str, dict[str, str]] = field(default_factory=dict)  # stage -> id -> key
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # id -> role -> digest
    unreadable: dict[str, str] = field(default_factory=dict)  # media id -> reason
    todo: dict[str, set[str]] = field(default_factory=dict)  # stage -> keys to compute
    jobs: dict[str, list[Job]] = field(default_factory=dict)  # by what they read


def make_plan(
    source: Source,
    stages: Mapping[str, Stage],
    store: Store,
    recorded_digests: Mapping[str, dict[str, str]],
    shard: Shard,
) -> Plan:
    """`recorded_digests` stand in for files that this machine lacks, whose rows may be stored."""
    plan = Plan(stages, {name: store.rows(name, s.fingerprint) for name, s in stages.items()})
    per = {stage.per for stage in stages.values()}
    if "media" in per:
        _plan_items(plan, "media", _media_items(plan, source, recorded_digests, shard))
    if "text" in per:
        questions = (q for q in source.annotations.questions.values() if shard.holds(q.id))
        _plan_items(plan, "text", (text for question in questions for text in question.texts))
    return plan


def stage_records(stages: Mapping[str, Stage]) -> dict[str, StageRecord]:
    """What a store keeps of each stage."""
    return {
        name: StageRecord(
            stage.fingerprint,
            stage.identity,
            stage.per,
            {source: stages[source].fingerprint for source in stage.inputs},
            stage.recipe,
            stage.info,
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


def files_by_role(files: MediaFiles) -> dict[str, Path]:
    return {role: path for role, path in vars(files).items() if path}


def _media_items(
    plan: Plan, source: Source, recorded_digests: Mapping[str, dict[str, str]], shard: Shard
) -> Iterable[MediaItem]:
    media = [media for media in source.annotations.media.values() if shard.holds(media.id)]
    paths = {m.id: files_by_role(source.files[m.id]) for m in media if m.id in source.files}
    every_path = [path for by_role in paths.values() for path in by_role.values()]
    with progress("Hashing", len(every_path), "files", transient=True) as advance:
        found = remembered_digests(every_path, advance)
    for id, path, box, *_ in media:
        results = {role: found[file] for role, file in paths.get(id, {}).items()}
        digests = {role: digest for role, digest in results.items() if isinstance(digest, str)}
        errors = [error for error in results.values() if isinstance(error, OSError)]
        if errors:
            plan.unreadable[id] = f"the file cannot be read: {errors[0].strerror}"
        elif digests:
            plan.digests[id] = digests
            yield MediaItem(id, source.files[id], digests, box)
        else:
            plan.unreadable[id] = f"there is no file {path or id}; --videos names their folder"
            if id in recorded_digests:
                yield MediaItem(id, MediaFiles(), recorded_digests[id], box)


def _plan_items(plan: Plan, per: str, items: Iterable[MediaItem | Text]) -> None:
    stages = [(name, stage) for name, stage in plan.stages.items() if stage.per == per]
    plan.todo |= {name: set() for name, _ in stages}
    plan.keys |= {name: {} for name, _ in stages}
    jobs = plan.jobs[per] = []
    by_sources = {stage.sources: stage for _, stage in stages}  # those that read alike key alike
    shared_sets: dict[tuple[str, ...], frozenset[str]] = {}
    for item in items:
        wanted: tuple[str, ...] = ()
        can_run = per == "text" or item.id not in plan.unreadable
        keys = {sources: stage.item_key(item) for sources, stage in by_sources.items()}
        for name, stage in stages:
            key = plan.keys[name][item.id] = keys[stage.sources]
            if can_run and key not in plan.stored[name] and key not in plan.todo[name]:
                plan.todo[name].add(key)  # so an equal item gets no job of its own
                wanted += (name,)
        if wanted:
            jobs.append(Job(item, shared_sets.setdefault(wanted, frozenset(wanted)), {}))
