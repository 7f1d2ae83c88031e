"""`ls`: what a store holds, from snapshot headers and file sizes."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import Error
from reelcache.features.store.history import History
from reelcache.features.store.layout import FORMAT, METADATA, stage_folder
from reelcache.features.store.parts import list_parts, read_part
from reelcache.features.store.snapshots import MEDIA, QUESTIONS
from reelcache.features.store.store import Store


def ls(store: str | Path) -> dict[str, Any]:
    """The datasets with their stages, and every fingerprint with its settings and provenance."""
    opened = Store.open(store)
    datasets = {name: _dataset(History(opened.storage, name)) for name in opened.datasets}
    users: dict[tuple[str, str], list[str]] = {}
    for name, dataset in datasets.items():
        for stage, entry in dataset["stages"].items():
            users.setdefault((stage, entry["fingerprint"]), []).append(name)
    fingerprints = [
        {**_fingerprint(opened, *pair), "datasets": users.get(pair, [])}
        for pair in opened.fingerprints()
    ]
    return {"format": FORMAT, "datasets": datasets, "fingerprints": fingerprints}


def _dataset(history: History) -> dict[str, Any]:
    try:
        heads, contents = history.current()
    except Error as error:
        return {"problem": str(error), "stages": {}}
    stages = {
        stage: {
            "fingerprint": record.fingerprint,
            "items": contents.count(record.keys_table(stage)),
            "failed": contents.count(record.failures_table(stage)),
            "settings": record.recipe or record.identity,
            "random_weights": bool(record.info.get("random_weights")),
            "tuned_on": record.info.get("tuned_on"),
        }
        for stage, record in contents.stages.items()
    }
    return {
        "kind": contents.kind,
        "media": contents.count(MEDIA),
        "questions": contents.count(QUESTIONS),
        "snapshots": heads,
        "stages": stages,
    }


def _fingerprint(store: Store, stage: str, fingerprint: str) -> dict[str, Any]:
    """Shapes and provenance are one part's, since reading every manifest would be slow."""
    folder = stage_folder(stage, fingerprint)
    parts = {
        n: sizes for n, sizes in list_parts(store.storage, folder).items() if METADATA in sizes
    }
    readable = filter(None, (read_part(store.storage, name) for name in parts))
    sample = next((part for part in readable if part.keys), None)
    identity = None
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):  # `verify` reports it
        identity = json.loads(store.storage.read(f"{folder}/{METADATA}"))["attributes"]
    arrays = {
        name: {
            "dtype": layout.dtype,
            "shape": [None if layout.offsets else layout.shape[1], *layout.inner_shape],
        }
        for name, layout in (sample.arrays if sample else {}).items()
    }
    return {
        "stage": stage,
        "fingerprint": fingerprint,
        "parts": len(parts),
        "bytes": sum(size for sizes in parts.values() for size in sizes.values()),
        "arrays": arrays,
        "identity": identity,
        "provenance": sample.provenance if sample else {},
    }
