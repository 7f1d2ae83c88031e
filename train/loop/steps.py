"""One optimiser step, eager or replayed from a CUDA graph. It never waits for the device."""

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Network
from reelcache.train.loop.optimizer import Optimizer
from reelcache.train.settings import TrainSettings

_WARM_UP_STEPS = 3  # of each shape, so that lazy state exists before a capture


class Stepper:
    def __init__(self, network: Network, settings: TrainSettings, device: torch.device) -> None:
        self._network = network
        self._device = device
        self._half = (
            device.type == "cuda"
            and settings.precision == "auto"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self.optimizer = Optimizer(network.named_parameters(), settings)
        self._sums: dict[Hashable, tuple[list[str], Tensor]] = {}  # by phase: names, and sums

    def step(self, batch: Batch, phase: Hashable) -> None:
        with torch.autocast(self._device.type, torch.bfloat16, self._half, cache_enabled=False):
            losses = self._network.losses(batch, phase)
        stacked = torch.stack(list(losses.values()))
        stacked.sum().backward()
        self.optimizer.step()
        if phase not in self._sums:
            self._sums[phase] = list(losses), torch.zeros_like(stacked, dtype=torch.float32)
        self._sums[phase][1].add_(stacked.detach())

    def take_loss_sums(self, phase: Hashable) -> dict[str, float]:
        """Each loss summed since the last call. This waits for the device."""
        names, sums = self._sums[phase]
        values = sums.tolist()
        sums.zero_()
        return dict(zip(names, values, strict=True))


class GraphStepper(Stepper):
    """Launches a whole step at once. There is one graph for each phase and batch shape."""

    def __init__(self, network: Network, settings: TrainSettings, device: torch.device) -> None:
        super().__init__(network, settings, device)
        self._stream = torch.cuda.Stream(device)
        # Graphs may share memory in any order: what outlives a step was allocated before them.
        self._pool = torch.cuda.graph_pool_handle()
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch]] = {}

    def step(self, batch: Batch, phase: Hashable) -> None:
        key = (phase, *(tensor.shape for tensor in batch.values()))
        self._seen[key] += 1
        if self._seen[key] <= _WARM_UP_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                super().step(batch, phase)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if key not in self._graphs:
            self._graphs[key] = self._capture(batch, phase)
        graph, inputs = self._graphs[key]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()

    def _capture(self, batch: Batch, phase: Hashable) -> tuple[torch.cuda.CUDAGraph, Batch]:
        graph = torch.cuda.CUDAGraph()
        inputs = {name: tensor.clone() for name, tensor in batch.items()}
        try:
            # "thread_local" lets the prefetching threads pin memory meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                super().step(inputs, phase)
        except RuntimeError as error:
            raise UsageError(
                f"This step cannot be captured as a CUDA graph ({str(error).splitlines()[0]}). "
                "Run the command again with --set cuda_graphs=false; it resumes."
            ) from error
        return graph, inputs


def make_stepper(network: Network, settings: TrainSettings, device: torch.device) -> Stepper:
    graphs = device.type == "cuda" and settings.cuda_graphs and network.capturable
    return (GraphStepper if graphs else Stepper)(network, settings, device)
