"""A training step (forward, backward, Adam) of each backbone, and of MCR, at the papers' widths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Comparison, compare
from benchmarks.support.videoqa_batches import Generated, network_for
from benchmarks.support.videoqa_plain import Plain
from reelcache.features.annotations import Kind
from reelcache.train.interface import Batch
from reelcache.train.loop.steps import Stepper
from reelcache.train.videoqa.methods.common import draw_partners
from reelcache.train.videoqa.methods.mcr import objects_of


class Case(NamedTuple):
    model: str
    kind: Kind
    data: Generated


# The frame-level models take smaller batches than published, to keep the whole run short.
CASES = [
    Case("hga", "nextqa", Generated(clips=16)),
    Case("mcr+hga", "nextqa", Generated(objects=10)),
    Case("b2a", "causal-vidqa", Generated(questions=32, frames=16, parses=True)),
    Case("hcrn", "causal-vidqa", Generated(questions=8, frames=16)),
    Case("hcrn", "nextqa", Generated(questions=4, frames=16)),
    Case("hme", "nextqa", Generated(clips=16)),
    Case("blind", "nextqa", Generated()),
]
_SMALL = {"width": 16, "word_width": 16, "block_chunks": 2, "block_width": 8}
_CUDA_WARM_UP_STEPS = 5  # enough for the graph to be captured


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    for model, kind, data in CASES:
        if quick:
            data = replace(data, questions=4, clips=5, appearance=32, motion=32, text=32)
            data = replace(data, frames=min(data.frames, 5))
        elif device != "cpu":
            data = replace(data, questions=64 if kind == "nextqa" else 128)
        yield _compare(Case(model, kind, data), torch.device(device), _SMALL if quick else {})


def _compare(case: Case, device: torch.device, settings: dict[str, Any]) -> Comparison:
    batch = case.data.batch()
    settings = settings | {"k2": 0}  # MCR's visual module, which the rival has too
    network = network_for(case.model, batch, case.kind, settings).to(device)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    plain, phase = Plain(network), network.phase(0)
    plain_loss = _plain_mcr_loss if phase else _plain_loss
    optimizer = torch.optim.Adam(network.parameters(), network.settings.lr, fused=True)
    stepper = Stepper(network, network.settings, device)

    def plain_step() -> None:
        optimizer.zero_grad()
        plain_loss(plain, batch).backward()
        if network.settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(network.parameters(), network.settings.clip_norm)
        optimizer.step()

    def without_dropout(loss: Callable[[Batch], Any]) -> Any:
        network.eval()
        torch.manual_seed(0)
        with torch.no_grad():
            found = loss({name: tensor[:4] for name, tensor in batch.items()})
        network.train()
        return found

    def agree(*_: None) -> None:
        """Both sides train one set of weights, on which they must keep giving the same loss."""
        expected = without_dropout(lambda rows: plain_loss(plain, rows))
        found = without_dropout(lambda rows: sum(network.losses(rows, phase).values()))
        torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)

    if device.type == "cuda":
        plain_step()  # cuDNN may move the shared weights, which must not follow the capture
    for _ in range(_CUDA_WARM_UP_STEPS if device.type == "cuda" else 1):
        stepper.step(batch, phase)
    work = f"Training step, `{case.model}` as for {case.kind}, batch {case.data.questions}"
    baseline = ("four plain passes" if phase else "plain model") + " with fused Adam"
    return compare(work, baseline, plain_step, lambda: stepper.step(batch, phase), agree)


def _plain_loss(plain: Plain, batch: Batch) -> Tensor:
    scores = plain.scores(batch)
    margins = functional.multi_margin_loss(scores, batch["answer"], reduction="sum") * len(scores.T)
    summed = plain.network.settings.loss == "summed_hinge"
    return margins if summed else margins / (scores.numel() - len(scores))


def _plain_mcr_loss(plain: Plain, batch: Batch) -> Tensor:
    """Eq. 10 and 11 by four whole passes. The object encoder is the product's own."""
    network, answer, objects = plain.network, batch["answer"], objects_of(batch)
    asked = plain.question(batch)
    rnn = network.backbone.text.layers[0].rnn
    _, question = plain.read(rnn, plain.drop(asked.vectors, 0.3), asked.lengths)
    causal = network.visual(objects, question).chosen[..., None] * objects.mask
    others = objects.mask.float() - causal
    has_others = others.sum((1, 2)) > 0
    partner, found = draw_partners(batch["media"], has_others)

    def scores(weights: Tensor, features: Tensor) -> Tensor:
        mean = (weights[..., None] * features).sum(1) / weights.sum(1).clamp(min=1)[..., None]
        appearance, motion = mean.chunk(2, -1)
        return plain.scores({**batch, "appearance": appearance[:, :, None], "motion": motion})

    original = plain.scores(batch)
    errors = scores(others, objects.features) - original.detach().mean(1, keepdim=True)
    mixed = scores(
        torch.cat([causal, others.detach()[partner] * found[:, None, None]], 1),
        torch.cat([objects.features, objects.features[partner]], 1),
    )
    passes = original, scores(causal, objects.features), mixed
    neutrality = errors.square().mean(1) @ has_others.float() / has_others.sum().clamp(min=1)
    return sum((functional.cross_entropy(logits, answer) for logits in passes), neutrality)
