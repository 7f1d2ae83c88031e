"""Runs a user's own Python file, for an extractor or a backbone."""

import sys
from pathlib import Path
from types import ModuleType

from reelcache.features.common.hashing import digest_json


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
