"""Whole extractions as a GPU runs them by default."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import reelcache
from benchmarks.support.seeded import mcr_weights
from reelcache.extract.engine import device
from reelcache.extract.engine.speedups import COMPILING, FUSING, FastNetwork
from tests.extract import models
from tests.extract.seeded import cosine, pictures, write_media


@pytest.fixture
def modes(monkeypatch):
    """The speed-ups of each stage's latest pass."""
    seen, forward = {}, FastNetwork.__call__

    def watched(network, batch):
        seen[network.stage] = set(network.speedups)
        return forward(network, batch)

    monkeypatch.setattr(FastNetwork, "__call__", watched)
    return seen


def write_clips(folder, count):
    folder.mkdir()
    for number in range(count):
        write_media(folder / f"{number}.mkv", pictures(number, 24 - 21 * (number == 1)))
    return folder


def extracted(clips, store, **options):
    result = reelcache.extract_features(clips, store, name="x", gpus="0", **options)
    assert not result["failures"]
    return reelcache.open(store).dataset("x")


def assert_mcr_agrees_with_float32(clips, folder, modes, settings):
    settings = (
        settings | mcr_weights(folder) | {"min_score": 0.06}
    )  # seeded weights are never confident
    fast = extracted(clips, folder / "fast", recipe="mcr", settings=settings)
    half = {"float16", FUSING}
    assert modes == {"appearance": half, "motion": {FUSING}, "detections": half}
    settings["precision"] = "float32"
    exact = extracted(clips, folder / "exact", recipe="mcr", settings=settings)
    assert modes["appearance"] == {FUSING}
    for id in exact.ids:
        for stage in ("appearance", "motion"):
            assert cosine(fast[stage][id], exact[stage][id]) > 0.999
        assert fast["detections"][id].max() == pytest.approx(
            exact["detections"][id].max(), abs=0.01
        )
        [at] = np.flatnonzero(fast["objects.categories"][id] == exact["objects.categories"][id][0])
        for array in ("objects", "objects.motion"):
            assert cosine(fast[array][id][at].ravel(), exact[array][id][0].ravel()) > 0.99
    return fast


@pytest.mark.long
def test_the_real_clips_go_through_mcr(gpu, shared, tmp_path, modes):
    ignored = shutil.ignore_patterns("*.tsv")
    clips = shutil.copytree(shared / "videos", tmp_path / "clips", ignore=ignored)
    assert len(assert_mcr_agrees_with_float32(clips, tmp_path, modes, {}).ids) == 13


def test_generated_clips_go_through_mcr(gpu, tmp_path, modes):
    clips = write_clips(tmp_path / "clips", 2)
    assert_mcr_agrees_with_float32(clips, tmp_path, modes, {"clips": 2, "frames": 2, "size": 32})


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_a_long_job_passes_every_change_of_mode(gpu, tmp_path, monkeypatch, modes, capsys):
    """Checked half precision, running out of memory, compiling, and a last wave that is smaller."""
    monkeypatch.setattr(
        device, "GPU_HABITS", replace(device.GPU_HABITS, wave_media=2, compile_after=1e-9)
    )
    forward = FastNetwork.__call__

    def fits_eight(network, batch):
        if len(batch) > 8:
            raise torch.OutOfMemoryError
        return forward(network, batch)

    monkeypatch.setattr(FastNetwork, "__call__", fits_eight)
    clips = write_clips(tmp_path / "clips", 7)
    settings = {"appearance.model": models.vit(), "clips": 2, "frames": 5}
    fast = extracted(clips, tmp_path / "fast", stages=["appearance"], settings=settings)
    assert modes == {"appearance": {"float16", FUSING, COMPILING}}
    assert "out of memory" in capsys.readouterr().err
    settings |= {"precision": "float32", "compile_after": 1e9}
    exact = extracted(clips, tmp_path / "exact", stages=["appearance"], settings=settings)
    assert cosine(fast["appearance"].batch(exact.ids), exact["appearance"].batch(exact.ids)) > 0.999
