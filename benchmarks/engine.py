"""What the thread that drives the device spends on a video of the `mcr` recipe, networks aside.

That time adds to a GPU's. Each network here runs once, and then repeats its outputs at no cost.
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.extraction import extraction
from benchmarks.harness import Comparison
from benchmarks.support import inputs
from benchmarks.support.seeded import mcr_weights
from reelcache.extract.engine import device as devices
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.engine.speedups import FastNetwork


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    warm_up, count = (1, 2) if quick else (8, 40)
    outputs, marks = {}, []
    forward, run_stage = FastNetwork.__call__, Engine._run_stage

    def free(network, batch):
        if network.stage not in outputs:
            outputs[network.stage] = first = forward(network, batch[:1])
            if "scores" in first:  # as many objects as a busy frame has
                first["scores"][:, 10:] = 0
        return {
            name: t.expand(len(batch), *t.shape[1:]) for name, t in outputs[network.stage].items()
        }

    def marked(engine, name, wave):
        outcomes = run_stage(engine, name, wave)
        if name == "objects":
            marks.extend([time.thread_time()] * len(outcomes))
        return outcomes

    # A batch is one video, so that a CPU does not join frames as a GPU would for itself.
    settings = {"min_score": 0.06, "batch_size": 8, "appearance.batch_size": 128}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(FastNetwork, "__call__", free),
        patch.object(Engine, "_run_stage", marked),
        patch.object(devices, "CPU_HABITS", replace(devices.CPU_HABITS, host_threads=1)),
    ):
        videos = inputs.write_videos(Path(folder, "videos"), count)[0].parent
        extraction(videos, device, recipe="mcr", settings=settings | mcr_weights(Path(folder)))()
    later = [mark for mark in marks if mark > marks[warm_up - 1]]
    seconds = (marks[-1] - marks[warm_up - 1]) / max(len(later), 1)
    yield Comparison("The driving thread, for one video of `mcr`", seconds, note="CPU time")
