"""The default probe on two benchmarks' published splits, beside the plain one and zero-shot.

    python -m benchmarks.evidence.probe_published jhmdb FOLDER --store STORE
    python -m benchmarks.evidence.probe_published ravdess FOLDER --store STORE

The folder holds the media and a table for each split; docs/evidence/probe.md has the sources.
"""

import argparse
import csv
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import reelcache
from reelcache.features.common.documents import write_csv


class Benchmark(NamedTuple):
    tables: str
    figure: str
    stage: str
    settings: dict[str, Any]  # of that stage, in the recipe `modern`
    draws: int = 0  # of one training clip a class, for each table


BENCHMARKS = {
    "jhmdb": Benchmark("split?.csv", "accuracy", "appearance", {"clips": 4, "frames": 1}, draws=3),
    "ravdess": Benchmark(
        "fold?.csv", "balanced_accuracy", "audio", {"model": "openai/whisper-small", "pad": False}
    ),
}


def write_draws(table: Path, draws: int, out: Path) -> None:
    """The test rows, and splits draw0, draw1, … with one training clip of each class."""
    rows, training = [], defaultdict(list)
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["split"] == "test":
                rows.append((row["video"], row["label"], "test"))
            else:
                training[row["label"]].append(row["video"])
    for label, videos in training.items():
        drawn = random.Random(f"{table.stem} {label}").sample(sorted(videos), draws)
        rows += [(video, label, f"draw{draw}") for draw, video in enumerate(drawn)]
    write_csv(out, ["video", "label", "split"], rows)


def figures(benchmark: Benchmark, folder: Path, store: Path, work: Path) -> dict[str, list[float]]:
    """In percent, for each table or draw."""
    found: dict[str, list[float]] = defaultdict(list)

    def measure(table: Path, training_splits: list[str], title: str) -> None:
        reelcache.extract_features(
            table,
            store,
            recipe="modern",
            name=table.stem,
            source_name=table.stem,
            videos=folder,
            stages=[benchmark.stage],
            settings={f"{benchmark.stage}.{key}": v for key, v in benchmark.settings.items()},
        )
        for split in training_splits:
            for name, plain in (("probe", False), ("plain probe", True)):
                out = work / f"{table.stem} {split} {name}"
                settings = {"train_split": split, "plain": plain}
                result = reelcache.train_model(
                    "probe", store, table.stem, out, settings=settings, report=False
                )
                found[name + title].append(result[benchmark.figure])
            if "zero-shot" in result["baselines"]:
                found[f"zero-shot{title}"].append(result["baselines"]["zero-shot"])

    for table in sorted(folder.glob(benchmark.tables)):
        measure(table, ["train"], "")
        if benchmark.draws:
            write_draws(table, benchmark.draws, drawn := work / f"{table.stem}-draws.csv")
            measure(drawn, [f"draw{n}" for n in range(benchmark.draws)], ", one clip a class")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    given = parser.parse_args()
    benchmark = BENCHMARKS[given.benchmark]
    if not any(given.folder.glob(benchmark.tables)):
        parser.error(f"{given.folder} holds no {benchmark.tables}")
    with tempfile.TemporaryDirectory() as work:
        found = figures(benchmark, given.folder, given.store, Path(work))
    for name, values in found.items():
        print(f"{name}: {fmean(values):.1f}% {values}")


if __name__ == "__main__":
    main()
