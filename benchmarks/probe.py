"""`train probe` from the store to a scored run, against scikit-learn. The classes are generated."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import reelcache
import reelcache.train.experiment  # neither side's imports are timed
from benchmarks.harness import Comparison, compare
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.probe.solver import rival_thread_pools

_ROW = (8, 2, 768)  # `modern`'s appearance


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":  # the probe never uses a GPU
        return
    for videos, classes in [(100, 2)] if quick else [(500, 10), (5000, 20), (20_000, 100)]:
        with tempfile.TemporaryDirectory() as folder:
            write_store(Path(folder, "store"), videos, classes)
            yield _compare(Path(folder), f"`train probe`, {videos:,} videos in {classes} classes")


def write_store(
    store: Path, videos: int, classes: int, stages: Sequence[str] = ("appearance",)
) -> None:
    """The classes lie in a few directions and overlap, and the features are correlated."""
    rng = np.random.default_rng(0)
    centres_KL, mixing_LD = rng.normal(size=(classes, 64)), rng.normal(size=(64, _ROW[-1])) / 8
    questions = {
        str(n): Question(str(n), "train" if n // classes % 5 else "val", "", (str(n),))._replace(
            label=str(n % classes)
        )
        for n in range(videos)
    }
    annotations = Annotations("classification", {id: Media(id) for id in questions}, questions)
    with DatasetWriter(Store.create(store), "clips", annotations) as writer:
        for stage in stages:
            writer.add_stage(stage, {})
            for id, question in questions.items():
                video_D = (0.4 * centres_KL[int(question.label)] + rng.normal(size=64)) @ mixing_LD
                frames_CFD = video_D + rng.standard_normal(_ROW, np.float32)
                writer.add(stage, id, {"features": frames_CFD.astype(np.float16)})


def _compare(folder: Path, work: str) -> Comparison:
    runs, notes = count(), []

    def rival() -> float:
        data = reelcache.open(folder / "store").dataset("clips")
        train, val = (
            (
                data["appearance"].batch(q.media[0] for q in side).mean((1, 2), np.float32),
                [q.label for q in side],
            )
            for side in map(data.annotations.split, ("train", "val"))
        )
        regression = LogisticRegressionCV(
            scoring="neg_log_loss", l1_ratios=(0,), use_legacy_attributes=False
        )
        with rival_thread_pools().limit(limits=1):  # as ours; its idle threads would slow both
            fitted = make_pipeline(StandardScaler(), regression).fit(*train)
        return 100 * float(np.mean(fitted.predict(val[0]) == val[1]))

    def ours() -> float:
        out = folder / f"run{next(runs)}"
        result = train_model("probe", folder / "store", "clips", out, report=False)
        return result["accuracy"]

    def agree(theirs: float, found: float) -> None:
        assert found > theirs - 5
        notes.append(f"{found:.1f}% against {theirs:.1f}%")

    row = compare(work, "scikit-learn's LogisticRegressionCV", rival, ours, agree, repeats=1)
    return replace(row, note=notes[-1])
