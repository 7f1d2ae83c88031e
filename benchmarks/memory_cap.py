"""Training on a store ten times larger than the memory that the process may take. Linux only."""

import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Comparison
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.runs.folder import Run

_CAP_BYTES = 200 * 10**6  # beyond what Python and torch have taken before training starts
_APPEARANCE = (8, 16, 2048)  # as in NExT-QA: 512 KB a video
_SETTINGS = {"epochs": 1, "batch_size": 8, "width": 32, "word_width": 32, "block_chunks": 2}


def _write(store: Path, name: str, videos: int) -> None:
    rng = np.random.default_rng(0)
    questions = {
        str(n): Question(str(n), "train" if n % 10 else "val", "?", (str(n),), ("a", "b"), n % 2)
        for n in range(videos)
    }
    annotations = Annotations("choices", {id: Media(id) for id in questions}, questions)
    frames_CFD = rng.standard_normal(_APPEARANCE).astype(np.float16)
    with DatasetWriter(Store.create(store), name, annotations) as writer:
        for stage in ("appearance", "motion", "text"):
            writer.add_stage(stage, {"generated": stage}, "text" if stage == "text" else "media")
        for id in questions:
            motion_CD = rng.standard_normal((8, 2048), np.float32).astype(np.float16)
            frames_CFD[:, 0] = motion_CD
            writer.add("appearance", id, {"features": frames_CFD.copy()})
            writer.add("motion", id, {"features": motion_CD})
        for text in annotations.texts():
            writer.add("text", text.id, {"features": rng.standard_normal((8, 64)).astype("f2")})


def _train_capped(scratch: Path, device: str) -> None:
    """Nothing tells the trainer of the cap but the system."""
    store, settings = scratch / "store", {**_SETTINGS, "device": device}
    train_model("hga", store, "small", scratch / "warm-up", settings=settings, report=False)
    if device == "cpu":
        cap = psutil.Process().memory_info().data + _CAP_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    else:  # CUDA does not run under such a limit
        settings["memory_gb"] = _CAP_BYTES / 2e9
    train_model("hga", store, "large", scratch / "run", settings=settings, report=False)


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    video_bytes = 2 * int(np.prod(_APPEARANCE))
    videos = 50 if quick else -(-10 * _CAP_BYTES // video_bytes)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        _write(Path(scratch, "store"), "small", 20)
        _write(Path(scratch, "store"), "large", videos)
        process.submit(_train_capped, Path(scratch), device).result()
        [epoch] = Run.open(Path(scratch, "run")).history
    yield Comparison(
        f"An epoch of a narrow HGA on {videos * video_bytes / 1e9:.2g} GB, "
        f"under a memory cap of {_CAP_BYTES / 1e9:.2g} GB",
        epoch["seconds"],
        note=f"data wait {epoch['data_wait_seconds'] / epoch['seconds']:.1%}",
    )
