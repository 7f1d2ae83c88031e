"""bfloat16 and graphs: they train as the plain step does, or are dropped with a notice."""

import copy

import pytest
import torch

from reelcache.pipelines.training import evaluate
from reelcache.train.loop import graphs, steps
from reelcache.train.pacs.networks import CfpacrApart
from reelcache.train.runs.folder import Run
from tests.train.pairs import built, outcome, stopped_after, train, write_pairs

MODEL = "cfpacr+late-fusion"
BACKBONES = [
    ("late-fusion", {}),
    ("late-fusion", {"head": "paper"}),
    ("audioclip", {}),
    ("token-transformer", {}),
]
MODELS = [("clip", {}), *BACKBONES, *((f"cfpacr+{name}", values) for name, values in BACKBONES)]
MODELS += [(MODEL, {"form": "paper"})]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("store"))


def spoil_losses(monkeypatch, spoil):
    """`spoil(network, epoch)` gives a further loss, or None. An epoch becomes a phase."""
    losses = CfpacrApart.losses

    def spoiled(network, batch, epoch):
        found, more = losses(network, batch, None), spoil(network, epoch)
        return found if more is None else found | {"visual": found["visual"] + more}

    monkeypatch.setattr(CfpacrApart, "phase", lambda _, epoch: epoch)
    monkeypatch.setattr(CfpacrApart, "losses", spoiled)


def is_half(network):
    return torch.is_autocast_enabled(next(network.parameters()).device.type)


@pytest.mark.parametrize(("name", "values"), MODELS)
def test_every_model_learns_with_every_speed_up(store, tmp_path, capsys, gpu, name, values):
    values = {"lr": 0.05 if "clip" in name else 0.02} | values
    if "head" in values:  # in any precision it takes thousands of steps to use the question
        values |= {"task": "material", "lr": 1e-3}
    result = train(store, tmp_path, name, **values, device=gpu, epochs=8, holdout=0)
    assert result["accuracy"] == evaluate(tmp_path, settings={"device": "cpu"})["accuracy"] == 100
    assert all(epoch["bfloat16"] for epoch in Run.open(tmp_path).history)
    assert "Training goes" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "values"), MODELS)
def test_gradients_in_bfloat16_are_near_float32_s(store, gpu, name, values):
    network, questions, batch_of = built(store, name, {**values, "dropout": 0})
    batch = {name: tensor.to(gpu) for name, tensor in batch_of(questions).items()}
    network.to(gpu)
    whole, half = (steps.trial_step(network, batch, None, half) for half in (False, True))
    assert half[0] == pytest.approx(whole[0], rel=0.02)
    assert 0 < steps.distance(half[1], whole[1]) < 0.15


@pytest.mark.parametrize(("has_units", "least"), [(True, 1), (True, 1e10), (False, 1)])
def test_a_cpu_uses_its_bfloat16_units_for_heavy_steps(
    store, tmp_path, monkeypatch, capsys, has_units, least
):
    monkeypatch.setattr(steps, "has_bfloat16_units", lambda: has_units)
    monkeypatch.setattr(steps, "_HEAVY_OPERATIONS", least)
    train(store, tmp_path, MODEL, device="cpu", epochs=2)
    used = [epoch.get("bfloat16", False) for epoch in Run.open(tmp_path).history]
    assert used == [has_units and least == 1] * 2
    assert "Training goes" not in capsys.readouterr().err


def test_the_check_leaves_no_trace(store):
    network, questions, batch_of = built(store, MODEL, {"head": "paper"})  # it has batch norm
    before, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert steps.bfloat16_fault(network, batch_of(questions), None) is None
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in network.modules())
    assert all(weight.grad is None for weight in network.parameters())


def _raise(network):
    raise RuntimeError("value cannot be converted to type at::BFloat16")


def _steep(network):
    weight = network.visual.scorer.head.out.weight
    return 1e3 * (weight - weight.detach()).sum()


