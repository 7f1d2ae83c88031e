"""The check that a stage makes as it loads: its network against the library's own pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from reelcache.extract.engine.device import DEVICE_ERRORS, kernel_choices
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, layer_name

_MAX_DIFFERENCE = 1e-3  # relative; float32's rounding stays a hundred times below it


def noise(*shape: int) -> Array:
    """Random bytes, in which any change of colours or of filter shows."""
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@contextmanager
def probing(network: nn.Module, device: torch.device, inputs: str) -> Iterator[None]:
    """Readies `network` for passes in true float32 on `device`. `inputs` says what it is given."""
    network.eval().to(device)
    try:
        with torch.no_grad(), kernel_choices(device):
            yield
    except (UsageError, *DEVICE_ERRORS):
        raise
    except Exception as error:  # a model that wants other inputs raises all sorts
        detail = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"it does not run on {inputs} alone, which is all that this stage gives it. Choose "
            f'another model. The library says: "{detail}"'
        ) from error


def chosen_layers(states: Sequence[Tensor], numbers: Sequence[int]) -> dict[str, Tensor]:
    """`states` are the outputs of all layers, and `numbers` count from 1."""
    if max(numbers, default=0) > len(states):
        raise UsageError(f"it gives {len(states)} layers, so leave {max(numbers)} out of `layers`.")
    return {layer_name(number): states[number - 1] for number in numbers}


def differ(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return True
    return bool((found - expected).norm() > _MAX_DIFFERENCE * expected.norm())


def check_same(beside_another: Tensor, alone: Tensor) -> None:
    """An input's features in a batch of ours must be those that the library gives it alone."""
    if differ(beside_another, alone):
        raise UsageError(
            "in a batch, it gives an input other features than its own pipeline gives that input "
            "alone: it looks at its neighbours, or draws random numbers. Choose another model."
        )
