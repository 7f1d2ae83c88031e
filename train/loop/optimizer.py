"""Adam and AdamW on torch's fused kernel.

`torch.optim.Adam` gives the same numbers, but imports the compiler, which takes seconds, and
its bookkeeping is a twentieth of a small model's step.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from reelcache.train.settings import TrainSettings


class Optimizer:
    def __init__(
        self, weights: Iterable[tuple[str, nn.Parameter]], settings: TrainSettings
    ) -> None:
        self._settings = settings
        self._weights = {name: weight for name, weight in weights if weight.requires_grad}
        device = next(iter(self._weights.values())).device
        self._rate = torch.tensor(settings.lr, device=device)  # a CUDA graph would freeze a number
        self._state = {
            name: {
                "mean": torch.zeros_like(weight),
                "square": torch.zeros_like(weight),
                "steps": torch.zeros((), device=device),
            }
            for name, weight in self._weights.items()
        }

    def set_rate(self, rate: float) -> None:
        self._rate.fill_(rate)

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights that have a gradient, and drop the gradients."""
        reached = {name: w.grad for name, w in self._weights.items() if w.grad is not None}
        weights: list[Tensor] = [self._weights[name] for name in reached]
        if self._settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(weights, self._settings.clip_norm)
        adam(
            weights,
            list(reached.values()),
            [self._state[name]["mean"] for name in reached],
            [self._state[name]["square"] for name in reached],
            [],
            [self._state[name]["steps"] for name in reached],
            fused=True,
            decoupled_weight_decay=self._settings.optimizer == "adamw",
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{part}": tensor
            for name, parts in self._state.items()
            for part, tensor in parts.items()
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
