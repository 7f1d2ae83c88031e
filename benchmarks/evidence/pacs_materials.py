"""Can the heads use a perfect encoder? PACS's real questions, with true materials as features.

    python -m benchmarks.evidence.pacs_materials PACS_FOLDER

The questions go through the `light` recipe's text encoder.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.evidence.pacs_shift import SEEDS, multi_hot, print_means
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.training import train_model

HEADS: dict[str, dict[str, Any]] = {
    "Default head": {"inputs": "question,image"},
    "Question alone": {"inputs": "question", "epochs": 3},
    "PACS's concatenating head": {"inputs": "question,image", "head": "paper", "epochs": 3},
    "Probe": {},
}


def write_store(pacs: Path, store: Path) -> None:
    extract_features(pacs, store, name="pacs", stages=["text"])
    add_materials(store)


def add_materials(store: Path) -> None:
    annotations = Store.open(store).dataset("pacs").annotations
    with DatasetWriter(Store.open(store), "pacs", annotations) as writer:
        writer.add_stage("image", {"features": "the annotated materials"})
        for media in annotations.media.values():
            writer.add("image", media.id, {"features": multi_hot(media.labels)})


def accuracy(store: Path, task: str, seed: int, settings: dict[str, Any]) -> float:
    """On val. An object-disjoint slice of train chooses the epoch."""
    with tempfile.TemporaryDirectory() as out:
        model = "late-fusion" if settings else "probe"
        settings = {**settings, "task": task, "seed": seed, "probe": False}
        result = train_model(model, store, "pacs", out, settings=settings, report=False)
    return float(result["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="PACS's annotations; no media is needed")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch)
        write_store(parser.parse_args().pacs, store)
        print_means(
            {
                task: [
                    {name: accuracy(store, task, seed, values) for name, values in HEADS.items()}
                    for seed in SEEDS
                ]
                for task in ("qa", "binary-material")
            }
        )


if __name__ == "__main__":
    main()
