"""Local copies of an object store's files, by digest, within a limit of size."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reelcache.features.common.errors import UsageError
from reelcache.features.store.layout import DamageError
from reelcache.features.store.storage import Blocks, FileDigest, LocalStorage

DEFAULT_CACHE_GB = 50
_RECOUNT_SHARE = 0.02  # of the limit; other processes fill the folder too


class PartCache:
    """Evicts the least recently used, but nothing used since `opened_at`: epochs would thrash."""

    def __init__(self, folder: Path, opened_at: float) -> None:
        self.storage, self._folder, self._opened_at = LocalStorage(folder), folder, opened_at
        self._lock = threading.Lock()
        self._damaged: set[str] = set()  # in the object store itself
        self._idle: list[tuple[float, int, str]] = []  # the least recently used last
        self._bytes = self._idle_bytes = 0
        self._uncounted: float = float("inf")

    def fetch(self, file: FileDigest, blocks: Callable[[], Blocks]) -> bool:
        """Whether the cache holds the file afterwards."""
        path = f"{self._folder}/{file.digest}"
        with suppress(FileNotFoundError):
            os.utime(path)
            if os.stat(path).st_size == file.size:  # noqa: PTH116 (a Path is slow)
                return True
        if file.digest in self._damaged or not self._make_room(file.size):
            return False
        try:
            self.storage.write(file.digest, blocks())
        except DamageError:
            self._damaged.add(file.digest)
        return file.digest not in self._damaged

    def _make_room(self, size: int) -> bool:
        limit = _limit_bytes()
        with self._lock:
            if self._uncounted > limit * _RECOUNT_SHARE:
                self._count()
            while limit < self._bytes + size <= limit + self._idle_bytes:
                _, file_size, name = self._idle.pop()
                self._idle_bytes -= file_size
                with suppress(FileNotFoundError):
                    if (self._folder / name).stat().st_mtime >= self._opened_at:
                        continue
                    (self._folder / name).unlink()
                self._bytes -= file_size
            if self._bytes + size > limit:
                return False
            self._bytes += size
            self._uncounted += size
            return True

    def _count(self) -> None:
        files = []
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        self._idle = sorted((file for file in files if file[0] < self._opened_at), reverse=True)
        self._bytes, self._idle_bytes = (sum(f[1] for f in some) for some in (files, self._idle))
        self._uncounted = 0


def _limit_bytes() -> int:
    limit = os.environ.get("REELCACHE_CACHE_GB", DEFAULT_CACHE_GB)
    try:
        return int(float(limit) * 10**9)
    except (ValueError, OverflowError):
        raise UsageError(f"REELCACHE_CACHE_GB must be a number, not {limit!r}.") from None
