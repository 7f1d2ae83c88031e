"""One optimiser step. It never waits for the device, and drops a speed-up that fails."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from reelcache.features.common.progress import notify
from reelcache.train.interface import Batch, Network
from reelcache.train.loop import graphs, precision
from reelcache.train.loop.machine import is_out_of_memory, one_line
from reelcache.train.settings import TrainSettings


class Stepper:
    def __init__(self, network: Network, settings: TrainSettings, device: torch.device) -> None:
        self._network, self._clip_norm = network, settings.clip_norm
        self.half = precision.wants_bfloat16(settings.precision, device)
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
            if self._only_if_heavy and not precision.is_heavy(self._network, gather(parts), phase):
                self.half = False
            elif fault := precision.bfloat16_fault(self._network, gather(parts), phase):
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
            names, losses = precision.stacked_losses(self._network, gather(parts), phase, self.half)
            losses.sum().backward()
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(self._network.parameters(), self._clip_norm)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        if phase not in self._sums:
            self._sums[phase] = names, torch.zeros_like(losses)
        self._sums[phase][1].add_(losses.detach())
