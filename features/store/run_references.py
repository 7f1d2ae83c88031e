"""The notes by which runs keep `gc` from the rows that they were trained on."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reelcache.features.common.errors import StoreError
from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.store.layout import DATASETS, ensure_file, is_digest
from reelcache.features.store.storage import Storage

_FOLDER = f"{DATASETS}/.runs"


class RunReference(NamedTuple):
    run: str  # its folder
    host: str
    dataset: str
    fingerprints: list[str]

    @property
    def path(self) -> str:
        return f"{_FOLDER}/{digest_bytes(canonical_json(self._asdict()))}"

    @property
    def is_deleted(self) -> bool:
        """Of a run on another machine, or in a folder that is closed to us, we cannot tell."""
        try:
            os.lstat(self.run)
        except (OSError, ValueError) as error:
            return isinstance(error, FileNotFoundError) and self.host == socket.gethostname()
        return False


def add_run_reference(
    storage: Storage, run: Path, dataset: str, fingerprints: Iterable[str]
) -> None:
    reference = RunReference(
        str(run.resolve()), socket.gethostname(), dataset, sorted(fingerprints)
    )
    with suppress(StoreError, OSError):  # a read-only store trains too
        ensure_file(storage, reference.path, canonical_json(reference._asdict()))


def read_run_references(storage: Storage) -> Iterator[RunReference]:
    for name in filter(is_digest, storage.children(_FOLDER)):
        with suppress(FileNotFoundError, ValueError, TypeError):
            yield RunReference(**json.loads(storage.read(f"{_FOLDER}/{name}")))


def describe_runs(references: Iterable[RunReference]) -> list[str]:
    """Those that may still exist."""
    return sorted({f"{each.run} on {each.host}" for each in references if not each.is_deleted})
