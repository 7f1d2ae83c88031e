"""Opening and creating a store."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from reelcache.features.common.errors import StoreError, UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.store import layout
from reelcache.features.store.dataset import Dataset
from reelcache.features.store.history import History
from reelcache.features.store.part_writer import PartWriter, Schema
from reelcache.features.store.records import StageRecord
from reelcache.features.store.stage_rows import StageRows, stage_folders
from reelcache.features.store.storage import LocalStorage, Storage

_ROOT_METADATA = layout.group_metadata({"reelcache": {"format": layout.FORMAT}})
_LITTER = ("desktop.ini", "Thumbs.db", "@eaDir", "#recycle", "$RECYCLE.BIN", "lost+found")


class Store:
    """A folder or an S3 prefix that holds features and the datasets that name them."""

    def __init__(self, location: str | Path) -> None:
        """Touches nothing, and the store need not exist. Use `open` or `create`."""
        self.storage = _storage_at(str(location))

    @classmethod
    def open(cls, location: str | Path) -> Self:
        """Open an existing store. Reading never creates or changes anything in it."""
        store = cls(location)
        if not store.exists():
            raise UsageError(f"There is no store at {location}. `reelcache extract` makes one.")
        return store

    @classmethod
    def create(cls, location: str | Path) -> Self:
        """Open a store, making it first if need be."""
        store = cls(location)
        if not store.exists():
            store.check_vacant()
            store.storage.write(layout.METADATA, [_ROOT_METADATA])
        return store

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    @property
    def location(self) -> str:
        return self.storage.location

    def exists(self) -> bool:
        """Raises if what lies there is not a store that this version can read."""
        try:
            metadata = self.storage.read(layout.METADATA)
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            raise UsageError(f"{self.location} is a file. A store is a folder.") from None
        except OSError as error:
            raise StoreError(f"Cannot read {self.location}: {error.strerror}.") from None
        if metadata == _ROOT_METADATA:
            return True
        if _ROOT_METADATA.startswith(metadata):  # a copy was cut off here
            return False
        try:
            found = json.loads(metadata)["attributes"]["reelcache"]["format"]
            newer = found > layout.FORMAT
        except (ValueError, TypeError, KeyError):
            newer = False
        if newer:
            raise UsageError(
                f"{self.location} has store format {found}, and this reelcache reads format "
                f"{layout.FORMAT}. Upgrade reelcache."
            )
        raise StoreError(
            f"{self.location}/{layout.METADATA} is damaged or is not reelcache's. If this is a "
            "reelcache store, delete that file and run `extract` again."
        )

    def check_vacant(self) -> None:
        """Refuse to make a store among someone's other files. Remains of a store are fine."""
        for name in () if self.exists() else self.storage.children(""):
            if name.startswith(".") or name in (layout.METADATA, layout.DATASETS, *_LITTER):
                continue
            inside = self.storage.children(name)
            is_stage = any(map(layout.is_digest, inside)) or inside == [layout.METADATA]
            if not (is_stage or self.exists()):  # another writer may have just begun
                raise UsageError(
                    f"{self.location} holds other files, such as {name}. "
                    "Give a new or empty folder for the store."
                )

    @property
    def datasets(self) -> list[str]:
        folders = self.storage.children(layout.DATASETS)
        return sorted(map(layout.dataset_name, filter(layout.is_dataset_folder, folders)))

    def dataset(self, name: str, pin: Mapping[str, Any] | None = None) -> Dataset:
        """A dataset as it is now, or as it was when `Dataset.pin` gave `pin`."""
        history = History(self.storage, name)
        if not history:
            raise unknown("dataset", name, set(self.datasets) - {name})
        return Dataset(history, pin)

    def fingerprints(self) -> Iterator[tuple[str, str]]:
        """Every stage name and fingerprint that has a folder."""
        for stage in filter(layout.is_name, self.storage.children("")):
            for fingerprint in filter(layout.is_digest, self.storage.children(stage)):
                yield stage, fingerprint

    def rows(self, stage: str, fingerprint: str) -> StageRows:
        return StageRows(self.storage, stage_folders(self.storage, stage, fingerprint, True))

    def rows_of(self, stage: str, record: StageRecord) -> StageRows:
        return StageRows.of(self.storage, stage, record)

    def add_stage(self, stage: str, record: StageRecord) -> None:
        """Make the zarr groups that a stage's parts will lie in."""
        layout.check_stage_name(stage)
        folder = layout.stage_folder(stage, record.fingerprint)
        for group, attributes in ((stage, {}), (folder, record.identity)):
            metadata = layout.group_metadata(attributes)
            layout.ensure_file(self.storage, f"{group}/{layout.METADATA}", metadata)

    def part_writer(
        self,
        stage: str,
        fingerprint: str,
        provenance: Callable[[], Mapping[str, Any]] = dict,
        schema: Schema | None = None,
    ) -> PartWriter:
        """`schema` is that of the rows already stored, which new rows must match."""
        return PartWriter(self.storage, layout.stage_folder(stage, fingerprint), provenance, schema)


def _storage_at(location: str) -> Storage:
    scheme, is_url, _ = location.partition("://")
    if scheme == "s3" and is_url:
        from reelcache.features.store.s3 import S3Storage

        return S3Storage(location)
    if is_url or not location:
        raise UsageError("A store is a folder or s3://bucket/prefix.")
    return LocalStorage(user_path(location).absolute())
