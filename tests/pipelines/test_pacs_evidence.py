"""Short forms of the experiments in docs/evidence/cf-pacr.md."""

import shutil

import pytest

from benchmarks import memory_cap, pacs
from benchmarks.evidence import pacs_materials, pacs_shift, pacs_sounds
from reelcache.features.datasets import read_questions


@pytest.mark.long
@pytest.mark.parametrize("world", pacs_shift.WORLDS)
def test_cfpacr_gains_under_shift_and_costs_little_without(shared, world):
    pacs, models = read_questions(shared / "pacs").annotations, ["Late fusion", "CF-PACR"]
    found = [pacs_shift.accuracies(pacs, world, seed, models) for seed in range(3)]
    plain, shifted = (
        sum(each[f"CF-PACR{split}"] - each[f"Late fusion{split}"] for each in found) / 3
        for split in ("", ", shifted")
    )
    assert plain >= -2 and shifted >= (-2 if "No cue" in world else 3)


@pytest.fixture(scope="module")
def materials(shared, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    pacs_materials.write_store(shared / "pacs", store)
    return store


@pytest.mark.hub
@pytest.mark.long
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
@pytest.mark.long
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_from_clips_with_real_sound_to_scores(shared, tmp_path):
    questions = pacs_sounds.write_clips(shared / "esc10", tmp_path, classes=3)
    cheap = {"audio.model": "log-mel", "image.model": "timm/resnet18.a1_in1k"}
    pacs_sounds.extract_clips(questions, tmp_path / "store", cheap)
    found = pacs_sounds.accuracies(tmp_path / "store", seed=0)
    assert found["Audio only, shifted"] > 75 > found["Picture only, shifted"]


def test_the_loop_agrees_with_a_plain_one():
    [comparison] = pacs.run("cpu", quick=True)  # it compares each epoch's loss
    assert comparison.baseline_seconds is not None


@pytest.mark.long
def test_a_store_ten_times_the_memory_cap_trains():
    [comparison] = memory_cap.run("cpu")
    assert "on 2 GB, under a memory cap of 0.2 GB" in comparison.work
