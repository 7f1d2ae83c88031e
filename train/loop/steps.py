"""One optimiser step. It never waits for the device, and drops a speed-up that fails."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from reelcache.features.common.processor import has_bfloat16_units
from reelcache.features.common.progress import notify
from reelcache.train.interface import Batch, Network
from reelcache.train.loop import graphs
from reelcache.train.loop.machine import is_out_of_memory, one_line
from reelcache.train.settings import TrainSettings

# How far from float32's, as a share of it. Sound networks stay under a tenth of each limit, and
# what rounding breaks is out by orders of magnitude.
_LOSS_LIMIT = 0.1
_GRADIENT_LIMIT = 0.5
_HEAVY_OPERATIONS = 1e10


def wants_bfloat16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return has_bfloat16_units()


class _Products(TorchDispatchMode):
    """Counts the operations of matrix products. torch's own counter fails on some networks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.operations += 2 * result.numel() * args[-1].shape[-2]
        return result


def is_heavy(network: Network, batch: Batch, phase: Hashable) -> bool:
    """Whether a step multiplies enough for a CPU to gain more than converting costs."""
    with (products := _Products()):
        trial_step(network, batch, phase, half=False)
    return products.operations >= _HEAVY_OPERATIONS


def stacked_losses(
    network: Network, batch: Batch, phase: Hashable, half: bool
) -> tuple[list[str], Tensor]:
    # Cached casts would outlive a graph's capture.
    with torch.autocast(batch["answer"].device.type, torch.bfloat16, half, cache_enabled=False):
        losses = network.losses(batch, phase)
    return list(losses), torch.stack(list(losses.values())).float()


def bfloat16_fault(network: Network, batch: Batch, phase: Hashable) -> str | None:
    """How a step differs from float32's, if it does. Weights, buffers and seeds stay as they are.

    A GPU draws other random numbers for another type, so what another seed changes is allowed.
    """
    rows = max(8, len(batch["answer"]) // 2)  # float32 takes twice the memory
    batch = {name: tensor[:rows] for name, tensor in batch.items()}
    try:
        loss, gradients = trial_step(network, batch, phase, half=False)
    except RuntimeError:  # it fits, or runs, only in bfloat16; any other fault shows in the step
        return None
    noise = distance(trial_step(network, batch, phase, half=False, seed=1)[1], gradients)
    try:
        half_loss, half_gradients = trial_step(network, batch, phase, half=True)
    except Exception as error:
        return one_line(error)
    if not abs(half_loss - loss) <= (_LOSS_LIMIT + noise) * max(1, abs(loss)):
        return f"its loss is {half_loss:.3g}, and float32's {loss:.3g}"
    if not (off := distance(half_gradients, gradients)) <= _GRADIENT_LIMIT + 2 * noise:
        return f"its gradients are {off:.0%} off float32's"
    return None


def trial_step(
    network: Network, batch: Batch, phase: Hashable, half: bool, seed: int = 0
) -> tuple[float, list[Tensor]]:
    """The loss and its gradients, without dropout, and leaving no trace."""
    device = batch["answer"].device
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    dropouts = [m for m in network.modules() if isinstance(m, nn.Dropout) and m.training]
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            for dropout in dropouts:
                dropout.eval()
            loss = stacked_losses(network, batch, phase, half)[1].sum()
            loss.backward()
        return loss.item(), [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    finally:
        network.zero_grad()
        for dropout in dropouts:
            dropout.train()
        for buffer, before in buffers:
            buffer.copy_(before)


def distance(gradients: list[Tensor], reference: list[Tensor]) -> float:
    """As a share of the reference's length."""
    apart = torch.stack([torch.dist(a, b) for a, b in zip(gradients, reference, strict=True)])
    return float(apart.norm() / nn.utils.get_total_norm(reference).clamp(min=1e-6))


class Stepper:
    def __init__(self, network: Network, settings: TrainSettings, device: torch.device) -> None:
        self._network, self._clip_norm = network, settings.clip_norm
        self.half = wants_bfloat16(settings.precision, device)
        self._only_if_heavy = settings.precision == "auto" and device.type == "cpu"
        self.checked: set[Hashable] = set()  # the phases in which bfloat16 agreed with float32
        may_capture = settings.cuda_graphs and network.capturable
        recorder = graphs.recorder_for(device) if may_capture else None
        self.graphs = graphs.Graphs(recorder) if recorder else None
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._rate = torch.full((), settings.lr, device=device)  # a graph would freeze a number
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        self.optimizer = adam(weights, self._rate, weight_decay=settings.weight_decay, fused=True)
        self._sums: dict[Hashable, tuple[list[str], Tensor]] = {}  # by phase: names, and sums

    def set_rate(self, rate: float) -> None:
        self._rate.fill_(rate)

    def step(self, parts: Batch, phase: Hashable, gather: Callable[[Batch], Batch] = dict) -> None:
        """Train on the batch `gather(parts)`. A graph holds the gathering too."""
        if self.half and phase not in self.checked:
            self.checked.add(phase)
            if self._only_if_heavy and not is_heavy(self._network, gather(parts), phase):
                self.half = False
            elif fault := bfloat16_fault(self._network, gather(parts), phase):
                self.drop_half(fault)
        try:
            self._launch(parts, phase, gather)
        except Exception as error:
            if not self.half or is_out_of_memory(error):
                raise
            self.drop_half(one_line(error))
            self._launch(parts, phase, gather)

    def drop_half(self, fault: str) -> None:
        notify(f"Training goes on in float32: bfloat16 failed ({fault}).")
        self.half = False

    def take_loss_sums(self, phase: Hashable) -> dict[str, float]:
        """Each loss summed since the last call. This waits for the device."""
        names, sums = self._sums[phase]
        values = sums.tolist()
        sums.zero_()
        return dict(zip(names, values, strict=True))

    def _launch(self, parts: Batch, phase: Hashable, gather: Callable[[Batch], Batch]) -> None:
        work = partial(self._update, phase=phase, gather=gather)
        if self.graphs:
            self.graphs.run(work, parts, (phase, gather, self.half))
        else:
            work(parts)

    def _update(self, parts: Batch, phase: Hashable, gather: Callable[[Batch], Batch]) -> None:
        for group in self.optimizer.param_groups:  # torch wants it in a capture, and warns outside
            group["capturable"] = bool(self.graphs and self.graphs.is_capturing)
        try:
            names, losses = stacked_losses(self._network, gather(parts), phase, self.half)
            losses.sum().backward()
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(self._network.parameters(), self._clip_norm)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        if phase not in self._sums:
            self._sums[phase] = names, torch.zeros_like(losses)
        self._sums[phase][1].add_(losses.detach())
