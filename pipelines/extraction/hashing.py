"""The digests of a source's files, with a second one where 0.1 misread a file's pictures."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from reelcache.extract.media.pool import DecoderPool
from reelcache.features.annotations import MediaFiles, Source
from reelcache.features.common.digests import remembered_digests, remembered_numbers
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Failure
from reelcache.features.store import Dataset, StageRecord
from reelcache.features.store.records import UNOPENED

_PICTURE_ROLES = ("video", "image")
_OF_SOUND = ("audio", "log_mel")
_ALWAYS_MISREAD = {".avif", ".heic", ".heif", ".hif", ".mjpeg"}


@dataclass
class Hashed:
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # media id -> role -> digest
    unreadable: dict[str, str] = field(default_factory=dict)  # media id -> reason


def files_by_role(files: MediaFiles) -> dict[str, Path]:
    return {role: path for role, path in vars(files).items() if path}


def hash_files(source: Source, ids: Collection[str]) -> Hashed:
    """Of those ids whose files were found."""
    paths = {id: files_by_role(files) for id, files in source.files.items() if id in ids}
    every_path = dict.fromkeys(path for by_role in paths.values() for path in by_role.values())
    with progress("Hashing", len(every_path), "files", transient=True) as advance:
        found = remembered_digests(every_path, advance)
    hashed = Hashed()
    for id, by_role in paths.items():
        results = {role: found[path] for role, path in by_role.items()}
        if errors := [error for error in results.values() if isinstance(error, OSError)]:
            hashed.unreadable[id] = f"the file cannot be read: {errors[0].strerror}"
        elif results:
            hashed.digests[id] = {role: str(digest) for role, digest in results.items()}
    pictures = [
        (i, role) for i, files in hashed.digests.items() for role in _PICTURE_ROLES if role in files
    ]
    by_digest = {hashed.digests[id][role]: paths[id][role] for id, role in pictures}
    revisions = remembered_numbers(by_digest, _picture_revisions)
    for id, role in pictures:
        revision = revisions[digest := hashed.digests[id][role]]
        if isinstance(revision, Failure):
            hashed.unreadable[id] = revision.reason
        elif revision:
            hashed.digests[id][f"{role}.picture"] = digest_json([digest, revision])
    hashed.digests = {id: d for id, d in hashed.digests.items() if id not in hashed.unreadable}
    return hashed


def check_pictures(data: Dataset, used: Iterable[str], refuse: bool = True) -> list[str]:
    """Refuses rows that 0.1 made from files which it misread. Returns what it cannot tell."""
    stages = [stage for stage in used if _reads_pictures(data.stages[stage])]
    unopened = data.catalog.table(UNOPENED, "media") if stages else {}
    media = [
        item
        for id, item in data.annotations.media.items()
        if id in unopened and any(id in data[stage] for stage in stages)
    ]
    paths = {item.id: Path(data.folder_of(item.id), item.path) for item in media}
    here = {id: MediaFiles(path) for id, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113
    found = hash_files(Source(data.annotations, here, Path()), here).digests
    wrong, unknown = set(), set()
    for item in media:
        now, then = found.get(item.id, {}), data.digests[item.id]
        is_here = now.get("video", "") == then.get("video")
        if "video.picture" in now if is_here else paths[item.id].suffix.lower() in _ALWAYS_MISREAD:
            wrong.add(item.path)
        elif not is_here or "image" in then:
            unknown.add(item.path or item.id)
    cautions = []
    if wrong:
        cautions.append(
            f"reelcache 0.1 read the pictures of these files of {data.name!r} wrongly: "
            f"{some(sorted(wrong), 3)}. Run the same `reelcache extract` again, which computes "
            "just those anew, and then train. If one is lost, remove its row, or give --prune."
        )
        if refuse:
            raise UsageError(cautions[0])
    if unknown:
        cautions.append(
            "reelcache 0.1 misread HDR, transparent and cropped videos and some pictures. These "
            f"files of {data.name!r} are not here to tell: {some(sorted(unknown), 3)}. The same "
            "`reelcache extract` checks those that it finds, and mends them if need be."
        )
    return cautions


def _reads_pictures(record: StageRecord) -> bool:
    """Format 1 did not record `sources`."""
    is_sound = record.modalities == ["audio"] or record.identity.get("extractor") in _OF_SOUND
    return bool(record.recipe) and record.per == "media" and not is_sound


def _picture_revisions(paths: list[Path]) -> Iterator[int | Failure]:
    with DecoderPool() as pool, progress("Opening", len(paths), "files", transient=True) as advance:
        for revision in pool.picture_revisions(paths):
            advance()
            yield revision
