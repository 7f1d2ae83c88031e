"""bfloat16 and graphs: they train as the plain step does, or are dropped with a notice."""

import copy

import pytest
import torch

from reelcache.pipelines.training import evaluate
from reelcache.train.loop import steps
from reelcache.train.pacs.models import CfpacrApart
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
    whole, half = (steps.loss_and_gradients(network, batch, None, half) for half in (False, True))
    assert half[0] == pytest.approx(whole[0], rel=0.02)
    assert 0 < steps.relative_distance(half[1], whole[1]) < 0.15


@pytest.mark.parametrize(("has_units", "width"), [(True, 384), (True, 16), (False, 384)])
def test_a_cpu_uses_its_bfloat16_units_for_large_networks(
    store, tmp_path, monkeypatch, has_units, width
):
    monkeypatch.setattr(steps, "has_bfloat16_units", lambda: has_units)
    train(store, tmp_path, "token-transformer", width=width, epochs=1, batch_size=128)
    [epoch] = Run.open(tmp_path).history
    assert epoch.get("bfloat16") == (True if has_units and width > 16 else None)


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


@pytest.mark.parametrize(
    ("fault", "from_epoch", "said"),
    [
        (_steep, 0, "gradients are"),
        (lambda _: 9, 0, "its loss is"),
        (_raise, 0, "cannot be converted"),
        (_raise, 1, "cannot be converted"),
        (lambda _: float("nan"), 1, "loss is not finite"),
    ],
)
def test_bfloat16_that_fails_is_dropped(
    store, tmp_path, monkeypatch, capsys, gpu, fault, from_epoch, said
):
    spoil_losses(monkeypatch, lambda n, e: fault(n) if is_half(n) and e >= from_epoch else None)
    result = train(store, tmp_path / "half", MODEL, device=gpu, epochs=4)
    notices = capsys.readouterr().err
    assert notices.count("goes on in float32") == 1 and said in notices
    kept = [epoch["bfloat16"] for epoch in Run.open(tmp_path / "half").history]
    assert kept == [from_epoch > 0, False, False, False] and result["accuracy"] == 100


def test_a_failed_check_changes_nothing_of_the_float32_run(store, tmp_path, monkeypatch):
    spoil_losses(monkeypatch, lambda network, _: 9 if is_half(network) else None)
    for precision in ("bfloat16", "float32"):
        train(store, tmp_path / precision, MODEL, precision=precision)
    assert outcome(tmp_path / "bfloat16") == outcome(tmp_path / "float32")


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
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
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
    assert replays and curves[1] == pytest.approx(curves[0], rel=1e-3)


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
