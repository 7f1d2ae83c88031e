"""The digests of a source's files."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from reelcache.features.annotations import MediaFiles, Source
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.progress import progress


@dataclass
class Hashed:
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # media id -> role -> digest
    unreadable: dict[str, str] = field(default_factory=dict)  # media id -> reason
    changed: set[str] = field(default_factory=set)  # other bytes lie where the dataset's did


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
    return hashed
