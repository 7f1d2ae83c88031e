"""Paths as users type them, and output files and folders that are whole or not there."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from reelcache.features.common.errors import StoreError, UsageError

# Inside the output folder, which may be a mounted volume that nothing can be renamed onto.
_SCRATCH = ".unfinished"
_LOCK = f"{_SCRATCH}.lock"


def user_path(written: str | Path) -> Path:
    """The path with a leading `~` or `~user` expanded."""
    if "\0" in str(written):
        raise UsageError(f"{str(written)!r} holds a zero byte, so it is no path.")
    try:
        return Path(written).expanduser()
    except RuntimeError:
        if os.path.lexists(Path(written).parts[0]):
            return Path(written)
        raise UsageError(
            f"{written} starts with the home folder of an unknown user. For your own, write ~/."
        ) from None


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `out` on success, so that `out` is never half one."""
    scratch = out.with_name(f"{_SCRATCH}-{secrets.token_hex(8)}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(out)
    except OSError as error:
        raise StoreError(f"Cannot write {out}: {error.strerror}. It is as it was.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A scratch folder whose contents move into `out` on success. Nothing is overwritten.

    What a killed command left there is cleared: its lock has died with it.
    """
    existed = out.exists()
    if existed and not (out.is_dir() and all(p.name.startswith(_SCRATCH) for p in out.iterdir())):
        raise UsageError(f"{out} is not empty. Give --out a new folder, or delete this one first.")
    scratch, lock = out / _SCRATCH, FileLock(out / _LOCK, blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        for left in out.glob(f"{_SCRATCH}*"):
            shutil.rmtree(left, ignore_errors=True)
        scratch.mkdir()
    except Timeout:
        raise UsageError(f"Another command is writing to {out}. Give --out a new folder.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        yield scratch
        for path in scratch.iterdir():
            path.rename(out / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            (out / _LOCK).unlink(missing_ok=True)
            if not existed:
                out.rmdir()  # only if it is empty
