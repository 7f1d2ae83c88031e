"""What becomes of a dataset's sources when one is given, by docs/reference/datasets.md."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.keys import content_digest
from reelcache.features.store.records import (
    DIGESTS,
    MEDIA,
    PATHS,
    QUESTIONS,
    Entries,
    SourceRecord,
    Version,
)

_ASKED = ("text", "choices", "answer", "label", "labels", "target")  # and its videos
_SHOWN = ("start", "end", "box")  # of a video's file


def source_path(path: Path) -> str:
    """A link to a file keeps its own name: git-annex and DVC repoint it at each edit."""
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def namesakes(new: SourceRecord, version: Version) -> list[SourceRecord]:
    """The sources that its name stands for. A path may be given as it was typed."""
    names = {new.name, source_path(Path(new.name))} if new.name else set()
    return [old for name, old in version.named_sources().items() if names & {name, old.name}]


def predecessor(new: SourceRecord, version: Version) -> SourceRecord | None:
    """The source that has its name, or else the only one whose questions it has in full."""
    named = namesakes(new, version)
    if len(named) == 1:
        return named[0]
    if not new.name and len(version.sources) == 1:  # Python code that names no source
        return version.sources[0]
    moved = [old for old in named or version.sources if has_all([new], old)]
    return moved[0] if len(moved) == 1 else None


def extended(new: SourceRecord, version: Version) -> SourceRecord | None:
    """For `--add`: the source of its name that it only adds to, if there is one."""
    named = namesakes(new, version)
    for old in named:
        if _keeps_questions(new, old) and has_all([new], old):
            return old
    if named and new.name != new.path:
        raise UsageError(
            f"The source {new.name!r} has other contents, and --add changes no question. Leave "
            "out --add to replace them, or give another --source to keep both."
        )
    return None


def _keeps_questions(new: SourceRecord, old: SourceRecord) -> bool:
    """Apart from what earlier releases did not read, and from the splits that 0.1 made."""

    def is_kept(before: Entries, now: Entries) -> bool:
        unread = {name: now[name] for name in ("fold", "group") if name in now}
        made = {"split": ""} if old.is_format_1 and not now.get("split") else {}
        return unread | before | made == now

    return all(is_kept(entry, new.questions.get(id, {})) for id, entry in old.questions.items())


def refusal(dataset: str, new: SourceRecord, version: Version) -> UsageError:
    named = namesakes(new, version)
    names = [n for n, old in version.named_sources().items() if old in named or not named]
    problem = "has several sources of this name" if named else "holds another source"
    return UsageError(
        f"Dataset {dataset!r} {problem}: {some(names, 9)}. Give --source and one of those names to "
        f"replace its questions, --add to keep them, --replace{' --prune' * bool(named)} to keep "
        "only the new ones, or another --name."
    )


def has_all(holders: Sequence[SourceRecord], source: SourceRecord, media: bool = False) -> bool:
    """Whether they have its every question on the same videos, and with `media` its every item."""
    media = media or not source.questions
    held = Counter(row for holder in holders for row in _rows(holder, [source], media))
    return Counter(_rows(source, holders, media)) <= held


def has_already(holders: Sequence[SourceRecord], new: SourceRecord, version: Version) -> bool:
    """For `--add`. A file that another source never found is none that this one has found."""
    named = namesakes(new, version)

    def as_known(old: SourceRecord) -> SourceRecord:
        if old in named or has_all([new], old, media=True):  # it is this source, wherever it lies
            return old
        unseen = {id: {"video": f"unseen {id}"} for id in old.media}
        return replace(old, tables=old.tables | {DIGESTS: unseen | old.digests})

    return has_all(list(map(as_known, holders)), new, media=True)


def _rows(source: SourceRecord, others: Sequence[SourceRecord], media: bool) -> list[Hashable]:
    """A video is known by its bytes. Where one side has never seen them, its id has to do."""
    digests = {id: files for each in (*others, source) for id, files in each.digests.items()}
    items = {
        id: (content_digest(digests.get(id, {})) or id, *map(str, map(entry.get, _SHOWN)))
        for id, entry in source.media.items()
    }
    questions = [
        (*(str(entry.get(name)) for name in _ASKED), *map(items.get, entry["media"]))
        for entry in source.questions.values()
    ]
    return [*questions, *(set(items.values()) if media else ())]


def carry_over(old: SourceRecord, new: SourceRecord, version: Version) -> None:
    """Give a source's next record what is known of its items. An absent file keeps its digest."""
    for name in (MEDIA, QUESTIONS):
        if old.table(name) == new.table(name) and list(old.table(name)) == list(new.table(name)):
            new.tables[name] = old.table(name)  # which makes each later comparison quick
    by_path = {path: id for id, path in old.paths.items()}
    digests, paths = {}, dict(new.paths)
    for id in new.media:
        old_id = id if id in old.media else by_path.get(paths.get(id), "")  # a box changes an id
        known, found = old.digests.get(old_id, {}), new.digests.get(id, {})
        if files := known if found.items() <= known.items() else found:
            digests[id] = files
        if not found and old_id in old.paths and (known or id not in paths):
            paths[id] = old.paths[old_id]
    if not new.digests:  # none of its files was found there
        new.videos = old.videos or new.videos
    new.digests, new.paths = digests, paths
    new.take_outcomes([old], version)


def carry_by_content(olds: Sequence[SourceRecord], new: SourceRecord, version: Version) -> None:
    """What was imported for other sources holds only for the very same bytes and words."""
    earlier = []
    for old in olds:
        digests = {id: old.digests.get(id, {}) for id in old.media}  # an unseen file matches none
        earlier.append(replace(old, tables=old.tables | {DIGESTS: digests}))
    new.take_outcomes(earlier, version)


def keep_absent_files(folder: SourceRecord, old: SourceRecord) -> list[str]:
    """A folder's listing does not unsay a file that is gone, unless the file has a new name."""
    arrived = {f.get("video") for id, f in folder.digests.items() if id not in old.media}
    stay = [id for id in old.media if old.digests.get(id, {}).get("video", "") not in arrived]
    listed = set(folder.table(MEDIA))
    for name in (MEDIA, PATHS):
        earlier = old.table(name)
        folder.tables[name] = {id: earlier[id] for id in stay if id in earlier} | folder.table(name)
    return [id for id in stay if id not in listed]


def new_key(source: SourceRecord, version: Version) -> str:
    """The same wherever it is added, as by each of a job's shards."""
    keys = (digest_json([source.name or source.said, attempt])[:16] for attempt in count())
    return next(key for key in keys if all(key != old.key for old in version.sources))
