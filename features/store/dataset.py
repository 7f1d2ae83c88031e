"""A dataset of a store, read-only."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations
from reelcache.features.common.errors import unknown
from reelcache.features.store.feature import Feature
from reelcache.features.store.history import History
from reelcache.features.store.layout import stage_folder
from reelcache.features.store.snapshots import DIGESTS, MEDIA, StageRecord
from reelcache.features.store.stage_rows import StageRows


class Dataset:
    """Features by stage and id, as they were at opening. Safe to pickle or fork."""

    def __init__(self, history: History, pin: Mapping[str, Any] | None = None) -> None:
        self.name, self._storage = history.name, history.storage
        self._heads, self.contents = history.current(pin["snapshots"] if pin else None)
        self._pinned_parts: Mapping[str, list[str]] = pin["parts"] if pin else {}
        self._rows: dict[str, StageRows] = {}
        self._features: dict[str, Feature] = {}

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {', '.join(self.stages)}>"

    def __contains__(self, name: str) -> bool:
        stage, _, array = name.partition(".")
        return stage in self.stages and (not array or array in self.arrays(stage))

    def __iter__(self) -> Iterator[str]:
        return iter(self.stages)

    def __getitem__(self, name: str) -> Feature:
        """A stage's main array, or with `stage.array` another."""
        if name not in self._features:
            stage, _, array = name.partition(".")
            arrays = self.arrays(stage)
            if array and arrays and array not in arrays:
                raise unknown("array", name, (f"{stage}.{known}" for known in arrays))
            array = array or next(iter(arrays), "features")
            keys, failures = self.keys(stage), self.failures(stage)
            self._features[name] = Feature(stage, array, self.rows(stage), keys, failures)
        return self._features[name]

    @property
    def stages(self) -> Mapping[str, StageRecord]:
        return self.contents.stages

    @property
    def videos(self) -> str:
        """Where the videos lay when they were extracted. Only pictures need them."""
        return self.contents.videos

    @cached_property
    def annotations(self) -> Annotations:
        return self.contents.annotations()

    @cached_property
    def ids(self) -> list[str]:
        """The media that are stored. `annotations.media` also has those that failed or wait."""
        stored = [self.keys(stage) for stage, r in self.stages.items() if r.per == "media"]
        listed = self.contents.table(MEDIA)
        return [id for id in listed if not stored or any(id in keys for keys in stored)]

    @property
    def digests(self) -> Mapping[str, Mapping[str, str]]:
        """By media id and role ("video", "image", "audio"), the digests of the item's files."""
        return self.contents.table(DIGESTS)

    def content(self, id: str) -> str:
        """What is equal for copies of a file under any name, and for its boxes and segments."""
        digests = self.digests.get(id, {})
        found = [digests[role] for role in ("video", "image", "audio") if role in digests]
        return found[0] if found else self.annotations.media[id].path or id

    def folder_of(self, id: str) -> str:
        """What the item's `Media.path` was relative to, when it was extracted."""
        return self.videos

    def protect(self, run: Path) -> None:
        """Tell `gc` that the run in this folder needs the dataset's rows."""

    def arrays(self, stage: str) -> list[str]:
        """The names of a stage's arrays, the main one first."""
        return [name for name, _, _ in self.rows(stage).schema or ()]

    def keys(self, stage: str) -> Mapping[str, str]:
        return self.contents.table(self._record(stage).keys_table(stage))

    def failures(self, stage: str) -> Mapping[str, str]:
        """The reason for each id that the stage could not compute."""
        return self.contents.table(self._record(stage).failures_table(stage))

    def rows(self, stage: str) -> StageRows:
        if stage not in self._rows:
            folder = stage_folder(stage, self._record(stage).fingerprint)
            self._rows[stage] = StageRows(self._storage, folder, self._pinned_parts.get(stage, ()))
        return self._rows[stage]

    def pin(self) -> dict[str, Any]:
        """What `Store.dataset` needs to serve these very rows again, whatever is added later."""
        parts = {
            stage: self._pinned_parts.get(stage) or sorted(p.name for p in self.rows(stage).parts)
            for stage in self.stages
        }
        return {"snapshots": self._heads, "parts": parts}

    def _record(self, stage: str) -> StageRecord:
        if stage not in self.stages:
            raise unknown("stage", stage, self.stages)
        return self.stages[stage]
