"""Short forms of the experiments in docs/cf-pacr.md."""

import shutil

import pytest

from benchmarks import memory_cap, pacs
from benchmarks.evidence import pacs_materials, pacs_shift, pacs_sounds
from reelcache.features.datasets import read_questions


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2))])
def test_cfpacr_gains_under_shift_and_costs_little_without(shared, seed):
    pacs, models = read_questions(shared / "pacs").annotations, ["Late fusion", "CF-PACR"]
    shifted = pacs_shift.accuracies(pacs, "Shift", seed, models)
    assert shifted["CF-PACR"] >= shifted["Late fusion"] + 7
    plain = pacs_shift.accuracies(pacs, "No shift", seed, models)
    assert plain["CF-PACR"] == pytest.approx(plain["Late fusion"], abs=2)


@pytest.fixture(scope="module")
def materials(shared, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    pacs_materials.write_store(shared / "pacs", store)
    return store


@pytest.mark.hub
def test_the_default_head_reads_true_materials(materials):
    settings = {"inputs": "question,image", "epochs": 3}
    assert pacs_materials.accuracy(materials, "binary-material", 0, settings) >= 95


@pytest.mark.hub
@pytest.mark.long
def test_the_default_head_answers_pacs_qa_from_true_materials(materials):
    settings = pacs_materials.HEADS["Default head"]
    found = [pacs_materials.accuracy(materials, "qa", seed, settings) for seed in pacs_shift.SEEDS]
    assert sum(found) / len(found) >= 56


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_from_clips_with_real_sound_to_scores(shared, tmp_path):
    questions = pacs_sounds.write_clips(shared / "esc10", tmp_path, classes=3)
    cheap = {"audio.model": "log-mel", "image.model": "timm/resnet18.a1_in1k"}
    pacs_sounds.extract_clips(questions, tmp_path / "store", cheap)
    found = pacs_sounds.accuracies(tmp_path / "store", seed=0)
    assert found["Sound only"] > 75 > found["Picture only"]


def test_the_loop_agrees_with_a_plain_one():
    [comparison] = pacs.run("cpu", quick=True)  # it compares each epoch's loss
    assert comparison.baseline_seconds is not None


@pytest.mark.long
def test_a_store_ten_times_the_memory_cap_trains():
    [comparison] = memory_cap.run("cpu")
    assert "on 2 GB, under a memory cap of 0.2 GB" in comparison.work
