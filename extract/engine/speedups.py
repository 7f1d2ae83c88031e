"""Ways to run a network faster. They are used only if they agree with plain float32."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from reelcache.extract.engine.device import DEVICE_ERRORS, Kernels, kernel_choices
from reelcache.extract.engine.fusion import FusedConvolution, fused_parts
from reelcache.extract.engine.products import FastAttention, FusedLinear
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array

Tensors: TypeAlias = dict[str, Tensor]
Outputs: TypeAlias = dict[str, Array]
# How the fast outputs, given first, differ from plain float32's in what is stored; or nothing.
Comparison: TypeAlias = Callable[[Outputs, Outputs], str]

FUSING, COMPILING, TF32 = "fusing layers", "compiling", "TF32"
HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
# A second try at bfloat16, with the first block and attention's scores in float32.
CAREFUL = "care"

_FIRST_BLOCK = 5  # convolutions, with the stem. Nearly all of ResNet-50's error arises there
_MULTIPLYING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, FusedConvolution)


class FastNetwork:
    """A network with some of fusing, one lower precision and compiling switched on."""

    def __init__(
        self,
        stage: str,
        network: nn.Module,
        device: torch.device,
        kernels: Kernels,
        channels_last: bool,
        compare: Comparison,
    ) -> None:
        self.stage, self.network, self.device = stage, network, device
        self._compare = compare
        self.speedups: Sequence[str] = ()
        self._fusing = (kernels, channels_last)
        self._fused: dict[nn.Module, nn.Module] | None = None
        self._float32: dict[Tensor, Tensor] = {}  # the values of weights that are halved now
        self._forward: Callable[[Tensor], Any] = network
        self._reroutes_attention = False

    @property
    def precision(self) -> str:
        return next((name for name in self.speedups if name in (*HALVES, TF32)), "float32")

    def __call__(self, batch: Tensor) -> Tensors:
        """A lone tensor is named "features"."""
        half = HALVES.get(self.precision)
        with (
            kernel_choices(self.device, tf32=self.precision != "float32"),
            torch.autocast(self.device.type, half, enabled=half is not None),
            FastAttention() if self._reroutes_attention else nullcontext(),
        ):
            outputs = self._forward(batch)
        return {"features": outputs} if isinstance(outputs, Tensor) else dict(outputs)

    @torch.inference_mode(False)
    def use(self, speedups: Sequence[str]) -> None:
        if list(speedups) == list(self.speedups):
            return
        self.speedups = speedups
        for weight, values in self._float32.items():
            weight.data = values
        self._float32 = {}
        if FUSING in speedups and self._fused is None:
            self._fused = fused_parts(self.network, *self._fusing)
        parts = (self._fused or {}) if FUSING in speedups else {}
        if COMPILING in speedups:  # the compiler cannot trace them, and has products of its own
            parts = {part: fused for part, fused in parts.items() if not _has_fused_linear(fused)}
        # The parts themselves stay, since their parents may read their attributes.
        for part in self._fused or ():
            vars(part).pop("forward", None)
        for part, fused in parts.items():
            part.forward = fused.forward
        if half := HALVES.get(self.precision):  # autocast alone would convert them at every call
            exact = 0 if half == torch.float16 else _FIRST_BLOCK if CAREFUL in speedups else 1
            for weight in _weights_to_halve(self.network, parts, exact):
                self._float32[weight], weight.data = weight.data, weight.data.to(half)
        has_linears = any(map(_has_fused_linear, parts.values()))
        self._reroutes_attention = has_linears and CAREFUL not in speedups
        self._forward = torch.compile(self.network) if COMPILING in speedups else self.network

    def validate_speedups(self, added: Sequence[str], run: Callable[[], Outputs]) -> bool:
        """Adds them all if `run` then gives what it gives in plain float32, and else none.

        False if that cannot be told, since the plain outputs are not finite.
        """
        kept = self.speedups
        try:
            # Fusing that has passed in float32 gives the same reference sooner.
            self.use(kept if list(kept) == [FUSING] else ())
            if not _is_finite(plain := run()):
                return False
            fault = self._fault([*kept, *added], run, plain)
            if fault and "bfloat16" in added and FUSING in self.speedups:
                fault = self._fault([*kept, *added, CAREFUL], run, plain)
            if fault:
                notify_dropped(self.stage, added, fault)
            else:
                kept = self.speedups
            return True
        finally:
            self.use(kept)

    def _fault(self, speedups: Sequence[str], run: Callable[[], Outputs], plain: Outputs) -> str:
        try:
            self.use(speedups)
            fast = run()
        except DEVICE_ERRORS:
            raise
        except Exception as error:  # of a compiler, a kernel or the network's own code
            return fault_of(error)
        return self._compare(fast, plain) if _is_finite(fast) else fault_of(NotFiniteError())


class NotFiniteError(Exception):
    """A network in half precision gave an infinity or a NaN."""


def fault_of(error: Exception) -> str:
    if isinstance(error, NotFiniteError):
        return "overflows"
    cause = str(error).strip().partition("\n")[0][:120]
    return f"fails ({type(error).__name__}: {cause})"


def notify_dropped(stage: str, speedups: Sequence[str], fault: str) -> None:
    notify(f"{stage}: {' with '.join(speedups)} {fault}; going on without it.")


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values())


def _has_fused_linear(part: nn.Module) -> bool:
    return any(isinstance(module, FusedLinear) for module in part.modules())


def _weights_to_halve(
    network: nn.Module, parts: Mapping[nn.Module, nn.Module], exact: int
) -> set[Tensor]:
    """The first `exact` fused convolutions stay in float32, as do all norms and embeddings."""
    modules = (module for each in (network, *parts.values()) for module in each.modules())
    layers = [m for m in modules if isinstance(m, _MULTIPLYING) and m not in parts]
    early = [layer for layer in layers if isinstance(layer, FusedConvolution)][:exact]
    tensors = (tensor for m in layers if m not in early for tensor in (m.weight, m.bias))
    return {tensor for tensor in tensors if tensor is not None and tensor.dtype == torch.float32}


def compare_by_cosine(min_similarity: float, fast: Outputs, plain: Outputs) -> str:
    """Of each input's first output, which is what a stage stores or pools."""
    name = next(iter(plain))
    fast_BD, plain_BD = (torch.tensor(o[name]).reshape(len(o[name]), -1) for o in (fast, plain))
    similarity_B = torch.cosine_similarity(fast_BD.double(), plain_BD.double(), eps=1e-30)
    # Two rows of zeros agree, although their cosine is 0.
    similarity = float(similarity_B.masked_fill((fast_BD == plain_BD).all(1), 1).min())
    if similarity < min_similarity:
        return f"has a cosine similarity of {similarity:.4f} to plain float32"
    return ""
