"""`extract`: from a source and a recipe to a dataset in a store."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.media.pool import usable_cores
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.annotations import Source
from reelcache.features.common.errors import Error, UsageError, some
from reelcache.features.common.folders import user_path
from reelcache.features.common.heap import collector_paused
from reelcache.features.common.progress import notify
from reelcache.features.datasets import read_source, task_of
from reelcache.features.datasets.splitting import split_notes
from reelcache.features.store import Store
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.commits import Draft
from reelcache.features.store.layout import check_stage_name
from reelcache.features.store.records import SourceRecord
from reelcache.features.store.sameness import source_path
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.cluster.local import parse_gpus
from reelcache.pipelines.extraction.dry_run import forecast
from reelcache.pipelines.extraction.execution import Tally, execute, has_lost_rows, record_outcomes
from reelcache.pipelines.extraction.hashing import hash_files
from reelcache.pipelines.extraction.plan import Plan, Shard, make_plan, stage_records, stored_rows
from reelcache.pipelines.extraction.recorded_recipe import choose_stages
from reelcache.pipelines.recipes import load_for_any_source
from reelcache.pipelines.text_embedding import locate_text_tower


def extract_features(
    source: str | Path,
    store: str | Path,
    *,
    recipe: str | Path | None = None,
    name: str | None = None,
    videos: str | Path | None = None,
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    add: bool = False,
    replace: bool = False,
    prune: bool = False,
    shard: str | None = None,
    gpus: str | None = None,
    scheduler: str | None = None,
    decoders: int | None = None,
) -> dict[str, Any]:
    """Compute what the store lacks of a recipe's stages, and list it under the dataset `name`.

    The recipe is by default the dataset's own, or `light` for a new one. An item that fails is
    returned under "failures", and does not stop the others.
    """
    share, target, path = Shard.parse(shard), Store(store), user_path(source)
    parse_gpus(gpus)
    target.check_vacant()
    with collector_paused():
        found = read_source(path, videos, labels, columns)
    for note in found.notes:
        notify(note)
    name = (path.resolve().name if path.is_dir() else path.stem) if name is None else name
    draft = Draft(target.storage, name, add=add, replace=replace, prune=prune, is_trial=dry_run)
    recipe_settings, engine_settings = split_settings(settings or {})
    task = task_of(found.annotations.kind)
    resolved, draft.version.call = choose_stages(
        recipe, stages, recipe_settings, task, draft.before, replace
    )
    settings_by_stage(engine_settings, resolved)
    job = _Extraction(found, path, resolved, target, draft, share)
    if share.of == 1:  # a shard has not seen the files that decide the splits
        catalog = Catalog(draft.version)
        is_alone = len(draft.version.sources) == 1
        annotations = found.annotations if is_alone else catalog.annotations
        for note in split_notes(annotations, catalog.digests):
            notify(note)
    if dry_run:
        return {"dataset": name, "dry_run": True, **forecast(job.plan, job.records, draft.before)}
    return job.run(engine_settings, gpus, scheduler, decoders)


def extract_source(
    found: Source,
    stages: Mapping[str, Stage],
    store: str | Path,
    name: str,
    *,
    source: str | Path,
    replace: bool = False,
    gpus: str | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """The same for what has been read from `source`, and for stages that are resolved."""
    target = Store(store)
    target.check_vacant()
    draft = Draft(target.storage, name, replace=replace, prune=True)
    job = _Extraction(found, user_path(source), stages, target, draft, Shard())
    return job.run({}, gpus, scheduler, None)


class _Extraction:
    """Making one refuses what is wrong and plans the work. Only `run` writes."""

    @collector_paused()
    def __init__(
        self,
        found: Source,
        path: Path,
        stages: Mapping[str, Stage],
        store: Store,
        draft: Draft,
        share: Shard,
    ) -> None:
        self._found, self._stages, self._store = found, stages, store
        self._draft, self._share = draft, share
        self.records = stage_records(stages)
        for stage, record in self.records.items():
            check_stage_name(stage)
            draft.set_stage(stage, record)
        self._hashed = hash_files(found, share.ids_to_hash(found, draft.before))
        places = (source_path(path), str(found.videos.absolute()))
        draft.set_source(SourceRecord.of(found.annotations, *places), self._hashed.digests)
        self.plan = self._plan()
        known = draft.source.digests
        if gone := [id for id in found.annotations.media if id in known and id not in found.files]:
            notify(f"Not found, and kept as they were extracted ({len(gone):,}): {some(gone, 3)}.")

    def run(
        self,
        settings: Mapping[str, Any],
        gpus: str | None,
        scheduler: str | None,
        decoders: int | None,
    ) -> dict[str, Any]:
        plan, store, draft, tally = self.plan, self._store, self._draft, Tally()
        has_work, after = any(plan.jobs.values()), plan.stored
        with open_cluster(gpus, scheduler) if has_work else nullcontext() as cluster:
            self._prepare_store()
            if cluster:
                if not (decoders or scheduler):
                    decoders = max(1, usable_cores() // cluster.size)
                try:
                    execute(plan, store.location, cluster, settings, decoders, tally)
                    after = stored_rows(store, self._stages)
                    if has_lost_rows(plan, after, tally):
                        notify("Rows were removed from the store meanwhile: computing them again.")
                        self._prepare_store()
                        again = self._plan()
                        execute(again, store.location, cluster, settings, decoders, tally)
                        plan.todo = {n: keys | again.todo[n] for n, keys in plan.todo.items()}
                        after = stored_rows(store, self._stages)
                except BaseException as error:
                    self._keep_what_is_finished(tally, isinstance(error, KeyboardInterrupt))
                    raise
        result = record_outcomes(plan, after, tally, draft, is_finished=True)
        draft.commit()
        for rows in after.values():
            rows.require_present()  # from here on, `gc` knows that the dataset uses them
        return {
            "dataset": draft.name,
            **result,
            "random_weights": [s for s, r in self.records.items() if r.info.get("random_weights")],
            "seconds": {wait: round(seconds, 2) for wait, seconds in tally.waits.items()},
            "pace": max(tally.waits, key=tally.waits.__getitem__, default=None),
        }

    def _plan(self) -> Plan:
        stored, record = stored_rows(self._store, self._stages), self._draft.source
        return make_plan(self._found, self._stages, stored, self._hashed, record, self._share)

    def _prepare_store(self) -> None:
        Store.create(self._store.location)
        for stage, record in self.records.items():
            self._store.add_stage(stage, record)

    def _keep_what_is_finished(self, tally: Tally, was_stopped: bool) -> None:
        # Half of a replacement would break a dataset that works, so that awaits the rerun.
        with suppress(Error):
            after = stored_rows(self._store, self._stages)
            is_begun = any(
                not keys.isdisjoint(after[n].numbers) for n, keys in self.plan.todo.items()
            )
            if is_begun and not self._draft.is_replacement:
                record_outcomes(self.plan, after, tally, self._draft, is_finished=False)
                self._draft.commit()
        if was_stopped:
            notify("Stopped. What was finished is kept, and the same command goes on from there.")


def fetch_weights(
    recipe: str | Path = "light",
    *,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Download a recipe's weights, so that `extract` needs no network later."""
    resolved = resolve_stages(load_for_any_source(recipe, stages, settings))
    for stage in resolved.values():  # for `search --text`
        if stage.info.get("text_tower") and not stage.weights.random:
            with suppress(UsageError):  # a model without a tokenizer still extracts
                locate_text_tower(stage)
    return {"stages": {name: stage.recipe for name, stage in resolved.items()}}
