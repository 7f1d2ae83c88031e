"""One optimiser step, which never waits for the device, and the check of bfloat16 before it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from reelcache.features.common.processor import has_bfloat16_units
from reelcache.train.interface import Batch, Network
from reelcache.train.loop.graphs import Graphs
from reelcache.train.settings import TrainSettings

# How far from float32's, as a share of it. What rounding breaks is out by orders of magnitude.
_LOSS_LIMIT = 0.1
_GRADIENT_LIMIT = 0.5
_MIN_WEIGHTS_ON_CPU = 2_000_000  # with fewer, converting costs about what bfloat16 saves


def wants_bfloat16(precision: str, network: Network, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    weights = sum(weight.numel() for weight in network.parameters())
    return has_bfloat16_units() and weights >= _MIN_WEIGHTS_ON_CPU


def stacked_losses(
    network: Network, batch: Batch, phase: Hashable, bfloat16: bool
) -> tuple[list[str], Tensor]:
    # Cached casts would outlive a graph's capture.
    with torch.autocast(batch["answer"].device.type, torch.bfloat16, bfloat16, cache_enabled=False):
        losses = network.losses(batch, phase)
    return list(losses), torch.stack(list(losses.values())).float()


def bfloat16_fault(network: Network, batch: Batch, phase: Hashable) -> str | None:
    """How a step differs from float32's, if it does. Weights, buffers and seeds stay the same."""
    rows = max(2, len(batch["answer"]) // 2)  # float32 takes twice the memory
    batch = {name: tensor[:rows] for name, tensor in batch.items()}
    modes = {module: module.training for module in network.modules()}
    # Without dropout, whose masks on a GPU depend on the type. cuDNN's recurrent layers give
    # gradients only in training mode.
    for module in modes:
        module.training = isinstance(module, nn.RNNBase)
    try:
        loss, gradients = loss_and_gradients(network, batch, phase, bfloat16=False)
        half_loss, half_gradients = loss_and_gradients(network, batch, phase, bfloat16=True)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not abs(half_loss - loss) <= _LOSS_LIMIT * max(1, abs(loss)):
        return f"its loss is {half_loss:.3g}, and float32's {loss:.3g}"
    if not (off := relative_distance(half_gradients, gradients)) <= _GRADIENT_LIMIT:
        return f"its gradients are {off:.0%} off float32's"
    return None


def loss_and_gradients(
    network: Network, batch: Batch, phase: Hashable, bfloat16: bool
) -> tuple[float, Sequence[Tensor]]:
    """Every call draws the same random numbers."""
    device = batch["answer"].device
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        loss = stacked_losses(network, batch, phase, bfloat16)[1].sum()
        return loss.item(), torch.autograd.grad(loss, weights, materialize_grads=True)


def relative_distance(gradients: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    apart = torch.stack([torch.dist(a, b) for a, b in zip(gradients, reference, strict=True)])
    return float(apart.norm() / nn.utils.get_total_norm(reference).clamp(min=1e-6))


class Stepper:
    def __init__(self, network: Network, settings: TrainSettings, device: torch.device) -> None:
        self._network, self._clip_norm = network, settings.clip_norm
        self.bfloat16 = wants_bfloat16(settings.precision, network, device)
        may_capture = device.type == "cuda" and settings.cuda_graphs and network.capturable
        self.graphs = Graphs(device) if may_capture else None
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._rate = torch.full((), settings.lr, device=device)  # a graph would freeze a number
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        self.optimizer = adam(weights, self._rate, weight_decay=settings.weight_decay, fused=True)
        self._sums: dict[Hashable, tuple[list[str], Tensor]] = {}  # by phase: names, and sums

    def set_rate(self, rate: float) -> None:
        self._rate.fill_(rate)

    def step(self, parts: Batch, phase: Hashable, gather: Callable[[Batch], Batch] = dict) -> None:
        """Train on the batch `gather(parts)`. A graph holds the gathering too."""
        work = partial(self._update, phase=phase, gather=gather)
        if self.graphs:
            self.graphs.run(work, parts, (phase, gather))
        else:
            work(parts)

    def take_loss_sums(self, phase: Hashable) -> dict[str, float]:
        """Each loss summed since the last call. This waits for the device."""
        names, sums = self._sums[phase]
        values = sums.tolist()
        sums.zero_()
        return dict(zip(names, values, strict=True))

    def _update(self, parts: Batch, phase: Hashable, gather: Callable[[Batch], Batch]) -> None:
        for group in self.optimizer.param_groups:  # torch wants it in a capture, and warns outside
            group["capturable"] = bool(self.graphs) and torch.cuda.is_current_stream_capturing()
        try:
            names, losses = stacked_losses(self._network, gather(parts), phase, self.bfloat16)
            losses.sum().backward()
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(self._network.parameters(), self._clip_norm)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        if phase not in self._sums:
            self._sums[phase] = names, torch.zeros_like(losses)
        self._sums[phase][1].add_(losses.detach())
