"""What an extractor's `load` gets: it puts networks on the device, set up to suit it."""

from dataclasses import dataclass, field

import torch
from torch import nn

from reelcache.extract.engine.device import Transfers, habits_of
from reelcache.extract.engine.runner import Outputs, Runner
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.engine.speedups import FUSING, HALVES, FastNetwork

__all__ = ["Outputs", "Runner", "Runtime"]

_LEAST_SIMILARITY = 0.999  # the cosine between a speed-up's output and plain float32's
_SMALLEST_WORTH_BFLOAT16 = 5_000_000  # weights
_ROWS_WORTH_BFLOAT16 = 32  # about as many as repay the check


@dataclass
class Runtime:
    """Where and how one stage's networks run."""

    stage: str
    device: torch.device
    settings: EngineSettings = field(default_factory=EngineSettings)
    own_code: bool = True  # one's own network may write into its input, so it gets a copy
    runners: list[Runner] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.habits, self.transfers = habits_of(self.device), Transfers(self.device)

    def place(
        self,
        network: nn.Module,
        batch_sizes: tuple[int, int] = (8, 128),
        fixed_shape: bool = False,
    ) -> Runner:
        """Put `network` on the device. `batch_sizes` are its defaults on a CPU and on a GPU.

        The network takes one batch and returns a tensor or named tensors, the batch axis first.
        With `fixed_shape`, it is worth compiling.
        """
        habits, settings = self.habits, self.settings
        network = network.eval().requires_grad_(False).to(self.device)
        convolutions = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
        is_grouped_3d = any(isinstance(m, nn.Conv3d) and m.groups > 1 for m in convolutions)
        stays_plain = habits.plain_grouped_3d and is_grouped_3d
        precision, rows_first, similarity = settings.precision, 0, _LEAST_SIMILARITY
        if precision == "auto":
            precision = "float32" if stays_plain else habits.precision
            if precision == "bfloat16":  # unasked, only where it pays, and with a margin
                precision = precision if _size(network) >= _SMALLEST_WORTH_BFLOAT16 else "float32"
                rows_first, similarity = _ROWS_WORTH_BFLOAT16, (1 + similarity) / 2
        speedups = {precision: rows_first} if precision in HALVES else {}
        compile_after = settings.compile_after
        # Fused kernels beat the compiler on a network that is mostly convolutions.
        if compile_after is None and fixed_shape and 2 * _size(*convolutions) < _size(network):
            compile_after = habits.compile_after
        runner = Runner(
            FastNetwork(
                self.stage, network, self.device, habits.kernels, not stays_plain, similarity
            ),
            self.transfers,
            speedups=speedups | ({FUSING: 0} if convolutions else {}),
            compile_after=compile_after,
            batch_size=settings.batch_size or batch_sizes[habits.large_batches],
            copies_input=self.own_code,
        )
        self.runners.append(runner)
        return runner


def _size(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())
