"""Every backbone and method as a GPU trains it: in bfloat16, with its padding masked."""

from dataclasses import replace

import pytest
import torch

from benchmarks.support.videoqa_batches import network_for
from reelcache.train.loop.steps import distance, trial_step
from reelcache.train.runs.folder import Run
from reelcache.train.videoqa.layers import padding
from tests.train.choices import (
    BACKBONES,
    SMALL,
    STAGES,
    TINY,
    choice_annotations,
    train,
    write_choices,
)

MODELS = [f"{method}{name}" for method in ("", "mcr+", "igv+") for name in BACKBONES]
QUICKEST = [*BACKBONES, "mcr+hga", "igv+hga"]
CASES = [
    *(pytest.param(m, "cpu", marks=() if m in QUICKEST else pytest.mark.long) for m in MODELS),
    *(pytest.param(model, "cuda", marks=pytest.mark.cuda) for model in MODELS),
]


@pytest.fixture(autouse=True)
def _padding_stays(monkeypatch):
    monkeypatch.setattr(padding, "CUTTING_DEVICES", frozenset())


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """In the first, only the video shows the answer. In the second, the text gives it away."""
    seen = choice_annotations(32, 16, [2], "which")
    told = {
        id: question._replace(answer=question.choices.index("red"))
        for id, question in seen.questions.items()
    }
    return [
        write_choices(tmp_path_factory.mktemp("half"), annotations, (*STAGES, "parses"), clips=2)
        for annotations in (seen, replace(seen, questions=told))
    ]


@pytest.mark.parametrize(
    ("device", "cutting"),
    [("cpu", set()), ("cpu", {"cpu"}), pytest.param("cuda", set(), marks=pytest.mark.cuda)],
    ids=["as a gpu", "cpu", "cuda"],
)
@pytest.mark.parametrize("model", MODELS)
def test_gradients_are_near_float32_s(monkeypatch, model, device, cutting):
    monkeypatch.setattr(padding, "CUTTING_DEVICES", cutting)
    batch = replace(TINY, questions=12, clips=3, frames=3).batch()
    network = network_for(model, batch, "choices", SMALL | {"block_width": 64}).to(device)
    batch = {name: rows.to(device) for name, rows in batch.items()}
    phase = network.phase(0)
    loss, gradients = trial_step(network, batch, phase, half=False)
    half_loss, half_gradients = trial_step(network, batch, phase, half=True)
    assert half_loss == pytest.approx(loss, rel=0.05)
    assert 0 < distance(half_gradients, gradients) < 0.3


@pytest.mark.parametrize(("model", "device"), CASES)
def test_it_learns(stores, tmp_path, model, device):
    settings = {"epochs": 10, "lr": 1e-2, "dropout_scale": 0, "clip_norm": 1, "block_width": 32}
    settings |= {"device": device} | ({"precision": "bfloat16"} if device == "cpu" else {})
    result = train(stores[model.endswith("blind")], tmp_path, model, **settings)
    assert result["accuracy"] >= 90
    if device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False):
        assert all(epoch["bfloat16"] for epoch in Run.open(tmp_path).history)
