"""Where things lie in a store, and the small files that every writer makes alike."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.common.hashing import DIGEST_LENGTH, canonical_json
from reelcache.features.store.storage import Blocks, FileDigest, Storage

FORMAT = 1
METADATA = "zarr.json"
DATASETS = "datasets"

_NAME = re.compile("[A-Za-z][A-Za-z0-9_-]{0,63}")
_DIGEST = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")
_DATASET_FOLDER = re.compile("(?:[a-z0-9_-]|=[0-9a-f]{2})+")
_MAX_FOLDER_NAME = 255


def is_digest(name: str) -> bool:
    return bool(_DIGEST.fullmatch(name))


def is_name(name: str) -> bool:
    """Stage and array names are folder names as they stand."""
    return bool(_NAME.fullmatch(name)) and name.lower() != DATASETS


def check_plain(names: Iterable[str], digests: Iterable[str]) -> None:
    """These become paths, and the writer of the file that holds them may be anyone."""
    if not (all(map(is_name, names)) and all(map(_DIGEST.fullmatch, digests))):
        raise ValueError("not a name of this format")


def check_stage_name(name: str) -> None:
    if not is_name(name):
        raise UsageError(
            f"{name!r} cannot name a stage. Use a letter and then up to 63 letters, digits, "
            f"'_' or '-', and not {DATASETS!r}."
        )


def dataset_folder(name: str) -> str:
    """Capitals are escaped too, as some disks ignore case. S3 clients would re-escape a '%'."""
    escaped = re.sub(
        b"[^a-z0-9_-]", lambda byte: b"=%02x" % ord(byte[0]), name.encode(errors="surrogateescape")
    )
    if not 0 < len(escaped) <= _MAX_FOLDER_NAME:
        raise UsageError(f"{name!r} cannot name a dataset: it is empty or too long.")
    return f"{DATASETS}/{escaped.decode()}"


def is_dataset_folder(name: str) -> bool:
    """Not so what desktops and file servers leave, such as desktop.ini or @eaDir."""
    return bool(_DATASET_FOLDER.fullmatch(name))


def dataset_name(folder_name: str) -> str:
    return unquote(folder_name.replace("=", "%"), errors="surrogateescape")


def stage_folder(stage: str, fingerprint: str) -> str:
    return f"{stage}/{fingerprint}"


def group_metadata(attributes: Mapping[str, Any]) -> bytes:
    return canonical_json({"attributes": attributes, "node_type": "group", "zarr_format": 3})


def ensure_file(storage: Storage, path: str, content: bytes) -> None:
    """Write a file whose bytes are the same from any writer, unless it is there and whole."""
    with suppress(FileNotFoundError):
        if storage.read(path) == content:
            return
    storage.write(path, [content])


def checked_blocks(blocks: Blocks, expected: FileDigest, path: str) -> Iterator[bytes | memoryview]:
    """Pass a file's blocks on, and raise after the last if they were not the expected ones."""
    hasher = hashlib.sha256()
    try:
        for block in blocks:
            hasher.update(block)
            yield block
    except OSError as error:  # which the writer would take for its own
        raise damaged(f"{path} cannot be read ({error.strerror})") from None
    if hasher.hexdigest()[:DIGEST_LENGTH] != expected.digest:
        raise damaged(f"{path} does not match its digest")


class DamageError(StoreError):
    """Stored bytes are wrong or missing, as opposed to a store that cannot be reached."""


def damaged(problem: str) -> DamageError:
    return DamageError(
        f"The store is damaged: {problem}. Run `reelcache verify --repair`, then `extract` again."
    )
