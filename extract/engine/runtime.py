"""Runs networks quickly on a device: batching, precision, copies and compilation."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from reelcache.extract.engine.fusion import fuse
from reelcache.extract.engine.streams import map_batches
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array

Outputs: TypeAlias = dict[str, Array]

_LEAST_SIMILARITY = 0.999
# About what compiling takes: a job that has already run this long will probably repay it.
_COMPILE_AFTER_SECONDS = 120.0


@dataclass
class Runtime:
    """Where and how one stage's networks run."""

    stage: str
    device: torch.device
    batch_size: int | None = None
    runners: list["Runner"] = field(default_factory=list)

    def place(
        self,
        network: nn.Module,
        batch_sizes: tuple[int, int] = (8, 128),
        fixed_shape: bool = False,
    ) -> "Runner":
        """Put `network` on the device. `batch_sizes` are its defaults on a CPU and on a GPU.

        The network takes one batch and returns a tensor or named tensors, the batch axis first.
        On a CPU several threads call it at once. With `fixed_shape`, it is worth compiling.
        """
        on_gpu = self.device.type == "cuda"
        network = fuse(network.eval().requires_grad_(False), self.device).to(self.device)
        runner = Runner(
            self.stage,
            network,
            self.device,
            self.batch_size or batch_sizes[on_gpu],
            half=on_gpu,
            compile_after=_COMPILE_AFTER_SECONDS if on_gpu and fixed_shape else None,
        )
        self.runners.append(runner)
        return runner


class Runner:
    """Calls a network on batches that span items. Nothing is padded, so no row sees another."""

    def __init__(
        self,
        stage: str,
        network: nn.Module,
        device: torch.device,
        batch_size: int,
        half: bool = False,
        compile_after: float | None = None,
    ) -> None:
        self.stage, self.network, self.device = stage, network, device
        self.batch_size, self.half = batch_size, half
        self._half_is_checked = False
        self._compile_after = compile_after
        self._compiled: Callable[[Tensor], Tensor | dict[str, Tensor]] | None = None
        self._seconds = 0.0
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, stacks: Sequence[Array], keep: Collection[str] = ()) -> list[Outputs]:
        """For each stack of inputs, the stacked outputs: all of them, or those in `keep`.

        A lone tensor is named "features". An empty stack has no outputs.
        """
        alike = defaultdict(list)
        for index, stack in enumerate(stacks):
            if len(stack):
                alike[stack.shape[1:], stack.dtype].append(index)
        results: list[Outputs] = [{} for _ in stacks]
        started = time.perf_counter()
        groups = [[unit for i in indices for unit in stacks[i]] for indices in alike.values()]
        for indices, outputs in zip(alike.values(), self._run_groups(groups, keep), strict=True):
            start = 0
            for index in indices:
                end = start + len(stacks[index])
                results[index] = {name: array[start:end] for name, array in outputs.items()}
                start = end
        self._seconds += time.perf_counter() - started
        if self._compile_after is not None and self._seconds > self._compile_after:
            self._compile_after, self._compiled = None, torch.compile(self.network)
        return results

    def _run_groups(self, groups: list[list[Array]], keep: Collection[str]) -> list[Outputs]:
        if self.device.type != "cpu":
            return [self._run(units, keep) for units in groups]
        return [
            {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
            for batches in map_batches(
                lambda units: self._run(units, keep), groups, self.batch_size
            )
        ]

    @torch.inference_mode()
    def _run(self, units: list[Array], keep: Collection[str]) -> Outputs:
        batches, done = [], 0
        while done < len(units):
            batch = units[done : done + self.batch_size]
            try:
                outputs = self._checked_forward(self._upload(batch))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_size = len(batch) // 2
                notify(f"{self.stage}: out of GPU memory; going on in batches of {self.batch_size}")
                continue
            kept = keep or outputs
            batches.append({name: outputs[name].to("cpu", non_blocking=True) for name in kept})
            done += len(batch)
        if self._copies:
            torch.cuda.current_stream(self.device).synchronize()
        joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        if self.half and not all(tensor.isfinite().all() for tensor in joined.values()):
            self._leave_half("overflows")
            return self._run(units, keep)
        return {name: tensor.numpy() for name, tensor in joined.items()}

    def _upload(self, units: list[Array]) -> Tensor:
        """On a GPU, through pinned memory and on its own stream, while the last batch computes."""
        batch = torch.from_numpy(np.stack(units))
        if not self._copies:
            return batch.to(self.device)
        with torch.cuda.stream(self._copies):
            batch = batch.pin_memory().to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copies)
        batch.record_stream(compute)
        return batch

    def _checked_forward(self, batch: Tensor) -> dict[str, Tensor]:
        outputs = self._forward(batch, self.half)
        if self.half and not self._half_is_checked:
            exact = self._forward(batch, half=False)
            self._half_is_checked = True
            main = next(iter(exact))
            similarity = _least_similarity(outputs[main], exact[main])
            if not similarity >= _LEAST_SIMILARITY:
                self._leave_half(f"has cosine similarity {similarity:.4f} to float32")
                return exact
        return outputs

    def _forward(self, batch: Tensor, half: bool) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, torch.float16, enabled=half):
            try:
                outputs = (self._compiled or self.network)(batch)
            except Exception as error:
                if not self._compiled or isinstance(error, torch.OutOfMemoryError):
                    raise
                notify(f"{self.stage}: cannot compile ({type(error).__name__}); going on without")
                self._compiled = None
                outputs = self.network(batch)
        named = {"features": outputs} if isinstance(outputs, Tensor) else outputs
        return {name: t.float() if t.is_floating_point() else t for name, t in named.items()}

    def _leave_half(self, because: str) -> None:
        self.half = False
        notify(f"{self.stage}: half precision {because}; using float32")


def _least_similarity(half: Tensor, exact: Tensor) -> float:
    half_BD, exact_BD = half.reshape(len(half), -1).float(), exact.reshape(len(exact), -1).float()
    similarity_B = torch.cosine_similarity(half_BD, exact_BD)
    # Two rows of zeros agree, although their cosine is 0.
    return float(similarity_B.masked_fill((half_BD == exact_BD).all(1), 1).min())
