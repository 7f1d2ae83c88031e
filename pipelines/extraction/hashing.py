"""The digests of a source's files, with a second one where 0.1 misread a file's pictures."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from reelcache.extract.media.pool import DecoderPool
from reelcache.features.annotations import MediaFiles, Source
from reelcache.features.common.digests import file_stamp, remembered_digests, remembered_numbers
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Failure
from reelcache.features.store import Dataset

_PICTURE_ROLES = ("video", "image")
_OF_SOUND = ("audio", "log_mel")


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


def check_pictures(data: Dataset, used: Iterable[str]) -> None:
    """Refuse to train on rows that 0.1 made from files which it read wrongly."""
    records = [data.stages[stage] for stage in used]
    extracted = [r for r in records if r.recipe and r.per == "media"]
    if all(record.identity.get("extractor") in _OF_SOUND for record in extracted):
        return
    paths = {
        Path(source.videos, item.path)
        for id, item in data.catalog.media.items()
        if (source := data.catalog.source_of(id)) and source.is_format_1 and id in data.digests
    }
    if not paths:
        return
    from reelcache.extract.media.revision import misread

    here = {digest_json([str(p), file_stamp(p)]): p for p in paths if os.path.isfile(p)}  # noqa: PTH113
    wrong = [here[key] for key, n in remembered_numbers(here, _picture_revisions).items() if n == 1]
    wrong += misread(Path(os.devnull, path.name) for path in paths - {*here.values()})  # by name
    if wrong:
        raise UsageError(
            f"reelcache 0.1 read the pictures of {len(wrong):,} files of {data.name!r} wrongly: "
            f"{some(sorted(path.name for path in wrong), 3)}. Run the same `reelcache extract` "
            "again, which computes just those anew."
        )


def _picture_revisions(paths: list[Path]) -> Iterator[int | Failure]:
    with DecoderPool() as pool, progress("Opening", len(paths), "files", transient=True) as advance:
        for revision in pool.picture_revisions(paths):
            advance()
            yield revision
