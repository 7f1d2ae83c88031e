"""Digests of videos and weights, remembered so that a rerun reads neither."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from errno import EACCES
from pathlib import Path
from stat import S_ISDIR

from platformdirs import user_cache_path

from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_file, digest_json
from reelcache.features.common.media_files import frame_files

_SAVE_EVERY = 1000  # files, so that an interrupted first pass is not wasted


def cache_folder() -> Path:
    """The user's cache: remembered digests and parts fetched from object stores."""
    return Path(os.environ.get("REELCACHE_CACHE") or user_cache_path("reelcache"))


def file_stamp(path: Path) -> str:
    """Changes when the file does. The change time catches edits that restore the other two."""
    status = path.stat()
    if S_ISDIR(status.st_mode):
        return digest_json([(frame.name, file_stamp(frame)) for frame in _frames(path)])
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def remembered_digest(path: Path) -> str:
    digest = remembered_digests([path])[path]
    if isinstance(digest, OSError):
        raise UsageError(f"Cannot read {path}: {digest.strerror}.")
    return digest


def remembered_digests(
    paths: Iterable[Path], advance: Callable[[], None] = lambda: None
) -> dict[Path, str | OSError]:
    """Each file's or folder's digest, or why it cannot be read. Calls `advance` once for each."""
    digests: dict[Path, str | OSError] = {}
    unread: list[Path] = []
    with closing(
        open_memory("digests", "path BLOB PRIMARY KEY, stamp TEXT, digest TEXT")
    ) as memory:
        for path in dict.fromkeys(paths):
            known = None
            with suppress(OSError, sqlite3.Error):  # reading the file will tell what is wrong
                known = memory.execute(
                    "SELECT digest FROM digests WHERE path = ? AND stamp = ?",
                    (_absolute(path), file_stamp(path)),
                ).fetchone()
            if known:
                digests[path] = known[0]
                advance()
            else:
                unread.append(path)
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(unread), _SAVE_EVERY):
                batch = unread[start : start + _SAVE_EVERY]
                records = []
                for path, (digest, stamp) in zip(batch, pool.map(_read, batch), strict=True):
                    digests[path] = digest
                    if stamp:
                        records.append((_absolute(path), stamp, digest))
                    advance()
                with suppress(sqlite3.Error), memory:
                    memory.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", records)
    return digests


def _frames(folder: Path) -> list[Path]:
    """A folder stands for its pictures, in the order in which they are shown."""
    try:
        return frame_files(folder)
    except UsageError:
        raise PermissionError(EACCES, os.strerror(EACCES)) from None


def _absolute(path: Path) -> bytes:
    return os.fsencode(path.absolute())


def _read(path: Path) -> tuple[str | OSError, str | None]:
    """The digest, and the stamp to remember it by if that stamp can be trusted."""
    try:
        stamp = file_stamp(path)
        frames = _frames(path) if path.is_dir() else None
        changed_ns = max(file.stat().st_ctime_ns for file in (path, *(frames or ())))
        # A second write within one tick of the file system's clock would keep the stamp.
        tick_ns = 2 * 10**9 if changed_ns % 10**9 == 0 else 2 * 10**7
        settled = abs(time.time_ns() - changed_ns) > tick_ns
        digest = digest_file(path) if frames is None else digest_json([*map(digest_file, frames)])
        return digest, stamp if settled and file_stamp(path) == stamp else None
    except OSError as error:
        return error, None


def open_memory(table: str, columns: str) -> sqlite3.Connection:
    """A cache that is read-only, locked or broken costs time, never the run."""
    schema = f"CREATE TABLE IF NOT EXISTS {table} ({columns})"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        memory = sqlite3.connect(cache_folder() / f"{table}.sqlite", timeout=30)
        memory.executescript(schema)
    except (OSError, sqlite3.Error):
        memory = sqlite3.connect(":memory:")
        memory.executescript(schema)
    return memory