@pytest.mark.parametrize("from_epoch", [0, 1])
@pytest.mark.parametrize(
    ("fault", "said"),
    [(_raise, "cannot be converted"), (_steep, "gradients are"), (lambda _: 9, "its loss is")],
)
def test_bfloat16_that_differs_is_dropped(
    store, tmp_path, monkeypatch, capsys, gpu, fault, said, from_epoch
):
    spoil_losses(monkeypatch, lambda n, e: fault(n) if is_half(n) and e >= from_epoch else None)
    train(store, tmp_path / "half", MODEL, device=gpu, epochs=3)
    notices = capsys.readouterr().err
    assert notices.count("goes on in float32") == 1 and said in notices
    kept = [epoch["bfloat16"] for epoch in Run.open(tmp_path / "half").history]
    assert kept == [from_epoch > 0, False, False]
    if from_epoch == 0:
        train(store, tmp_path / "whole", MODEL, device=gpu, precision="float32", epochs=3)
        assert outcome(tmp_path / "half") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("fault", [_raise, lambda _: float("nan")])
def test_bfloat16_that_fails_after_its_check_is_dropped(store, tmp_path, monkeypatch, fault):
    steps = iter(range(8))  # the second epoch's check passes, and one of its steps
    spoil_losses(monkeypatch, lambda n, _: is_half(n) and next(steps, 9) == 9 and fault(n))
    assert train(store, tmp_path, MODEL, precision="bfloat16", epochs=8)["accuracy"] == 100
    assert [epoch["bfloat16"] for epoch in Run.open(tmp_path).history][:3] == [True, False, False]


@pytest.mark.parametrize("dropped", [False, True])
def test_a_bfloat16_run_resumes_to_the_same_bits(store, tmp_path, monkeypatch, dropped):
    spoil_losses(monkeypatch, lambda n, epoch: 9 if dropped and epoch == 0 and is_half(n) else None)
    settings = {"model": MODEL, "precision": "bfloat16", "head": "paper", "epochs": 2}
    train(store, tmp_path / "unbroken", **settings)
    with stopped_after(5):
        train(store, tmp_path / "resumed", **settings)
    assert len(Run.open(tmp_path / "resumed").history) == 1
    train(store, tmp_path / "resumed", **settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize("model", ["late-fusion", "audioclip", "token-transformer"])
def test_graph_steps_equal_plain_steps(store, tmp_path, monkeypatch, gpu, model, memory_gb):
    captures, capture = [], graphs.CudaRecorder.capture
    monkeypatch.setattr(
        graphs.CudaRecorder,
        "capture",
        lambda *given: captures.append(capture(*given)) or captures[-1],
    )
    settings = {
        "device": gpu,
        "precision": "float32",
        "dropout": 0,
        "epochs": 4,
        "memory_gb": memory_gb,
    }
    settings |= {"lr": 3e-3, "warmup": 0.3, "anneal": True, "clip_norm": 1}
    curves = []
    for wanted in (False, True):
        train(store, tmp_path / str(wanted), f"cfpacr+{model}", cuda_graphs=wanted, **settings)
        curves.append([epoch["loss"] for epoch in Run.open(tmp_path / str(wanted)).history])
    assert captures and curves[1] == pytest.approx(curves[0], rel=1e-3)


@pytest.mark.parametrize("from_epoch", [0, 2])
def test_a_step_that_cannot_be_captured_runs_plainly(
    store, tmp_path, monkeypatch, capsys, gpu, from_epoch
):
    def read_a_value(network, epoch):
        return 0 * next(network.parameters()).sum().item() if epoch >= from_epoch else None

    spoil_losses(monkeypatch, read_a_value)
    assert train(store, tmp_path / "tried", MODEL, device=gpu, epochs=8)["accuracy"] == 100
    notices = capsys.readouterr().err
    assert notices.count("without CUDA graphs") == 1 and "float32" not in notices


@pytest.mark.cuda
def test_training_goes_on_after_cuda_itself_rejects_a_capture(store, tmp_path, monkeypatch, capsys):
    spoil_losses(monkeypatch, lambda *_: torch.cuda.current_stream().query() and None)
    assert train(store, tmp_path, MODEL, device="cuda", epochs=8)["accuracy"] == 100
    assert "without CUDA graphs" in capsys.readouterr().err
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
