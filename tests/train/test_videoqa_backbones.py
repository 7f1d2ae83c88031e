"""Every backbone, alone and behind each method, on generated batches."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.support.videoqa_batches import Generated, network_for
from benchmarks.support.videoqa_plain import Plain
from reelcache.train.loop.steps import Stepper
from reelcache.train.videoqa.layers import padding
from tests.train.choices import BACKBONES, TINY, tiny_network

KINDS = ["nextqa", "causal-vidqa"]
MODELS = [f"{method}{name}" for method in ("", "mcr+", "igv+") for name in BACKBONES]
PER_CANDIDATE = ("text", "text.lengths", "spans", "heads", "valid")


@pytest.fixture(params=["cut", "masked"])
def layout(request, monkeypatch):
    """The CPU's way with padding, in several groups, and the GPU's."""
    monkeypatch.setattr(padding, "_GROUP_OVERHEAD", 4)
    if request.param == "masked":
        monkeypatch.setattr(padding, "CUTTING_DEVICES", frozenset())


def all_losses(network, batch):
    phases = dict.fromkeys(network.phase(epoch) for epoch in range(4))
    return sum(sum(network.losses(batch, phase).values()) for phase in phases)


def settled(model, batch, kind="causal-vidqa"):
    """In evaluation mode, after the running statistics have moved."""
    network = tiny_network(model, batch, kind, dropout_scale=1)
    with torch.no_grad():
        all_losses(network, batch)
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", BACKBONES)
def test_scores_and_gradients_equal_the_plain_model_s(name, kind, layout):
    batch = TINY.batch()
    network = tiny_network(name, batch, kind)
    for training in (False, True):
        found = []
        for scores_of in (network.train(training), Plain(network).scores):
            torch.manual_seed(1)  # for HCRN's subsets
            scores = scores_of(batch)
            loss = functional.cross_entropy(scores, batch["answer"])
            found.append((scores, torch.autograd.grad(loss, list(network.parameters()))))
        (scores, gradients), (expected, expected_gradients) = found
        assert_close(scores, expected, atol=2e-5, rtol=1e-4)
        for gradient, plain in zip(gradients, expected_gradients, strict=True):
            assert (gradient - plain).norm() <= 5e-3 * plain.norm() + 1e-7


@pytest.mark.parametrize(
    ("name", "kind", "published", "unused", "departure"),
    [
        ("hga", "nextqa", 12_689_518, 33_025, -1),  # the last bias
        ("hga", "causal-vidqa", 13_097_682, 33_025, -1 + 300),  # the text projection's bias
        ("b2a", "causal-vidqa", 3_398_289, 65_536, -1 + 300),
        ("hcrn", "causal-vidqa", 12_949_394, 787_968, -2 + 300),  # the bias before a softmax
        ("hme", "nextqa", 11_314_604, 262_400, -1 - 512),  # two biases that add to other biases
    ],
)
def test_sizes_are_those_of_the_reference_models(name, kind, published, unused, departure):
    causal = kind == "causal-vidqa"
    data = Generated(2, clips=8 if causal else 16, frames=16, text=300 if causal else 768)
    batch = data.batch() | ({"tags": torch.zeros(2, 1, 2048)} if causal else {})
    network = network_for(name, batch, kind, {})
    assert sum(p.numel() for p in network.parameters()) == published - unused + departure


@pytest.mark.parametrize("model", MODELS)
def test_every_parameter_receives_a_gradient(model):
    batch = TINY.batch()
    network = tiny_network(model, batch, dropout_scale=1, loss="cross_entropy")
    all_losses(network, batch).backward()
    idle = [n for n, p in network.named_parameters() if p.grad is None or p.grad.norm() < 1e-7]
    assert not idle
    assert all(p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize("name", ["hga", "b2a"])
def test_attention_can_be_frozen_as_in_the_reference(name):
    network = tiny_network(name, TINY.batch(), train_attention=False)
    frozen = {n for n, p in network.named_parameters() if not p.requires_grad}
    assert frozen == {n for n, _ in network.named_parameters() if ".attention." in n} != set()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", [*BACKBONES, "mcr+hga", "igv+b2a"])
def test_a_score_ignores_neighbours_padding_and_order(model, kind, layout):
    batch = TINY.batch()
    network = settled(model, batch, kind)
    scores = network(batch)
    assert scores.std(1).min() > 1e-4

    alone = {name: rows[2:3] for name, rows in batch.items()}
    longest = int(alone["text.lengths"].max())
    alone |= {name: alone[name][:, :, :longest] for name in ("text", "heads")}
    assert_close(network(alone), scores[2:3], atol=1e-5, rtol=1e-4)

    longer = {name: functional.pad(batch[name], (0, 0, 0, 5)) for name in ("text", "heads")}
    past = torch.arange(longer["text"].shape[2]) >= batch["text.lengths"][..., None]
    longer["text"][past] = 9.0
    assert_close(network(batch | longer), scores, atol=1e-5, rtol=1e-4)

    order = [2, 0, 3, 1, 0]  # and one more candidate, which only pads
    shuffled = {name: batch[name][:, order] for name in PER_CANDIDATE}
    shuffled["valid"][:, -1] = False
    assert_close(network(batch | shuffled)[:, :4], scores[:, order[:4]], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model", ["hga", "b2a", "hcrn", "mcr+b2a", "igv+hcrn"])
def test_a_padding_candidate_changes_no_loss(model):
    batch = TINY.batch()
    padded = batch | {name: batch[name][:, [0, 1, 2, 3, 0]] for name in PER_CANDIDATE}
    padded["valid"][:, -1] = False
    network, found = tiny_network(model, batch), []
    for rows in (batch, padded):
        torch.manual_seed(0)
        found.append(network.losses(rows, "visual"))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BACKBONES)
def test_both_ways_with_padding_give_mcr_the_same_losses(name, monkeypatch):
    batch = TINY.batch()
    network, found = tiny_network(f"mcr+{name}", batch), []
    for devices in (frozenset({"cpu"}), frozenset()):
        monkeypatch.setattr(padding, "CUTTING_DEVICES", devices)
        torch.manual_seed(0)
        found.append(all_losses(network, batch))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("clips", "frames"), [(1, 1), (2, 3), (4, 4)])
@pytest.mark.parametrize("name", ["b2a", "hcrn", "hme"])
def test_few_clips_and_frames_are_enough(name, clips, frames):
    batch = replace(TINY, clips=clips, frames=frames).batch()
    network = tiny_network(name, batch, "causal-vidqa").eval()
    assert_close(network(batch), Plain(network).scores(batch), atol=2e-5, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
def test_cuda_scores_as_the_cpu_does_and_trains_without_waiting(model, capsys):
    batch = replace(TINY, clips=2, frames=2, question_words=1, answer_words=1).batch()
    network = settled(model, batch)
    expected = network(batch)
    network, batch = network.cuda(), {name: rows.cuda() for name, rows in batch.items()}
    assert_close(network(batch).cpu(), expected, atol=5e-3, rtol=5e-3)

    stepper = Stepper(network.train().requires_grad_(), network.settings, torch.device("cuda"))
    for phase in dict.fromkeys(network.phase(epoch) for epoch in range(4)):
        for _ in range(6):  # a graph's capture fails if the step synchronises
            stepper.step(batch, phase)
        assert torch.tensor(list(stepper.take_loss_sums(phase).values())).isfinite().all()
    assert "Training goes" not in capsys.readouterr().err
