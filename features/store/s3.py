"""A store in an S3 bucket, read through a bounded cache on local disk."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import boto3
import numpy as np
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.exceptions import BaseError
from obstore.store import S3Store

from reelcache.features.common.digests import cache_folder
from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.common.rows import Array
from reelcache.features.store.layout import DamageError, checked_blocks
from reelcache.features.store.storage import Blocks, FileDigest, LocalStorage, ReadAt

if TYPE_CHECKING:
    from obstore.store import S3Config

DEFAULT_CACHE_GB = 50
_CREDENTIALS_TTL = timedelta(minutes=10)  # boto3 hands out none that expire sooner
_RECOUNT_SHARE = 0.02  # of the limit; other processes fill the folder too


class PartCache:
    """Evicts the least recently used, but nothing used since `opened_at`: epochs would thrash."""

    def __init__(self, folder: Path, opened_at: float) -> None:
        self.storage, self._folder, self._opened_at = LocalStorage(folder), folder, opened_at
        self._lock = threading.Lock()
        self._damaged: set[str] = set()  # in the object store itself
        self._idle: list[tuple[float, int, str]] = []  # the least recently used last
        self._bytes = self._idle_bytes = 0
        self._uncounted: float = float("inf")

    def fetch(self, file: FileDigest, blocks: Callable[[], Blocks]) -> bool:
        """Whether the cache holds the file afterwards."""
        path = f"{self._folder}/{file.digest}"
        with suppress(FileNotFoundError):
            os.utime(path)
            if os.stat(path).st_size == file.size:  # noqa: PTH116 (a Path is slow)
                return True
        if file.digest in self._damaged or not self._make_room(file.size):
            return False
        try:
            self.storage.write(file.digest, blocks())
        except DamageError:
            self._damaged.add(file.digest)
        return file.digest not in self._damaged

    def _make_room(self, size: int) -> bool:
        limit = _limit_bytes()
        with self._lock:
            if self._uncounted > limit * _RECOUNT_SHARE:
                self._count()
            while limit < self._bytes + size <= limit + self._idle_bytes:
                _, file_size, name = self._idle.pop()
                self._idle_bytes -= file_size
                with suppress(FileNotFoundError):
                    if (self._folder / name).stat().st_mtime >= self._opened_at:
                        continue
                    (self._folder / name).unlink()
                self._bytes -= file_size
            if self._bytes + size > limit:
                return False
            self._bytes += size
            self._uncounted += size
            return True

    def _count(self) -> None:
        files = []
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        self._idle = sorted((file for file in files if file[0] < self._opened_at), reverse=True)
        self._bytes, self._idle_bytes = (sum(f[1] for f in some) for some in (files, self._idle))
        self._uncounted = 0


def _limit_bytes() -> int:
    limit = os.environ.get("REELCACHE_CACHE_GB", DEFAULT_CACHE_GB)
    try:
        return int(float(limit) * 10**9)
    except (ValueError, OverflowError):
        raise UsageError(f"REELCACHE_CACHE_GB must be a number, not {limit!r}.") from None


class S3Storage:
    """Credentials are found as the AWS tools find them, so no location ever holds one."""

    def __init__(self, location: str) -> None:
        url = urlsplit(location)
        if "@" in location or url.query or not url.netloc:
            raise UsageError(
                "Write an S3 store as s3://bucket/prefix, and give credentials by AWS_PROFILE, "
                "or in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.location = location.rstrip("/")
        self._opened_at = time.time()

    def children(self, folder: str) -> list[str]:
        with self._bucket() as bucket:
            listing = bucket.list_with_delimiter(folder or None)
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        # A console makes a folder as an empty object, which is listed within that folder.
        return sorted({path.rpartition("/")[2] for path in paths if path != folder})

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
        except (BotoCoreError, ClientError) as error:
            raise UsageError(
                f"The AWS settings for {self.location} do not work ({type(error).__name__}). Check "
                "AWS_PROFILE and that profile, or log in again."
            ) from None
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
    session = boto3.Session(region_name=variables.get("AWS_REGION"))
    config: S3Config = {"region": session.region_name or "us-east-1"}
    provider = None
    if variables.get("AWS_SKIP_SIGNATURE", "").lower() != "true":  # as for a public bucket
        if not session.get_credentials():
            raise UsageError(
                f"There are no credentials for {location}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY."
            )
        provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
    endpoint, usual = (
        session.client(
            "s3", config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=ignore)
        ).meta.endpoint_url
        for ignore in (False, True)
    )
    if endpoint != usual:
        config["endpoint"] = endpoint
    plain_http = endpoint.startswith("http://")
    return S3Store.from_url(
        location,
        config=config,
        credential_provider=provider,
        client_options={"allow_http": plain_http, "timeout": "10m"},
    )


@lru_cache(maxsize=16)
def _part_cache(folder: Path, opened_at: float, process_id: int) -> PartCache:
    """Kept apart from the storage, which is pickled and forked, as a lock cannot be."""
    return PartCache(folder, opened_at)
