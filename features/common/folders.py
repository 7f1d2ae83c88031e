"""Output folders that are whole or not there."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reelcache.features.common.errors import UsageError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A scratch folder whose contents move into `out` on success. Nothing is overwritten."""
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is not empty. Give --out a new folder, or delete this one first.")
    # Inside `out`, which may be a mounted volume that nothing can be renamed onto.
    scratch = out / f".unfinished-{uuid.uuid4().hex[:8]}"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        yield scratch
        for path in scratch.iterdir():
            path.rename(out / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not existed and not any(out.iterdir()):
            out.rmdir()
