"""Training as a user of a GPU starts it: without naming the device, precision or graphs."""

import gc

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from reelcache.features.common.errors import Error, UsageError
from reelcache.features.store import Store
from reelcache.features.weights.library import Library
from reelcache.features.weights.transformers_files import load_text_model, locate_text_model
from reelcache.pipelines.training import evaluate, train_model
from reelcache.train.data.batches import Batches
from reelcache.train.interface import Input
from reelcache.train.runs.folder import Run
from tests.train import labels, pairs
from tests.train.choices import choice_annotations, write_choices
from tests.train.text_models import write_text_model

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """So that fetching a kernel fails the test."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A folder of two stores, each named as its dataset."""
    folder = tmp_path_factory.mktemp("stores")
    pairs.write_pairs(folder / "pairs")
    write_choices(folder / "choices", choice_annotations(64, 16, [2], "which"), clips=2)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(write_text_model(tmp_path_factory.mktemp("bert")))


def train(stores, out, model, **settings):
    dataset = "pairs" if "late-fusion" in model or "cfpacr" in model else "choices"
    return train_model(model, stores / dataset, dataset, out, settings=settings, report=False)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("probe", {}),
        ("cfpacr+late-fusion", {}),
        ("lm", {}),
        ("mcr+hga", {"epochs": 3}),
        pytest.param("mcr+hga", {}, marks=pytest.mark.long),
    ],
)
def test_it_learns_with_default_settings(stores, bert, tmp_path, capsys, model, settings):
    result = train(stores, tmp_path, model, **settings, **({"lm": bert} if model == "lm" else {}))
    assert result["accuracy"] >= 90
    assert evaluate(tmp_path, settings={"device": "cpu"})["accuracy"] == result["accuracy"]
    assert "Training goes" not in capsys.readouterr().err
    if model != "probe" and torch.cuda.is_bf16_supported(including_emulation=False):
        assert all(epoch["bfloat16"] for epoch in Run.open(tmp_path).history)


@pytest.mark.parametrize(("kind", "blend"), [("classification", True), ("open", False)])
def test_the_other_tasks_and_the_blend_learn(tmp_path, kind, blend):
    stages = {"appearance": labels.showing, "motion": labels.showing}
    store = labels.write_labelled(tmp_path / "store", labels.labelled_clips(kind), stages)
    settings = {"blend": blend, "epochs": 15, "width": 16, "word_width": 16, "lr": 0.01}
    assert labels.train(store, tmp_path / "run", "hga", **settings)["accuracy"] >= 90


@pytest.mark.parametrize("model", ["lm", "cfpacr+lm"])
def test_texts_never_go_to_cudnn_s_attention(stores, bert, tmp_path, simulated, model):
    train(stores, tmp_path, model, lm=bert, epochs=1, lora=2)
    assert Run.open(tmp_path).history[0]["bfloat16"] and not simulated.shapes["attention"]


def test_a_model_that_would_download_kernels_is_refused(tmp_path):
    weights = locate_text_model(
        Library("lm", {}, may_download=False), str(write_text_model(tmp_path))
    )
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"bert"', '"yoso"'))
    with pytest.raises(UsageError, match="yoso models download code"):
        load_text_model(weights)


def test_a_card_without_bfloat16_trains_in_float32(stores, tmp_path, simulated):
    simulated.machine.capability = (7, 5)
    train(stores, tmp_path, "late-fusion", epochs=1)
    assert "bfloat16" not in Run.open(tmp_path).history[0]


@pytest.mark.parametrize("said", ["ran out of memory", "has no kernels for"])
def test_a_device_that_cannot_do_it_exits_with_1(stores, tmp_path, simulated, said):
    if "memory" in said:
        gc.collect()
        simulated.machine.memory = torch.cuda.memory_allocated() + 10_000
    else:
        simulated.machine.capability = (6, 1)
    with pytest.raises(Error, match=said) as raised:
        train(stores, tmp_path, "late-fusion")
    assert raised.value.exit_status == 1


def test_a_step_never_makes_the_host_wait(stores, tmp_path, simulated):
    """With tables on the device. Only a capture waits, and each run here has one."""
    waits = []
    for size in (8, 2):
        simulated.reset()
        train(stores, tmp_path / str(size), "blind", batch_size=size, epochs=1, blend=False)
        waits.append(simulated.waits.total())
    assert waits[0] == waits[1]


def test_streamed_batches_stay_near_the_device(stores, simulated):
    """Or the host would run ahead, and hold every batch."""
    data = Store.open(stores / "pairs").dataset("pairs")
    inputs = {"image": Input(("image",))}
    questions = data.annotations.split("train")[:9]
    rows = Batches(questions, inputs, data, data.stages, torch.device("cuda:0"))
    batches = list(rows.load(np.split(np.arange(9), 9), True))
    assert [batch["answer"].item() for batch in batches] == [q.answer for q in rows.questions]
    assert sum(n for site, n in simulated.waits.items() if site.startswith("event")) == 5
