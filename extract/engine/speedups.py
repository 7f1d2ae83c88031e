"""Ways to run a network faster. Each can be switched off, and stays on only while it is right."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn

from reelcache.extract.engine.device import Kernels
from reelcache.extract.engine.fusion import FusedConvolution, fused_parts
from reelcache.features.common.progress import notify

Tensors: TypeAlias = dict[str, Tensor]

FUSING, COMPILING = "fusing convolutions", "compiling"
HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}

_EARLY_LAYERS = 5  # the stem and the first block
_MULTIPLYING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, FusedConvolution)


class FastNetwork:
    """A network with some of fusing, one half precision and compiling switched on."""

    def __init__(
        self,
        stage: str,
        network: nn.Module,
        device: torch.device,
        kernels: Kernels,
        channels_last: bool,
        least_similarity: float,
    ) -> None:
        self.stage, self.network, self.device = stage, network, device
        self._least_similarity = least_similarity
        self.speedups: Sequence[str] = ()
        self._fusing = (kernels, channels_last)
        self._fused: dict[nn.Module, fx.GraphModule] | None = None
        self._float32: dict[Tensor, Tensor] = {}  # the values of weights that are halved now
        self._forward: Callable[[Tensor], Any] = network

    @property
    def precision(self) -> str:
        return next((name for name in self.speedups if name in HALVES), "float32")

    def __call__(self, batch: Tensor) -> Tensors:
        """A lone tensor is named "features"."""
        half = HALVES.get(self.precision)
        with torch.autocast(self.device.type, half, enabled=half is not None):
            outputs = self._forward(batch)
        return {"features": outputs} if isinstance(outputs, Tensor) else dict(outputs)

    @torch.inference_mode(False)
    def use(self, speedups: Sequence[str]) -> None:
        self.speedups = speedups
        for weight, values in self._float32.items():
            weight.data = values
        self._float32 = {}
        if FUSING in speedups and self._fused is None:
            self._fused = fused_parts(self.network, *self._fusing)
        # The parts themselves stay, since their parents may read their attributes.
        for part, fused in (self._fused or {}).items():
            vars(part).pop("forward", None)
            if FUSING in speedups:
                part.forward = fused.forward
        if half := HALVES.get(self.precision):  # autocast alone would convert them at every call
            for weight in _weights_to_halve([self.network, *(self._fused or {}).values()], half):
                self._float32[weight], weight.data = weight.data, weight.data.to(half)
        self._forward = torch.compile(self.network) if COMPILING in speedups else self.network

    def admit(
        self, wanted: Sequence[str], run: Callable[[], list[Tensors]], proven: Sequence[str] = ()
    ) -> list[Tensors]:
        """Use `proven`, and those of `wanted` that leave the result of `run` alone.

        Returns that result. An error that `run` raises without any changes nothing.
        """
        before = self.speedups
        self.use(())
        try:
            plain = run()
        except BaseException:
            self.use(before)
            raise
        if not all(map(is_finite, plain)):  # nothing can be compared with that
            self.use(before)
        elif fault_of_all := self._fault(every := [*proven, *wanted], run, plain):
            kept = list(proven)
            for speedup in wanted:
                tried = [*kept, speedup]
                if fault := fault_of_all if tried == every else self._fault(tried, run, plain):
                    notify(f"{self.stage}: {speedup} {fault}; going on without it.")
                else:
                    kept.append(speedup)
            self.use(kept)
        return plain

    def _fault(
        self, speedups: Sequence[str], run: Callable[[], list[Tensors]], plain: list[Tensors]
    ) -> str:
        try:
            self.use(speedups)
            fast = run()
            if not all(map(is_finite, fast)):
                return "overflows"
            similarity = min(_least_similarity(*pair) for pair in zip(fast, plain, strict=True))
        except Exception as error:  # of a compiler, a kernel or the network's own code
            cause = str(error).strip().partition("\n")[0][:120]
            return f"fails ({type(error).__name__}: {cause})"
        if similarity < self._least_similarity:
            return f"has a cosine similarity of {similarity:.4f} to plain float32"
        return ""


def is_finite(outputs: Tensors) -> bool:
    """A sum is finite only if all its terms are, and takes one pass."""
    sums = [t.sum(dtype=torch.float32) for t in outputs.values() if t.is_floating_point()]
    return not sums or bool(torch.stack(sums).isfinite().all())


def _weights_to_halve(networks: Iterable[nn.Module], half: torch.dtype) -> set[Tensor]:
    layers = [m for network in networks for m in network.modules() if isinstance(m, _MULTIPLYING)]
    if half == torch.bfloat16:  # nearly all of a ResNet's error arises in its first block
        early = [layer for layer in layers if isinstance(layer, FusedConvolution)][:_EARLY_LAYERS]
        layers = [layer for layer in layers if layer not in early]
    tensors = (tensor for layer in layers for tensor in (layer.weight, layer.bias))
    return {tensor for tensor in tensors if tensor is not None and tensor.dtype == torch.float32}


def _least_similarity(fast: Tensors, plain: Tensors) -> float:
    """Among the inputs, by their first output."""
    name = next(iter(plain))
    fast_BD, plain_BD = (each[name].reshape(len(each[name]), -1).float() for each in (fast, plain))
    similarity_B = torch.cosine_similarity(fast_BD, plain_BD, eps=1e-30)
    # Two rows of zeros agree, although their cosine is 0.
    return float(similarity_B.masked_fill((fast_BD == plain_BD).all(1), 1).min())
