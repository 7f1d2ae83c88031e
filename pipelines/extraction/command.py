"""`extract`: from a source and a recipe to a dataset in a store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.media.pool import usable_cores
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.annotations import Annotations, Media, MediaFiles, Source
from reelcache.features.common.errors import Error, UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.heap import collector_paused
from reelcache.features.common.progress import notify
from reelcache.features.datasets import check_spelling, read_source, task_of, with_files
from reelcache.features.datasets.splitting import split_notes
from reelcache.features.store import Store
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.commits import Draft
from reelcache.features.store.layout import check_stage_name
from reelcache.features.store.legacy.pictures import mark_misread
from reelcache.features.store.records import SourceRecord
from reelcache.features.store.sources import source_path
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.cluster.local import parse_gpus
from reelcache.pipelines.extraction.dry_run import estimate_work
from reelcache.pipelines.extraction.execution import Tally, execute, has_lost_rows, record_outcomes
from reelcache.pipelines.extraction.hashing import Hashed, hash_files
from reelcache.pipelines.extraction.plan import Plan, Shard, make_plan, stage_records, stored_rows
from reelcache.pipelines.extraction.reading import check_times, describe
from reelcache.pipelines.extraction.recorded_recipe import choose_stages
from reelcache.pipelines.recipes import load_for_any_source
from reelcache.pipelines.text_embedding import locate_text_tower


def extract_features(
    source: str | Path | Source | None = None,
    store: str | Path = "",
    *,
    recipe: str | Path | None = None,
    name: str | None = None,
    source_name: str | None = None,
    videos: str | Path | None = None,
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    header: str | Sequence[str] | None = None,
    split: str | None = None,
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

    The recipe is by default the dataset's own, or `light` for a new one. Without a `source`, the
    dataset's recorded ones are taken as they stand. An item that fails is returned under
    "failures", and does not stop the others.
    """
    share, target = Shard.parse(shard), Store(store)
    parse_gpus(gpus)
    target.check_vacant()
    if source is None:
        if source_name or labels or columns or header or split or add or prune:
            raise UsageError(
                "--source, --labels, --column, --header, --split, --add and --prune need a SOURCE."
            )
        found, name = None, _existing_dataset(Store.open(store), name)
    elif isinstance(source, Source):  # read already, and perhaps cut down
        found, path, name = source, source.videos, name or source.annotations.kind
    else:
        path = user_path(source)
        found = read_source(path, videos, labels, columns, header=header or (), split=split)
        check_times(found)
        name = (path.resolve().name if path.is_dir() else path.stem) if name is None else name
    draft = Draft(target.storage, name, add=add, replace=replace, prune=prune, is_trial=dry_run)
    known = {old.name for old in draft.before.sources}
    if dry_run or (found and (source_name or source_path(path)) not in known):
        for line in describe(found or Source(Catalog(draft.before).annotations, {}, Path())):
            notify(line)
    for note in found.notes if found else ():
        notify(note)
    recipe_settings, engine_settings = split_settings(settings or {})
    task = task_of(found.annotations.kind if found else draft.before.kind)
    resolved, draft.version.call = choose_stages(
        recipe, stages, recipe_settings, task, draft.before, replace
    )
    settings_by_stage(engine_settings, resolved)
    for stage, record in stage_records(resolved).items():
        check_stage_name(stage)
        draft.set_stage(stage, record)
    if found:
        hashed = _set_source(draft, found, source_path(path), source_name, share)
    else:
        found, hashed = _set_recorded_sources(draft, videos, share)
    job = _Extraction(found, hashed, resolved, target, draft, share)
    if dry_run:
        work = estimate_work(job.plan, job.records, draft.before, gpus)
        return {"dataset": name, "dry_run": True, **work}
    return job.run(engine_settings, gpus, scheduler, decoders)


def _existing_dataset(store: Store, name: str | None) -> str:
    if name is None and len(store.datasets) != 1:
        raise UsageError(f"Give a SOURCE, or a dataset as --name: {some(store.datasets, 20)}.")
    if name is not None and name not in store.datasets:
        raise unknown("dataset", name, store.datasets)
    return store.datasets[0] if name is None else name


@collector_paused()
def _set_source(draft: Draft, found: Source, path: str, name: str | None, share: Shard) -> Hashed:
    hashed = hash_files(found, share.ids_to_hash(found, draft.before))
    record = SourceRecord.of(found.annotations, name or path, path, str(found.videos.absolute()))
    record.digests = dict(hashed.digests)
    record.others = dict(found.others)
    draft.set_source(record)
    if share.of == 1:  # a shard has not seen the files that decide the splits
        catalog = Catalog(draft.version)
        annotations = (
            found.annotations if draft.version.sources == [record] else catalog.annotations
        )
        check_spelling(annotations)
        for note in split_notes(annotations, catalog.digests):
            notify(note)
    return hashed


@collector_paused()
def _set_recorded_sources(
    draft: Draft, videos: str | Path | None, share: Shard
) -> tuple[Source, Hashed]:
    """The dataset's own annotations, and those of its files that still have the recorded bytes."""
    catalog, files, claims = draft.set_all_sources(), dict[str, MediaFiles](), Counter[MediaFiles]()
    for source, ids in catalog.renamed("media"):
        if videos or source.videos:
            media = Source(Annotations(source.kind, source.decode(Media)), {}, Path(source.videos))
            own = with_files(media, videos).files
            files = {ids.get(id, id): each for id, each in own.items()} | files
            claims.update(set(own.values()))
    found, known = Source(catalog.annotations, files, Path()), catalog.digests
    hashed = hash_files(found, [item.id for item in share.media(found)])
    # A file that two sources name, as when one month was saved over another, tells of neither.
    hashed.changed = {
        id
        for id, now in hashed.digests.items()
        if (not now.items() <= known[id].items() if id in known else claims[files[id]] > 1)
    }
    hashed.digests = {id: now for id, now in hashed.digests.items() if id not in hashed.changed}
    draft.source.digests = hashed.digests | known
    if hashed.changed:
        notify(
            f"No longer the dataset's files, and not read ({len(hashed.changed):,}): "
            f"{some(sorted(hashed.changed), 3)}. Give their source to take the new bytes."
        )
    return found, hashed


class _Extraction:
    """Making one plans the work. Only `run` writes."""

    @collector_paused()
    def __init__(
        self,
        found: Source,
        hashed: Hashed,
        stages: Mapping[str, Stage],
        store: Store,
        draft: Draft,
        share: Shard,
    ) -> None:
        self._found, self._hashed, self._stages, self._store = found, hashed, stages, store
        self._draft, self._share, self.records = draft, share, stage_records(stages)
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
        files, all_stages = self._found.files, self._draft.version.stages
        mark_misread(record, self._hashed.digests, files, all_stages, stored)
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
