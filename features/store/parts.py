"""A part: an immutable zarr group of rows, whose own zarr.json is its manifest."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from reelcache.features.common.errors import StoreError
from reelcache.features.common.hashing import (
    DIGEST_LENGTH,
    canonical_json,
    digest_blocks,
    digest_bytes,
)
from reelcache.features.common.rows import Row
from reelcache.features.store.layout import METADATA, damaged, group_metadata, is_digest
from reelcache.features.store.shards import ArrayLayout, ShardReader, encode_array
from reelcache.features.store.storage import FileDigest, Storage

_MARKER_PREFIX = "bad-"
_BLANK_CHECKSUM = "0" * DIGEST_LENGTH
# The checksum sorts first among the attributes, so it always lies at the same bytes.
_CHECKSUM_START = len('{"attributes":{"checksum":"')
_CHECKSUM = slice(_CHECKSUM_START, _CHECKSUM_START + DIGEST_LENGTH)


@dataclass(frozen=True)
class Part:
    folder: str
    keys: list[str]  # of the rows, in order
    absent: dict[str, str]  # key -> reason
    arrays: dict[str, ArrayLayout]  # the main one first
    files: dict[str, FileDigest]
    provenance: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def is_suspect(self) -> bool:
        """Whether it was made with transformers 5.0 to 5.3, which ran some text models wrongly."""
        version = self.provenance.get("libraries", {}).get("transformers", "")
        return bool(re.match(r"5\.[0-3]\.", version))

    def incomplete_files(self, sizes: Mapping[str, int]) -> list[str]:
        return [path for path, file in self.files.items() if sizes.get(path) != file.size]

    @contextmanager
    def open(self, storage: Storage, array: str) -> Iterator[ShardReader]:
        layout = self.arrays[array]
        path = f"{self.folder}/{layout.shard_path}"
        try:
            with storage.reader(path, self.files[layout.shard_path]) as read_at:
                yield ShardReader(layout, read_at, path)
        except OSError as error:
            raise damaged(f"{path} cannot be read ({error.strerror or 'missing'})") from None


def write_part(
    storage: Storage,
    stage_folder: str,
    rows: Mapping[str, Row],
    absent: Mapping[str, str],
    provenance: Mapping[str, Any],
) -> None:
    """Store rows by key under a new name: the data first, and the manifest once that is durable."""
    folder = f"{stage_folder}/{secrets.token_hex(8)}"
    layouts, files = [], {}
    try:
        for name in next(iter(rows.values()), {}):
            items = [row[name] for row in rows.values()]
            layouts.append(ArrayLayout.of(name, items))
            for path, blocks in encode_array(layouts[-1], items).items():
                files[path] = _write_file(storage, f"{folder}/{path}", blocks)._asdict()
    except StoreError:
        with suppress(StoreError, OSError):  # on a full disk, give the room back
            storage.remove(folder)
        raise
    contents = {
        "keys": list(rows),
        "absent": absent,
        "arrays": [layout.to_json() for layout in layouts],
        "files": files,
        "provenance": provenance,
    }
    manifest = bytearray(group_metadata({"checksum": _BLANK_CHECKSUM, "part": contents}))
    manifest[_CHECKSUM] = digest_bytes(bytes(manifest)).encode()
    storage.write(f"{folder}/{METADATA}", [bytes(manifest)])


def _write_file(storage: Storage, path: str, blocks: list[memoryview]) -> FileDigest:
    with ThreadPoolExecutor(1) as thread:  # hashes while the disk is waited for
        digest = thread.submit(digest_blocks, blocks)
        storage.write(path, blocks)
    return FileDigest(sum(map(len, blocks)), digest.result())


def read_part(storage: Storage, folder: str) -> Part | None:
    """None if the manifest is missing or damaged."""
    try:
        manifest = bytearray(storage.read(f"{folder}/{METADATA}"))
    except FileNotFoundError:
        return None
    checksum, manifest[_CHECKSUM] = manifest[_CHECKSUM], _BLANK_CHECKSUM.encode()
    if digest_bytes(memoryview(manifest)).encode() != checksum:
        return None
    try:
        contents = json.loads(manifest)["attributes"]["part"]
        layouts = [ArrayLayout.from_json(fields) for fields in contents["arrays"]]
        files = {path: FileDigest(**file) for path, file in contents["files"].items()}
        arrays = {layout.name: layout for layout in layouts}
        part = Part(
            folder, contents["keys"], contents["absent"], arrays, files, contents["provenance"]
        )
        # These become paths when the part is copied or cached, and its writer may be anyone.
        paths = {f"{name}/{METADATA}" for name in arrays}
        paths |= {layout.shard_path for layout in layouts if layout.chunk_count}
        plain = files.keys() == paths and all(is_digest(file.digest) for file in files.values())
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return part if plain else None


def list_parts(storage: Storage, stage_folder: str) -> dict[str, dict[str, int]]:
    """Every part folder, finished or not, lowest name first, with its files' sizes."""
    folders: dict[str, dict[str, int]] = {}
    for path, size in sorted(storage.sizes(stage_folder).items()):
        name, _, file = path.partition("/")
        if file and name.isalnum():  # not a file server's own folder, such as @eaDir
            folders.setdefault(f"{stage_folder}/{name}", {})[file] = size
    return folders


def finished_parts(storage: Storage, stage_folder: str) -> dict[str, dict[str, int]]:
    return {n: sizes for n, sizes in list_parts(storage, stage_folder).items() if METADATA in sizes}


def mark_bad(storage: Storage, folder: str, keys: set[str]) -> None:
    """Record that these keys of a part must not be served."""
    marker = canonical_json(sorted(keys))
    storage.write(f"{folder}/{_MARKER_PREFIX}{digest_bytes(marker)}", [marker])


def marker_files(sizes: Mapping[str, int]) -> list[str]:
    return [path for path in sizes if path.startswith(_MARKER_PREFIX)]


def marked_keys(storage: Storage, folder: str, sizes: Mapping[str, int]) -> set[str]:
    """A damaged marker is passed over: the rows that it named still fail their checksums."""
    keys: set[str] = set()
    for path in marker_files(sizes):
        marker = storage.read(f"{folder}/{path}")
        if path == _MARKER_PREFIX + digest_bytes(marker):
            keys.update(json.loads(marker))
    return keys
