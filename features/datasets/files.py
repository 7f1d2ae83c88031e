"""Lists the media files of a folder, and finds those that annotations name."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unicodedata import normalize

from reelcache.features.annotations import Media, MediaFiles, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import (
    VIDEO_EXTENSIONS,
    extension,
    frame_files,
    is_media,
    names,
    stem,
    without_extension,
)

# What archivers, file servers and Windows leave behind, besides names that start with a dot.
_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle", "Thumbs.db", "desktop.ini"}


@dataclass
class Listing:
    """Paths relative to the root, with forward slashes."""

    media: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def walk(root: Path) -> Listing:
    """Links to folders are followed last, and only to folders not yet seen, so cycles end."""
    listing = Listing()
    seen: set[str] = set()
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        folder = os.path.realpath(f"{root}/{prefix}")
        if folder in seen:
            continue
        seen.add(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            listing.unreadable.append(prefix)
            continue
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name in _LITTER:
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.appendleft(f"{prefix}{name}/")
            elif entry.is_symlink() and Path(entry).is_dir():
                waiting.append(f"{prefix}{name}/")
            # A dead link is kept, so that it is reported. A pipe would block its reader for ever.
            elif is_media(name) and (entry.is_file(follow_symlinks=False) or _file_or_dead(entry)):
                listing.media.append(prefix + name)
            else:
                listing.others.append(prefix + name)
    listing.media.sort()
    return listing


def _file_or_dead(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_file() or not Path(entry).exists()


def find_by_id(source: Source, prefix: str = "") -> Source:
    """Find a video with the stem of each path, or `<prefix><id>` or `<id>`, below their folder."""
    by_stem, found = _by_stem(source.videos, VIDEO_EXTENSIONS), {}
    for id, media in source.annotations.media.items():
        if paths := by_stem.get(stem(media.path)) or by_stem.get(prefix + id) or by_stem.get(id):
            found[id] = _likeliest(source, media, paths)
    return with_paths(source, found)


def find_bare_names(source: Source) -> Source:
    """Look in every folder for what is still missing and was named without a folder."""
    media = source.annotations.media
    bare = {id: m for id, m in media.items() if id not in source.files and "/" not in m.path}
    taken = {item.path for id, item in media.items() if "/" in item.path and id in source.files}
    index = _by_name(walk(source.videos).media if bare else ())
    found = {}
    for id, item in bare.items():
        paths = index.get(_spelling(item.path), [])
        if paths := [path for path in paths if path not in taken]:  # another row's file is not its
            found[id] = _only(source, item, paths)
    return with_paths(source, found)


def _by_stem(root: Path, extensions: frozenset[str]) -> dict[str, list[str]]:
    by_stem = defaultdict(list)
    for path in walk(root).media:
        if extension(path) in extensions:
            by_stem[stem(path)].append(path)
    return by_stem


def _likeliest(source: Source, media: Media, paths: list[str]) -> str:
    def rank(path: str) -> tuple[bool, ...]:
        return (
            path == media.path,
            path == f"{media.id}.mp4",
            path.endswith(f"/{media.path}"),
            extension(path) == ".mp4",
        )

    best = max(map(rank, paths))
    return _only(source, media, [path for path in paths if rank(path) == best])


def find_by_path(source: Source) -> Source:
    """Find each path as written, with its extension left out or in another case, or as frames.

    The rest of a name must match in case, since YouTube's ids differ by no more than that.
    """
    root = str(source.videos)
    index = cache(lambda folder: _by_name(filter(is_media, names(Path(root, folder)))))

    def find(media: Media) -> str | None:
        if os.path.isfile(os.path.join(root, media.path)):  # noqa: PTH113, PTH118 (Path is slow)
            return media.path
        folder, slash, name = media.path.rpartition("/")
        if matches := index(folder + slash).get(_spelling(name)):
            return _only(source, media, [folder + slash + match for match in matches])
        return media.path if frame_files(source.videos / media.path) else None

    media = source.annotations.media
    paths = {path: find(item) for path, item in {m.path: m for m in media.values()}.items()}
    return with_paths(source, {id: path for id, m in media.items() if (path := paths[m.path])})


def _by_name(paths: Iterable[str]) -> Mapping[str, list[str]]:
    """By their last part, with and without its extension."""
    index = defaultdict(list)
    for path in paths:
        for name in {_spelling(path.rpartition("/")[2]), normalize("NFC", stem(path))}:
            index[name].append(path)
    return index


def _spelling(name: str) -> str:
    """macOS writes accents in another way, and cameras write .MP4."""
    return normalize("NFC", without_extension(name)) + extension(name) * is_media(name)


def _only(source: Source, media: Media, paths: list[str]) -> str:
    if len(paths) > 1:
        raise UsageError(
            f"Video {media.id} could be any of {some(paths)} in {source.videos}. "
            "Name the file in full, or point --videos at a folder that holds just one of them."
        )
    return paths[0]


def with_paths(source: Source, found: Mapping[str, str]) -> Source:
    """The source with these videos, given by id as paths below its folder of videos."""
    media = {
        id: item if found.get(id, item.path) == item.path else item._replace(path=found[id])
        for id, item in source.annotations.media.items()
    }
    located = {path: MediaFiles(source.videos / path) for path in set(found.values())}
    files = {**source.files, **{id: located[path] for id, path in found.items()}}
    return replace(source, annotations=replace(source.annotations, media=media), files=files)
