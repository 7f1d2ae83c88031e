"""Learning curves for TensorBoard. torch's SummaryWriter would add seconds of imports."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from reelcache.train.runs.folder import Epoch

_FILE = "events.out.tfevents.0.reelcache"


def start_events(folder: Path, history: Iterable[Epoch]) -> None:
    """Begin the file anew, so that a resumed run shows each epoch once."""
    with _writer(folder, "wb") as writer:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for epoch in history:
        add_event(folder, epoch)


def add_event(folder: Path, epoch: Epoch) -> None:
    scalars = {
        "loss/total": epoch["loss"],
        **{f"loss/{name}": value for name, value in epoch["losses"].items()},
        "selection/accuracy": epoch["accuracy"],
        "lr": epoch["lr"],
    }
    event = Event(wall_time=time.time(), step=epoch["epoch"])
    for tag, value in scalars.items():
        if value is not None:
            event.summary.value.add(tag=tag, simple_value=value)
    with _writer(folder, "ab") as writer:
        writer.write(event.SerializeToString())


@contextmanager
def _writer(folder: Path, mode: str) -> Iterator[RecordWriter]:
    with (folder / _FILE).open(mode) as file:
        yield RecordWriter(file)
