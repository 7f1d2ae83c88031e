"""A whole epoch of HGA at NExT-QA's size, on generated features. For GPUs: a CPU takes minutes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import reelcache
from benchmarks.harness import Comparison
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.train.runs.folder import Run

_VIDEOS, _QUESTIONS, _CLIPS = 3870, 34_132, 8
_TOKENS = (10, 25)  # the shortest and longest text, for NExT-QA's mean of about 17


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device == "cpu" and not quick:
        return
    videos, questions = (8, 64) if quick else (_VIDEOS, _QUESTIONS)
    with tempfile.TemporaryDirectory() as name:
        store, out = Path(name, "store"), Path(name, "run")
        _write(store, videos, questions)
        settings = {"epochs": 2, "holdout": 0, "device": device}  # the first captures the graphs
        settings["probe"] = False
        reelcache.train_model("hga", store, "generated", out, settings=settings, report=False)
        epoch = Run.open(out).history[-1]
    waited = epoch["data_wait_seconds"] / epoch["seconds"]
    work = f"An epoch of HGA on {questions:,} questions"
    yield Comparison(work, epoch["seconds"], note=f"data wait {waited:.1%}")


def _write(store: Path, videos: int, questions: int) -> None:
    random = np.random.default_rng(0)
    splits = ["train"] * questions + ["val"] * 8
    asked = {
        str(n): Question(str(n), split, "why", (str(n % videos),), tuple("abcde"), n % 5, "CW")
        for n, split in enumerate(splits)
    }
    annotations = Annotations("nextqa", {str(n): Media(str(n)) for n in range(videos)}, asked)

    def features(*shape: int) -> dict[str, np.ndarray]:
        return {"features": random.standard_normal(shape, np.float32).astype(np.float16)}

    texts = [features(length, 768) for length in range(*_TOKENS)]  # training loads a copy for each
    with DatasetWriter(Store.create(store), "generated", annotations) as writer:
        for stage, shape in {"appearance": (_CLIPS, 1, 2048), "motion": (_CLIPS, 2048)}.items():
            writer.add_stage(stage, {})
            for id in annotations.media:
                writer.add(stage, id, features(*shape))
        writer.add_stage("text", {}, "text")
        for text in annotations.texts():
            writer.add("text", text.id, texts[random.integers(len(texts))])
