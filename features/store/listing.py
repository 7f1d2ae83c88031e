"""`ls`: what a store holds."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import Error
from reelcache.features.common.hashing import canonical_json
from reelcache.features.store.dataset import Dataset
from reelcache.features.store.history import History
from reelcache.features.store.layout import FORMAT, METADATA, stage_folder
from reelcache.features.store.parts import Part, finished_parts, read_parts
from reelcache.features.store.records import QUESTIONS
from reelcache.features.store.store import Store


def ls(store: str | Path) -> dict[str, Any]:
    """The datasets with their stages, and every fingerprint with its settings and provenance."""
    opened = Store.open(store)
    histories = (History(opened.storage, name) for name in opened.datasets)
    datasets = {history.name: _dataset(history) for history in histories if history}
    fingerprints = [_fingerprint(opened, *folder, datasets) for folder in opened.fingerprints()]
    fingerprints = [entry for entry in fingerprints if entry["parts"] or entry["datasets"]]
    newest = max(dataset.get("format", FORMAT) for dataset in [{}, *datasets.values()])
    return {"format": newest, "datasets": datasets, "fingerprints": fingerprints}


def _dataset(history: History) -> dict[str, Any]:
    try:
        data = Dataset(history)
        return {
            "format": max(history.snapshots[name].format for name in data.snapshots),
            "kind": data.catalog.version.kind,
            "media": len(data.catalog.media),
            "questions": len(data.catalog.table(QUESTIONS, "text")),
            "sources": list(data.catalog.version.named_sources()),
            "snapshots": data.snapshots,
            "stages": {stage: _stage(data, stage) for stage in data.stages},
        }
    except Error as error:
        return {"problem": str(error), "stages": {}}


def _stage(data: Dataset, stage: str) -> dict[str, Any]:
    record = data.stages[stage]
    return {
        "fingerprint": record.fingerprint,
        "items": _count_items(data, stage),
        "failed": len(data.failures(stage)),
        "settings": record.recipe or record.identity,
        "imported": record.origin == "imported",
        "random_weights": bool(record.info.get("random_weights")),
        "tuned_on": record.info.get("tuned_on"),
    }


def _count_items(data: Dataset, stage: str) -> int:
    """Texts are many, so where every question got its rows their keys are not worked out."""
    record = data.stages[stage]
    if record.per == "text" and record.modalities and not data.catalog.failures(stage):
        questions = data.catalog.table(QUESTIONS, "text")
        if questions.keys() <= data.catalog.table(record.tables(stage).stored, "text").keys():
            return sum(len(entry.get("choices", ())) or 1 for entry in questions.values())
    return len(data.keys(stage))


def _fingerprint(
    store: Store, stage: str, fingerprint: str, datasets: dict[str, Any]
) -> dict[str, Any]:
    folder = stage_folder(stage, fingerprint)
    parts = finished_parts(store.storage, folder)
    filled = [part for part in read_parts(store.storage, folder).values() if part and part.keys]
    provenances = _provenances(filled)
    identity = None
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):  # `verify` reports it
        identity = json.loads(store.storage.read(f"{folder}/{METADATA}"))["attributes"]
    arrays = {
        name: {
            "dtype": layout.dtype,
            "shape": [None if layout.offsets else layout.shape[1], *layout.inner_shape],
        }
        for name, layout in (filled[0].arrays if filled else {}).items()
    }
    users = {
        name
        for name, dataset in datasets.items()
        for own, entry in dataset["stages"].items()
        if entry["fingerprint"] == fingerprint and (own == stage or not entry["imported"])
    }
    return {
        "stage": stage,
        "fingerprint": fingerprint,
        "parts": len(parts),
        "bytes": sum(size for sizes in parts.values() for size in sizes.values()),
        "arrays": arrays,
        "identity": identity,
        "provenance": provenances[0]["provenance"] if provenances else {},
        "provenances": provenances,
        "datasets": sorted(users),
    }


def _provenances(parts: Iterable[Part]) -> list[dict[str, Any]]:
    """Each way in which rows were made, with its latest time. That of the most rows is first."""
    rows, latest = Counter[bytes](), {}
    for part in sorted(parts, key=lambda part: str(part.provenance.get("written"))):
        way = canonical_json(part.provenance | {"written": None})
        rows[way] += len(part.keys)
        latest[way] = part.provenance
    return [{"rows": count, "provenance": latest[way]} for way, count in rows.most_common()]
