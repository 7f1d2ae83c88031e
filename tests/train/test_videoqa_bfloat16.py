"""Every backbone and method in bfloat16."""

from dataclasses import replace

import pytest
import torch

from benchmarks.support.videoqa_batches import network_for
from reelcache.train.loop.steps import loss_and_gradients, relative_distance
from reelcache.train.runs.folder import Run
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
QUICKEST = [*BACKBONES, "igv+hga"]  # test_on_cuda.py has mcr+hga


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("model", MODELS)
def test_gradients_are_near_float32_s(model, device):
    batch = replace(TINY, questions=12, clips=3, frames=3).batch()
    settings = SMALL | {"block_width": 64, "dropout_scale": 0}
    network = network_for(model, batch, "choices", settings).to(device)
    batch = {name: rows.to(device) for name, rows in batch.items()}
    phase = network.phase(0)
    loss, gradients = loss_and_gradients(network, batch, phase, bfloat16=False)
    half_loss, half_gradients = loss_and_gradients(network, batch, phase, bfloat16=True)
    assert half_loss == pytest.approx(loss, rel=0.05)
    assert 0 < relative_distance(half_gradients, gradients) < 0.3


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=() if m in QUICKEST else pytest.mark.long) for m in MODELS]
)
def test_it_learns(stores, tmp_path, model, gpu):
    settings = {"lr": 1e-2, "dropout_scale": 0, "clip_norm": 1, "block_width": 32}
    # Under MCR, HME is still at chance after ten epochs on some seeds, in float32 too.
    settings["epochs"] = 20 if model == "mcr+hme" else 10
    result = train(stores[model.endswith("blind")], tmp_path, model, device=gpu, **settings)
    assert result["accuracy"] >= 90
    if torch.cuda.is_bf16_supported(including_emulation=False):
        assert all(epoch["bfloat16"] for epoch in Run.open(tmp_path).history)
