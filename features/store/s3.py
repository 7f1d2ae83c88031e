"""A store in an S3 bucket, read through a bounded cache on local disk."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from obstore.exceptions import BaseError
from obstore.store import S3Store

from reelcache.features.common.digests import cache_folder
from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.common.rows import Array
from reelcache.features.store.layout import checked_blocks
from reelcache.features.store.part_cache import PartCache
from reelcache.features.store.storage import Blocks, FileDigest, ReadAt


class S3Storage:
    """Credentials come from the environment alone, so no location ever holds one."""

    def __init__(self, location: str) -> None:
        url = urlsplit(location)
        if "@" in location or url.query or not url.netloc:
            raise UsageError(
                "Write an S3 store as s3://bucket/prefix, and give credentials in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.location = location.rstrip("/")
        self._opened_at = time.time()

    def children(self, folder: str) -> list[str]:
        with self._bucket() as bucket:
            listing = bucket.list_with_delimiter(folder or None)
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        return sorted(path.rpartition("/")[2] for path in paths)

    def sizes(self, folder: str) -> dict[str, int]:
        with self._bucket() as bucket:
            entries = bucket.list(folder).collect()
        return {entry["path"].removeprefix(f"{folder}/"): entry["size"] for entry in entries}

    def last_touched(self, path: str) -> float:
        with self._bucket() as bucket:
            entries = bucket.list(path).collect() or [bucket.head(path)]
        return max(entry["last_modified"].timestamp() for entry in entries)

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        with self._bucket() as bucket:
            if size is None:
                return bytes(bucket.get(path).bytes())[start:]
            return bytes(bucket.get_range(path, start=start, length=size))

    def blocks(self, path: str) -> Iterator[bytes]:
        with self._bucket() as bucket:
            for block in bucket.get(path).stream():
                yield bytes(block)

    @contextmanager
    def reader(self, path: str, expected: FileDigest) -> Iterator[ReadAt]:
        with ExitStack() as stack:
            read_at: ReadAt = partial(self._read_range, path)
            # With no room, a damaged file or a copy evicted meanwhile, read just the ranges.
            with suppress(StoreError, OSError):
                cached = self._cache()
                if cached.fetch(
                    expected, lambda: checked_blocks(self.blocks(path), expected, path)
                ):
                    read_at = stack.enter_context(cached.storage.reader(expected.digest, expected))
            yield read_at

    def forget(self, expected: FileDigest) -> bool:
        with suppress(StoreError, OSError):
            self._cache().storage.remove(expected.digest)
        return True

    def write(self, path: str, blocks: Blocks) -> None:
        with self._bucket() as bucket:
            bucket.put(path, b"".join(blocks))

    def remove(self, path: str) -> None:
        below = [f"{path}/{name}" for name in self.sizes(path)]
        with self._bucket() as bucket:
            bucket.delete(below or [path])

    def _read_range(self, path: str, buffers: Sequence[Array], offset: int) -> int:
        data = np.frombuffer(self.read(path, offset, sum(map(len, buffers))), np.uint8)
        position = 0
        for buffer in buffers:
            piece = data[position : position + len(buffer)]
            buffer[: len(piece)] = piece
            position += len(piece)
        return position

    def _cache(self) -> PartCache:
        return _part_cache(cache_folder() / "parts", self._opened_at, os.getpid())

    @contextmanager
    def _bucket(self) -> Iterator[S3Store]:
        environment = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        try:
            yield _connect(self.location, os.getpid(), environment)
        except BaseError as error:
            # The server's own words can quote the access key, so they stay out of logs.
            raise StoreError(
                f"{self.location} did not answer as an S3 store ({type(error).__name__}). Check "
                "the bucket's name, AWS_ENDPOINT_URL, AWS_REGION and your credentials."
            ) from None


@cache
def _connect(location: str, process_id: int, environment: tuple[tuple[str, str], ...]) -> S3Store:
    """One client for each process, since connections do not survive a fork."""
    variables = dict(environment)
    no_instance_role = variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if no_instance_role and not {"AWS_ACCESS_KEY_ID", "AWS_ROLE_ARN"} & variables.keys():
        raise UsageError(f"Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to reach {location}.")
    plain_http = variables.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return S3Store.from_url(location, client_options={"allow_http": plain_http, "timeout": "10m"})


@lru_cache(maxsize=16)
def _part_cache(folder: Path, opened_at: float, process_id: int) -> PartCache:
    """Kept apart from the storage, which is pickled and forked, as a lock cannot be."""
    return PartCache(folder, opened_at)
