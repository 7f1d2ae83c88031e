"""The few file operations that a store needs, and their local form."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from reelcache.features.common.errors import StoreError
from reelcache.features.common.rows import Array

TEMPORARY_PREFIX = ".tmp-"
_BLOCK_BYTES = 2**16  # stays in the processor's cache between reading, hashing and writing
_REQUESTS_AT_ONCE = 32

Read = TypeVar("Read")

Blocks: TypeAlias = Iterable[bytes | memoryview]
# Fills the buffers from an offset and returns how many bytes it got, as os.preadv does.
ReadAt: TypeAlias = Callable[[Sequence[Array], int], int]


class FileDigest(NamedTuple):
    size: int
    digest: str


class Storage(Protocol):
    """Paths are relative to the store. A missing file is FileNotFoundError; a folder, empty."""

    @property
    def location(self) -> str: ...

    def children(self, folder: str) -> list[str]:
        """The sorted names of a folder's files and folders."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every file below a folder, by its path from there."""

    def last_touched(self, path: str) -> float:
        """When anything at or below the path was last written, in seconds of Unix time."""

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes: ...

    def blocks(self, path: str) -> Iterator[bytes]: ...

    def reader(self, path: str, expected: FileDigest) -> AbstractContextManager[ReadAt]: ...

    def forget(self, expected: FileDigest) -> bool:
        """Drop any local copy of a file, and say whether reading again may give other bytes."""

    def write(self, path: str, blocks: Blocks) -> None:
        """Make the file appear whole and durably, or not at all."""

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""


def map_reads(storage: Storage, read: Callable[[str], Read], names: Sequence[str]) -> list[Read]:
    """Read many small files. An object store's time goes in waiting, so ask for several at once."""
    if isinstance(storage, LocalStorage) or len(names) < 2:
        return [read(name) for name in names]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(read, names))


class LocalStorage:
    """A folder. What it creates takes the folder's permissions, so that a group can share it."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)

    def children(self, folder: str) -> list[str]:
        try:
            return sorted(child.name for child in Path(self.location, folder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        entries = _walk(f"{self.location}/{folder}")
        return {path: status.st_size for path, status in entries if stat.S_ISREG(status.st_mode)}

    def last_touched(self, path: str) -> float:
        top = Path(self.location, path)
        return max([top.lstat().st_mtime, *(status.st_mtime for _, status in _walk(str(top)))])

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        with open(f"{self.location}/{path}", "rb") as file:  # noqa: PTH123 (a Path is slow)
            file.seek(start)
            return file.read(size)

    def blocks(self, path: str) -> Iterator[bytes]:
        with Path(self.location, path).open("rb") as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    @contextmanager
    def reader(self, path: str, expected: FileDigest) -> Iterator[ReadAt]:
        descriptor = os.open(f"{self.location}/{path}", os.O_RDONLY)
        try:
            yield partial(os.preadv, descriptor)
        finally:
            os.close(descriptor)

    def forget(self, expected: FileDigest) -> bool:
        return False

    def write(self, path: str, blocks: Blocks) -> None:
        target = self._inside(path)
        temporary = target.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
        try:
            self._make_folder(target.parent)
            with temporary.open("xb", _BLOCK_BYTES) as file:
                self._share(temporary, 0o666)
                file.writelines(blocks)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
            _sync_folder(target.parent)
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.location}: {error.strerror}. What was stored is "
                "unharmed; mend the cause and run the same command again."
            ) from None
        finally:
            with suppress(OSError):
                temporary.unlink()

    def remove(self, path: str) -> None:
        target = self._inside(path)
        with suppress(FileNotFoundError):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink()

    def _inside(self, path: str) -> Path:
        """A store from someone else could hold a link that leads a write elsewhere."""
        target = Path(self.location, path)
        if not target.parent.resolve().is_relative_to(Path(self.location).resolve()):
            raise StoreError(f"{target.parent} is a link out of the store. Replace it by a copy.")
        return target

    def _make_folder(self, folder: Path) -> None:
        if folder == Path(self.location):
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._share(folder, 0o2777)
            _sync_folder(folder.parent)

    def _share(self, path: Path, mode_bits: int) -> None:
        root = Path(self.location).stat()
        # Some file systems have no owners or modes, and the writer may be outside the group.
        with suppress(OSError):
            os.chown(path, -1, root.st_gid)
        with suppress(OSError):
            path.chmod(root.st_mode & mode_bits)


def _walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Everything below a folder. Linked files count (git-annex, DVC); linked folders do not."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # a writer renamed its temporary file
                yield prefix + entry.name, entry.stat()
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{prefix}{entry.name}/")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
