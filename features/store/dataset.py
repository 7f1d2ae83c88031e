"""A dataset of a store, read-only."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.datasets import task_of
from reelcache.features.datasets.splitting import split_groups, video_identity, with_splits
from reelcache.features.keys import Digests
from reelcache.features.store.catalog import TELLING_STAGES, Catalog
from reelcache.features.store.feature import Feature
from reelcache.features.store.history import History
from reelcache.features.store.legacy.models import check_models
from reelcache.features.store.legacy.pictures import check_pictures
from reelcache.features.store.records import StageRecord
from reelcache.features.store.run_references import add_run_reference
from reelcache.features.store.stage_rows import StageRows

if TYPE_CHECKING:
    import pandas

_SPLITS = "as stated"  # in a pin: the rule by which its splits were made


class Dataset:
    """Features by stage and id. Safe to pickle or fork.

    The annotations are those at opening, and a stage's rows those at its first use.
    """

    def __init__(self, history: History, pin: Mapping[str, Any] | None = None) -> None:
        self.name, self._storage, self._pin = history.name, history.storage, pin or {}
        self.snapshots, version = history.current(pin["snapshots"] if pin else None)
        self.catalog = Catalog(version)
        self._rows: dict[str, StageRows] = {}
        self._keys: dict[str, Mapping[str, str]] = {}
        self._features: dict[str, Feature] = {}

    def __repr__(self) -> str:
        counts = Counter(row.split for row in self._table_rows)
        splits = ", ".join(f"{count:,} {split}" for split, count in counts.items() if split)
        return (
            f"<Dataset {self.name!r}: {task_of(self.annotations.kind).description}; {len(self):,} "
            f"rows{f' ({splits})' * bool(splits)}; stages: {', '.join(self.stages)}>"
        )

    def __len__(self) -> int:
        """Its questions or labelled items, or else its media."""
        return len(self._table_rows)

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
        return self.catalog.version.stages

    @property
    def videos(self) -> str:
        """Where the first source's videos lay when they were extracted."""
        return next((source.videos for source in self.catalog.version.sources), "")

    @cached_property
    def annotations(self) -> Annotations:
        """Where a source names no splits, they are made here, from all the files' contents."""
        annotations = self.catalog.annotations
        is_split = all(question.split for question in annotations.questions.values())
        as_in_0_2 = bool(self._pin) and self._pin.get("splits") != _SPLITS
        return annotations if is_split else with_splits(annotations, self.digests, as_in_0_2)

    @cached_property
    def columns(self) -> Mapping[str, Mapping[str, Any]]:
        """By a row's id and by heading, the cells of its table that reelcache has no use for."""
        catalog, found = self.catalog, dict[str, Mapping[str, Any]]()
        for (source, media), (_, texts) in zip(
            catalog.renamed("media"), catalog.renamed("text"), strict=True
        ):
            ids = texts if source.questions else media
            found |= {ids.get(id, id): cells for id, cells in source.others.items()}
        return {row.id: found.get(row.id, {}) for row in self._table_rows}

    def to_pandas(self) -> "pandas.DataFrame":
        """Its rows by id, as they were understood, with the table's other columns."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas needs pandas: pip install pandas.") from None

        media = self.annotations.media
        rows = [row.cells(media) for row in self._table_rows]
        index = pandas.Index(list(self.columns), name="id")
        ours = pandas.DataFrame(rows, index)
        others = pandas.DataFrame(list(self.columns.values()), index)
        clashes = {title: f"{title}_in_table" for title in ours}
        return pandas.concat([ours, others.rename(columns=clashes)], axis=1)

    @cached_property
    def _table_rows(self) -> list[Question]:
        return list(self.annotations.questions.values()) or self.annotations.unlisted()

    @cached_property
    def ids(self) -> list[str]:
        """The media that are stored. `annotations.media` also has those that failed or wait."""
        stages = [stage for stage, record in self.stages.items() if record.per == "media"]
        media = self.catalog.media
        return [id for id in media if not stages or any(id in self.keys(s) for s in stages)]

    @cached_property
    def digests(self) -> Digests:
        """By media id and role ("video", "image", "audio"), the digests of the item's files.

        Where features were imported without the files, equal rows stand in for equal bytes.
        """
        digests = self.catalog.digests
        for stage in TELLING_STAGES:
            if stage in self.stages and self.stages[stage].origin == "imported":
                keys = self.catalog.keys(stage)
                if not self._pin or "splits" in self._pin:  # older runs split segments apart
                    files = {id: item.path or id for id, item in self.catalog.media.items()}
                    ids = sorted(keys.keys() & files, key=keys.__getitem__, reverse=True)
                    lowest = {files[id]: keys[id] for id in ids}
                    keys = {id: lowest[file] for id, file in files.items() if file in lowest}
                digests = {id: {"video": key} for id, key in keys.items()} | digests
        return digests

    def content(self, id: str) -> str:
        """What is equal for copies of a file under any name, and for its boxes and segments."""
        return video_identity(self.catalog.annotations.media[id], self.digests.get(id, {}))

    def split_groups(self, question: Question) -> tuple[str, ...]:
        """Questions that share one of these, a video or a group, are not independent."""
        return split_groups(question, self.catalog.annotations.media, self.digests)

    def check_rows(self, stages: Iterable[str], refuse: bool = True) -> list[str]:
        """Refuses rows that an earlier release computed wrongly. Returns warnings of the rest."""
        used = [stage for stage in dict.fromkeys(stages) if stage in self.stages]
        warnings = check_models(self.name, self.stages, used, refuse)
        rows = {stage: self.rows(stage) for stage in used if self.stages[stage].per == "media"}
        return warnings + check_pictures(self.name, self.catalog, rows, refuse)

    def folder_of(self, id: str) -> str:
        """What the item's `Media.path` was relative to, when it was extracted."""
        return self.catalog.folder_of(id)

    def arrays(self, stage: str) -> list[str]:
        """The names of a stage's arrays, the main one first."""
        return [name for name, _, _ in self.rows(stage).schema or ()]

    def keys(self, stage: str) -> Mapping[str, str]:
        """The key of each id that has a row, is stored as absent, or has lost its row."""
        if self._known(stage) not in self._keys:
            keys = self.catalog.keys(stage)
            if "waiting" in self._pin:
                waiting = set(self._pin["waiting"].get(stage, ()))
            elif waiting := set(self._without_rows(stage)):
                waiting.difference_update(self.catalog.expected(stage, waiting))
            self._keys[stage] = (
                {i: k for i, k in keys.items() if i not in waiting} if waiting else keys
            )
        return self._keys[stage]

    def failures(self, stage: str) -> Mapping[str, str]:
        """The reason for each id that the stage could not compute."""
        reasons = self.catalog.failures(self._known(stage))
        return {id: why for id, why in reasons.items() if id not in self.keys(stage)}

    def rows(self, stage: str) -> StageRows:
        if self._known(stage) not in self._rows:
            pinned = self._pin.get("parts", {}).get(stage, ())
            self._rows[stage] = StageRows.of(self._storage, stage, self.stages[stage], pinned)
        return self._rows[stage]

    def pin(self) -> dict[str, Any]:
        """What `Store.dataset` needs to serve these very rows again, whatever is added later."""
        if self._pin:
            return dict(self._pin)
        parts = {stage: sorted(p.name for p in self.rows(stage).parts) for stage in self.stages}
        waiting = {stage: ids for stage in self.stages if (ids := self._without_rows(stage))}
        return {
            "snapshots": self.snapshots,
            "parts": parts,
            "waiting": waiting,
            "splits": _SPLITS,
        }

    def protect(self, run: Path) -> None:
        """Tell `gc` that the run in this folder needs the dataset and its rows."""
        add_run_reference(
            self._storage, run, self.name, {r.fingerprint for r in self.stages.values()}
        )

    def _known(self, stage: str) -> str:
        if stage not in self.stages:
            raise unknown("stage", stage, self.stages)
        return stage

    def _without_rows(self, stage: str) -> list[str]:
        keys = self.catalog.keys(stage)
        lacking = self.rows(stage).lacking(keys.values())
        return [id for id, key in keys.items() if key in lacking] if lacking else []
