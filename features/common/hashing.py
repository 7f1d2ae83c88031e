"""The one hash behind item keys, fingerprints, snapshot names and file digests."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 32  # hex digits: 128 bits of SHA-256

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def canonical_json(value: Any) -> bytes:
    """The same bytes for equal values, on every machine."""
    return _CANONICAL.encode(value).encode()


def digest_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def digest_json(value: Any) -> str:
    return digest_bytes(canonical_json(value))


def digest_blocks(blocks: Iterable[bytes | memoryview]) -> str:
    """The digest of the blocks laid end to end."""
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
