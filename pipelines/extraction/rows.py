"""Extraction without a dataset: the store is only a cache of rows."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from reelcache.extract.media.pool import usable_cores
from reelcache.extract.stages import Stage
from reelcache.features.annotations import Source
from reelcache.features.store import Store
from reelcache.features.store.legacy.pictures import mark_misread
from reelcache.features.store.records import SourceRecord
from reelcache.features.store.stage_rows import StageRows
from reelcache.pipelines.cluster.local import Cluster
from reelcache.pipelines.extraction.execution import Tally, execute, failure_reasons
from reelcache.pipelines.extraction.hashing import hash_files
from reelcache.pipelines.extraction.plan import Shard, make_plan, stage_records, stored_rows


class Extracted(NamedTuple):
    """One stage of some items."""

    rows: StageRows
    keys: dict[str, str]  # of each id that has a row, or is stored as absent
    failures: dict[str, str]  # the reason for each other id
    computed: int


def extract_rows(
    found: Source,
    stages: Mapping[str, Stage],
    store: Store,
    workers: Callable[[], AbstractContextManager[Cluster]],
    engine_settings: Mapping[str, Any],
) -> dict[str, Extracted]:
    """Compute what the store lacks. An item whose file is not there fails."""
    hashed, record = hash_files(found, found.files), SourceRecord.of(found.annotations)
    record.digests = hashed.digests
    stored = stored_rows(store, stages)
    mark_misread(record, hashed.digests, found.files, stage_records(stages), stored)
    plan = make_plan(found, stages, stored, hashed, record, Shard())
    after, tally = plan.stored, Tally()
    if any(plan.jobs.values()):
        with workers() as cluster:
            for name, stage in stage_records(stages).items():
                store.add_stage(name, stage)
            decoders = max(1, min(usable_cores() // cluster.size, len(plan.jobs.get("media", ()))))
            execute(plan, store.location, cluster, engine_settings, decoders, tally)
        after = stored_rows(store, stages)
    extracted = {}
    for name, rows in after.items():
        failures = failure_reasons(plan, name, rows, tally)
        keys = {id: key for id, key in plan.keys[name].items() if id not in failures}
        computed = len(plan.todo[name] & rows.numbers.keys())
        extracted[name] = Extracted(rows, keys, failures, computed)
    return extracted
