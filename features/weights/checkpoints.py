"""Reads checkpoints without executing them, and fills networks completely or not at all."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from reelcache.features.common.errors import UsageError, some
from reelcache.features.weights.library import CHECKPOINT, Weights

if TYPE_CHECKING:
    from torch import Tensor, nn

Network = TypeVar("Network", bound="nn.Module")


def read_tensors(path: Path) -> "dict[str, Tensor]":
    """From a safetensors or torch file, without the wrappers that training scripts add."""
    import torch
    from safetensors.torch import load_file

    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # by content: a name is no part of identity
        content: Any = (
            load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        )
    except Exception as error:  # damaged bytes raise all sorts in an unpickler
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values, which is never "
            f"loaded ({type(error).__name__}). Download it again, or save its state_dict alone."
        ) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not (isinstance(content, Mapping) and all(map(torch.is_tensor, content.values()))):
        raise UsageError(f"{path} holds no state_dict.")
    return {str(name).removeprefix("module."): tensor for name, tensor in content.items()}


def fill(
    network: Network, weights: Weights, prefix: str = "", unused: Iterable[str] = ()
) -> Network:
    """Load a lone checkpoint, whose keys may begin with `prefix`. Random weights stay as built."""
    if not weights.random:
        path = weights.files[CHECKPOINT]
        tensors = {name.removeprefix(prefix): t for name, t in read_tensors(path).items()}
        fill_from(network, tensors, path, unused)
    return network


def fill_from(
    network: "nn.Module", tensors: "Mapping[str, Tensor]", path: Path, unused: Iterable[str] = ()
) -> None:
    """Only keys that begin as in `unused` may be left over: a deeper network would fit too."""
    own, ignored = network.state_dict(), tuple(unused)
    given = {name: t for name, t in tensors.items() if name in own or not name.startswith(ignored)}
    misshapen = [name for name, t in given.items() if name in own and t.shape != own[name].shape]
    refuse_misfit(path, misshapen=misshapen)
    # The network's own loader knows its old key names, and which counters may be missing.
    missing, extra = network.load_state_dict(given, strict=False)
    refuse_misfit(path, missing=missing, extra=extra)


def refuse_misfit(path: Path | None, **keys_by_fault: Iterable[str]) -> None:
    faults = [f"{fault}: {some(sorted(keys), 3)}" for fault, keys in keys_by_fault.items() if keys]
    if faults:
        raise UsageError(
            f"{path} does not fit the network ({'; '.join(faults)}). Give this model's own "
            "weights, or set `model` to the network that these belong to."
        )
