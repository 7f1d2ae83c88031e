"""Storing rows that were computed elsewhere, such as published feature files."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import UsageError
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_blocks, digest_json
from reelcache.features.common.rows import Absent, Row
from reelcache.features.keys import StageInfo
from reelcache.features.store.commits import Draft
from reelcache.features.store.part_writer import BadRowError, PartWriter
from reelcache.features.store.records import SourceRecord, StageRecord
from reelcache.features.store.sources import source_path
from reelcache.features.store.store import Store


class DatasetWriter:
    """Streams rows into parts, each keyed by its own bytes. The dataset appears on a clean exit."""

    def __init__(
        self,
        store: Store,
        name: str,
        annotations: Annotations,
        replace: bool = False,
        *,
        source: str | Path | None = None,
        source_name: str | None = None,
        videos: str = "",
        add: bool = False,
        digests: Mapping[str, dict[str, str]] | None = None,
        others: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        """`source` is where the annotations were read. Without it they are the dataset's own.

        `digests` are those of the media files that were found below `videos`, by id and role.
        """
        self._store = store
        self._draft = Draft(store.storage, name, add=add, replace=replace)
        path = "" if source is None else source_path(user_path(source))
        record = SourceRecord.of(annotations, source_name or path, path, videos)
        record.digests = {id: d for id, d in (digests or {}).items() if id in annotations.media}
        record.others = dict(others or {})
        self._draft.set_source(record)
        self._writers: dict[str, PartWriter] = {}
        self._rows: dict[str, Container[str]] = {}  # the keys that had a row before
        self._stored: dict[str, set[str]] = {}
        self._keys: dict[str, dict[str, str]] = {}  # stage -> id -> key
        self._failures: dict[str, dict[str, str]] = {}  # stage -> id -> reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, KeyboardInterrupt):
            for writer in self._writers.values():
                writer.flush()
        if error is None:
            for stage, keys in self._keys.items():
                self._draft.record(stage, keys, self._failures[stage], keys)
            self._draft.commit()

    def add_stage(
        self,
        stage: str,
        identity: Mapping[str, Any],
        per: Literal["media", "text"] = "media",
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """`identity` says what kind of features these are; its digest is the fingerprint."""
        record = StageRecord(
            digest_json(identity), dict(identity), per, info=cast(StageInfo, dict(info or {}))
        )
        self._draft.set_stage(stage, record)
        self._store.add_stage(stage, record)
        rows = self._store.rows_of(stage, record)
        self._writers[stage] = self._store.part_writer(
            stage, record.fingerprint, schema=rows.schema
        )
        self._rows[stage], self._stored[stage] = rows.numbers, {*rows.numbers, *rows.absent}
        self._keys[stage], self._failures[stage] = {}, {}

    def earlier_ids(self, stage: str) -> set[str]:
        """The source's ids that have a row from an earlier import. It stays unless they get one."""
        record = self._draft.version.stages[stage]
        keys = self._draft.source.table(record.tables(stage).stored)
        return {id for id, key in keys.items() if key in self._rows[stage]}

    def add(self, stage: str, id: str, result: Row | Absent) -> bool:
        """Returns whether the row was new to the store."""
        key = _content_key(result)
        is_new = key not in self._stored[stage]
        if is_new:
            try:
                self._writers[stage].add(key, result)
            except BadRowError as error:
                raise UsageError(f"Cannot store {stage} of {id!r}: {error}.") from None
            self._stored[stage].add(key)
        self._keys[stage][id] = key
        return is_new

    def fail(self, stage: str, id: str, reason: str) -> None:
        self._failures[stage][id] = reason


def _content_key(result: Row | Absent) -> str:
    if isinstance(result, Absent):
        return digest_json({"absent": result.reason})
    blocks: list[bytes | memoryview] = []
    for name, array in result.items():
        blocks += [f"{name} {array.dtype.str} {array.shape}\n".encode(), np.ravel(array).data]
    return digest_blocks(blocks)
