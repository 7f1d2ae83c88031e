"""Runs a user's own Python files, and remembers which code the user trusts.

A store or a run may be anyone's. So code that it names runs only if this user gives that code now,
or has given it before, which the user's own cache folder remembers.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from reelcache.features.common.digests import cache_folder
from reelcache.features.common.documents import read_bytes
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_bytes, digest_json

_TRUSTED = ("trusted-code", "given")  # 0.2 kept recipes in the second


def run_file(path: Path, source: bytes) -> ModuleType:
    """Runs the very bytes that are hashed, once. An import might use stale bytecode instead."""
    name = f"reelcache_user_{digest_json([str(path), source.hex()])}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def code_digest(file: Path) -> str:
    return digest_bytes(read_bytes(file))


def trust(*digests: str) -> None:
    """Remember that this user gave the code, recipes or settings that have these digests."""
    folder = cache_folder() / _TRUSTED[0]
    with suppress(OSError):  # without the mark, the user is asked to give them again
        folder.mkdir(parents=True, exist_ok=True)
        for digest in digests:
            (folder / digest).touch()


def is_trusted(digest: str) -> bool:
    with suppress(OSError, ValueError):
        return any((cache_folder() / folder / digest).is_file() for folder in _TRUSTED)
    return False


def trusted_files(code: Sequence[tuple[str, str]], named: Sequence[str | Path]) -> list[Path]:
    """The files to run for a run that was trained with `code`, given as paths and digests."""
    offered = {code_digest(Path(file)): Path(file) for file in named}
    files = []
    for path, digest in code:
        file = Path(path)
        if digest in offered:
            files.append(offered[digest])
        elif is_trusted(digest) and file.is_file() and code_digest(file) == digest:
            files.append(file)
        else:
            raise UsageError(
                f"This run was trained with the code in {path}, and a run never starts code by "
                "itself. If you trust that file, name an unchanged copy of it with --code FILE."
            )
    return files
