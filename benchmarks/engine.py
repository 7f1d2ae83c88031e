"""What the thread that drives a GPU spends on a video of each recipe, networks aside.

It runs on the CPU, scheduled as for a GPU. Each network runs once, and then repeats its outputs at
no cost. Maps keep one channel, since only the device touches them. Casting the rows still counts.
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Comparison
from benchmarks.support import inputs
from benchmarks.support.seeded import mcr_weights, pacs_weights
from reelcache.extract.engine import device as devices
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.engine.speedups import FastNetwork
from reelcache.extract.stages import Job, MediaItem, resolve_stages
from reelcache.features.annotations import MediaFiles
from reelcache.pipelines.recipes import load_recipe


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        videos = inputs.write_videos(folder / "videos", 1 if quick else 8)
        seeded = mcr_weights(folder)
        recipes = {"mcr": seeded | {"min_score": 0.06}}
        if not quick:
            recipes |= {"hcrn": seeded, "pacs": pacs_weights(folder), "light": {}, "modern": {}}
        for recipe, settings in recipes.items():
            seconds = thread_seconds(recipe, settings, videos)
            work = f"The driving thread, for one video of `{recipe}`"
            yield Comparison(work, seconds, note="CPU time")


def thread_seconds(recipe: str, settings: dict, videos: list[Path]) -> float:
    outputs, forward = {}, FastNetwork.__call__

    def free(network, batch):
        if (key := (network.stage, batch.shape[1:])) not in outputs:
            outputs[key] = first = forward(network, batch[:1])
            if "scores" in first:  # as many objects as a busy frame has
                first["scores"][:, 10:] = 0
            if "maps" in first:
                first["maps"] = first["maps"][:, :1]
        return {name: t.expand(len(batch), *t.shape[1:]) for name, t in outputs[key].items()}

    stages = resolve_stages(load_recipe(recipe, "media", None, settings))
    stages = {name: stage for name, stage in stages.items() if stage.per == "media"}
    jobs = [Job(MediaItem(path.name, MediaFiles(path), {}), frozenset(stages)) for path in videos]
    # A pass is one video, so that the CPU does not join frames as a GPU would for itself.
    sizes = {f"{name}.batch_size": _rows_of_a_video(s.recipe) for name, s in stages.items()}
    profile = replace(devices.GPU_PROFILE, kernels="plain", compile_after=None)
    with (
        patch.object(FastNetwork, "__call__", free),
        patch.object(devices, "CPU_PROFILE", profile),
        Engine(stages, precision="float32", **sizes) as engine,
    ):
        list(engine.run(jobs[:1]))
        started = time.thread_time()
        assert all(isinstance(outcome.result, dict) for outcome in engine.run(jobs))
        return (time.thread_time() - started) / len(jobs)


def _rows_of_a_video(settings: dict) -> int:
    frames = settings["frames"] if settings["extractor"] == "appearance" else 1
    return settings.get("clips", 1) * frames
