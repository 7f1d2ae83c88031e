"""ESC-10 by `extract` and `train probe` alone, beside scikit-learn on the same features.

    python -m benchmarks.evidence.probe_sounds ESC10_FOLDER

The folder holds the sounds and labels.csv (file, label, fold). Each fold is val in turn.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from statistics import fmean

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import reelcache
from reelcache.features.common.documents import write_csv


def accuracies(sounds: Path, store: Path, work: Path) -> dict[str, list[float]]:
    """In percent, for each fold."""
    with (sounds / "labels.csv").open(encoding="utf-8") as file:
        listed = list(csv.DictReader(file))
    found: dict[str, list[float]] = {"probe": [], "scikit-learn": []}
    for fold in sorted({sound["fold"] for sound in listed}):
        name = f"fold-{fold}"
        rows = [(s["file"], s["label"], "val" if s["fold"] == fold else "train") for s in listed]
        write_csv(work / f"{name}.csv", ["video", "label", "split"], rows)
        reelcache.extract_features(work / f"{name}.csv", store, videos=sounds, stages=["audio"])
        result = reelcache.train_model("probe", store, name, work / name, report=False)
        found["probe"].append(result["accuracy"])

        data = reelcache.open(store).dataset(name)
        train, val = (
            (data["audio"].batch(q.media[0] for q in side).astype(float), [q.label for q in side])
            for side in map(data.annotations.split, ("train", "val"))
        )
        rival = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*train)
        found["scikit-learn"].append(round(100 * rival.score(*val), 2))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", type=Path)
    with tempfile.TemporaryDirectory() as work:
        found = accuracies(parser.parse_args().sounds, Path(work, "store"), Path(work))
    for name, folds in found.items():
        print(f"{name}: {fmean(folds):.1f}% {folds}")


if __name__ == "__main__":
    main()
