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
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import reelcache
from reelcache.features.common.documents import write_csv


class Benchmark(NamedTuple):
    tables: str
    figure: str
    settings: dict[str, Any]  # of the recipe `modern`, whose other stages are left out
    draws: int = 0  # of one training clip a class, for each table


BENCHMARKS = {
    "jhmdb": Benchmark(
        "split?.csv", "accuracy", {"appearance.clips": 4, "appearance.frames": 1}, draws=3
    ),
    "jhmdb-three-encoders": Benchmark(
        "split?.csv",
        "accuracy",
        {"appearance.clips": 8, "appearance.frames": 1, "appearance.layers": [6, 9, 11]}
        | {"dino.extractor": "appearance", "dino.model": "facebook/dinov2-small"}
        | {"dino.clips": 8, "dino.frames": 1}
        | {"motion.model": "microsoft/xclip-base-patch32", "motion.clips": 4, "motion.frames": 8},
    ),
    "ravdess": Benchmark(
        "fold?.csv",
        "balanced_accuracy",
        {"audio.model": "openai/whisper-small", "audio.pad": False},
    ),
}


def write_draws(table: Path, draws: int, folder: Path) -> Iterator[Path]:
    """Tables with the same test rows, and each with another training clip of each class."""
    test, training = [], defaultdict(list)
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["split"] == "test":
                test.append((row["video"], row["label"], "test"))
            else:
                training[row["label"]].append(row["video"])
    drawn = {
        label: random.Random(f"{table.stem} {label}").sample(sorted(videos), draws)
        for label, videos in training.items()
    }
    for draw in range(draws):
        rows = [(videos[draw], label, "train") for label, videos in drawn.items()]
        out = folder / f"{table.stem}-draw{draw}.csv"
        write_csv(out, ["video", "label", "split"], rows + test)
        yield out


def figures(name: str, folder: Path, store: Path, work: Path) -> dict[str, list[float]]:
    """In percent, for each table or draw."""
    benchmark, found = BENCHMARKS[name], defaultdict(list)
    stages = list(dict.fromkeys(key.split(".")[0] for key in benchmark.settings))

    def measure(table: Path, title: str) -> None:
        dataset = f"{name}-{table.stem}"
        reelcache.extract_features(
            table,
            store,
            recipe="modern",
            name=dataset,
            source_name=table.stem,
            videos=folder,
            stages=stages,
            settings=benchmark.settings,
        )
        for model, plain in (("probe", False), ("plain probe", True)):
            out = work / f"{dataset} {model}"
            result = reelcache.train_model(
                "probe",
                store,
                dataset,
                out,
                settings={"stages": stages, "plain": plain},
                report=False,
            )
            found[model + title].append(result[benchmark.figure])
        if "zero-shot" in result["baselines"]:
            found[f"zero-shot{title}"].append(result["baselines"]["zero-shot"])

    for table in sorted(folder.glob(benchmark.tables)):
        measure(table, "")
        for drawn in write_draws(table, benchmark.draws, work):
            measure(drawn, ", one clip a class")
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
        found = figures(given.benchmark, given.folder, given.store, Path(work))
    for name, values in found.items():
        print(f"{name}: {fmean(values):.1f}% {values}")


if __name__ == "__main__":
    main()
