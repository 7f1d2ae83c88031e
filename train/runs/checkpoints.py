"""What an epoch leaves in the run's folder: weights, the state to resume from, and curves."""

import io
import json
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from reelcache.features.common.errors import Error
from reelcache.features.store.storage import TEMPORARY_PREFIX
from reelcache.train.runs.folder import CHECKPOINTS, METRICS, Epoch, Run, best_epoch, weights_file

_RESUME = f"{CHECKPOINTS}/resume.safetensors"
_EVENTS = "events.out.tfevents.0.reelcache"
_MOMENTS = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "steps"}  # Adam's names, and ours


def save_epoch(
    run: Run, network: nn.Module, optimizer: Optimizer | None, history: list[Epoch]
) -> None:
    """In an order that a kill may cut anywhere. The final epoch needs no `optimizer`."""
    weights = _on_host(network.state_dict())
    run.write_bytes(_EVENTS, _events(history))
    if best_epoch(history) == len(history):
        run.write_bytes(weights_file(len(history)), save(weights))
    if optimizer is not None:
        state = weights | _on_host(
            {
                f"{name}/{_MOMENTS[part]}": tensor
                for name, weight in network.named_parameters()
                for part, tensor in optimizer.state.get(weight, {}).items()
            }
        )
        run.write_bytes(_RESUME, save(state, {"history": json.dumps(history)}))
    run.write(METRICS, {"epochs": history})
    needed = {run.weights_path, run.folder / _RESUME if optimizer else None}
    for path in set((run.folder / CHECKPOINTS).iterdir()) - needed:
        if path.suffix == ".safetensors" or path.name.startswith(TEMPORARY_PREFIX):
            path.unlink()


def can_resume(run: Run) -> bool:
    return (run.folder / _RESUME).exists()


def resume(run: Run, network: nn.Module, optimizer: Optimizer) -> list[Epoch]:
    """Restore both to the end of the last saved epoch, and return the epochs so far."""
    if not can_resume(run):
        return []
    path = run.folder / _RESUME
    tensors, metadata = _read(path)
    for name, weight in network.named_parameters():
        if f"{name}/steps" in tensors:
            state = {part: tensors.pop(f"{name}/{ours}") for part, ours in _MOMENTS.items()}
            optimizer.state[weight] = {  # the fused kernel needs the weight's own layout
                part: t.to(weight.device) if part == "step" else torch.empty_like(weight).copy_(t)
                for part, t in state.items()
            }
    _load(network, tensors, path)
    history: list[Epoch] = json.loads(metadata["history"])
    return history


def load_best(run: Run, network: nn.Module) -> None:
    _load(network, _read(run.weights_path)[0], run.weights_path)


def _events(history: list[Epoch]) -> bytes:
    """The curves for TensorBoard. torch's SummaryWriter appends, and so would follow a link."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file, clock = io.BytesIO(), time.time() - sum(epoch["seconds"] for epoch in history)
    writer = RecordWriter(file)
    writer.write(Event(wall_time=clock, file_version="brain.Event:2").SerializeToString())
    for epoch in history:
        clock += epoch["seconds"]
        scalars = {
            "loss/total": epoch["loss"],
            **{f"loss/{name}": value for name, value in epoch["losses"].items()},
            "selection/accuracy": epoch["accuracy"],
            "lr": epoch["lr"],
        }
        event = Event(wall_time=clock, step=epoch["epoch"])
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return file.getvalue()


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies, since safetensors refuses tensors that share memory."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata()
    except (SafetensorError, OSError) as error:
        raise Error(f"Cannot read {path}: {error}. Copy the run again, or train anew.") from None


def _load(network: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise Error(f"{path} does not fit the network that run.json describes: {detail}") from None
