"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Kind
from reelcache.features.common.errors import Error
from reelcache.features.common.progress import Advance, notify, progress
from reelcache.features.common.rows import Array
from reelcache.train.data.batches import Batches
from reelcache.train.interface import Network
from reelcache.train.loop.machine import is_out_of_memory, one_line
from reelcache.train.loop.schedule import epoch_batches, learning_rate, rate_shares, seed_epoch
from reelcache.train.loop.steps import Stepper, bfloat16_fault
from reelcache.train.runs import checkpoints
from reelcache.train.runs.folder import Epoch, Run, best_epoch, weights_file
from reelcache.train.scored import Scored
from reelcache.train.settings import TrainSettings

_STEPS_BETWEEN_CHECKS = 200  # looking at the loss waits for the device
_GRAPH_LENGTH_STEP = 8  # few distinct shapes mean few graphs
_SCORING_BATCH_FACTOR = 4  # without gradients, so many times as many questions fit


class NonFiniteError(Error):
    """A loss, weight or score is infinite or not a number."""

    exit_status = 1


class _Bfloat16Error(Exception):
    """A failure that float32 may cure."""


def fit(
    run: Run | None,
    build: Callable[[], Network],
    settings: TrainSettings,
    train: Batches,
    select: Callable[[Network], float] | None = None,
    weights_N: Array | None = None,
    lengths_N: Array | None = None,
) -> tuple[Network, list[Epoch]]:
    """Train the epochs that `run` lacks, and return the network as the last one left it.

    `build` gives the network before its first step, and `select` its accuracy after an epoch.
    """

    def attempt(allow_bfloat16: bool) -> tuple[Network, list[Epoch]]:
        network = build()
        stepper = Stepper(network, settings, train.device)
        history = _resume(run, network, stepper) if run else []
        if not history:
            network.prepare(train.in_order(settings.batch_size))
        wanted_bfloat16 = stepper.bfloat16
        stepper.bfloat16 &= allow_bfloat16 and all(epoch.get("bfloat16", True) for epoch in history)
        count = len(train.questions)
        total = (settings.epochs - len(history)) * count
        with progress(f"Seed {settings.seed}", total, "questions") as advance:
            for epoch in range(len(history), settings.epochs):
                started, waited = time.perf_counter(), train.wait_seconds
                rng, rate = seed_epoch(settings.seed, epoch), learning_rate(settings, history)
                batch_rows = epoch_batches(count, settings.batch_size, rng, weights_N, lengths_N)
                rates = (rate * rate_shares(settings, epoch, len(batch_rows))).tolist()
                try:
                    phase = network.train().phase(epoch)
                    if stepper.bfloat16 and not any("bfloat16" in done for done in history):
                        [batch] = train.load(batch_rows[:1], with_answers=True)
                        if fault := bfloat16_fault(network, batch, phase):
                            raise _Bfloat16Error(fault)
                    losses = _train_epoch(stepper, train, batch_rows, rates, phase, advance)
                    _check_weights(network)
                    accuracy = select(network) if select else None
                except NonFiniteError as error:
                    if stepper.bfloat16:
                        raise _Bfloat16Error(str(error)) from None
                    raise _stopped(run, history, error) from None
                except RuntimeError as error:
                    if stepper.bfloat16 and not is_out_of_memory(error):
                        raise _Bfloat16Error(one_line(error)) from None
                    raise
                history.append(
                    Epoch(
                        epoch=epoch + 1,
                        lr=rates[-1],
                        loss=sum(losses.values()),
                        losses=losses,
                        accuracy=accuracy,
                        seconds=time.perf_counter() - started,
                        data_wait_seconds=train.wait_seconds - waited,
                    )
                )
                if wanted_bfloat16:
                    history[-1]["bfloat16"] = stepper.bfloat16
                if run:
                    optimizer = stepper.optimizer if len(history) < settings.epochs else None
                    checkpoints.save_epoch(run, network, optimizer, history)
        return network, history

    try:
        return attempt(allow_bfloat16=True)
    except _Bfloat16Error as error:
        notify(f"Training goes on in float32: bfloat16 failed ({error}).")
    return attempt(allow_bfloat16=False)


def _resume(run: Run, network: Network, stepper: Stepper) -> list[Epoch]:
    history = checkpoints.resume(run, network, stepper.optimizer)
    if history:
        notify(f"Resuming {run.folder} after epoch {len(history)}.")
    return history


def _stopped(run: Run | None, history: list[Epoch], error: NonFiniteError) -> NonFiniteError:
    kept = "nothing is kept"
    if run and history:
        kept = f"{run.folder / weights_file(best_epoch(history))} is kept"
    return NonFiniteError(
        f"Stopped in epoch {len(history) + 1}: {error}; {kept}. "
        "Train into another --out with a lower lr, or with clip_norm=1."
    )


def score(
    network: Network, batches: Batches, kind: Kind, batch_size: int, lengths_N: Array | None = None
) -> Scored:
    """Without half precision, and without labels. `lengths_N` lets like lengths share a batch."""
    count, size = len(batches.questions), _SCORING_BATCH_FACTOR * batch_size
    order_N = np.arange(count) if lengths_N is None else np.argsort(lengths_N, kind="stable")
    network.eval()
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for batch in batches.load(np.split(order_N, range(size, count, size))):
            for name, values_BK in network.outputs(batch).items():
                pieces[name].append(values_BK.masked_fill(~batch["valid"], 0))
    outputs = {name: torch.cat(values).cpu().numpy() for name, values in pieces.items()}
    if lengths_N is not None:
        outputs = {name: values_NK[order_N.argsort()] for name, values_NK in outputs.items()}
    finite_N = np.isfinite(outputs["scores"]).all(1)
    if not finite_N.all():
        question = batches.questions[finite_N.argmin()]
        raise NonFiniteError(f"the scores of question {question.id} are not finite")
    return Scored(kind, batches.questions, outputs, batches.classes)


def _train_epoch(
    stepper: Stepper,
    train: Batches,
    batch_rows: list[Array],
    rates: list[float],
    phase: Hashable,
    advance: Advance,
) -> dict[str, float]:
    """The mean of each loss."""
    sums: dict[str, float] = defaultdict(float)
    draws = train.draw(batch_rows, True, _GRAPH_LENGTH_STEP if stepper.graphs else 1)
    for done, ((parts, gather), rate) in enumerate(zip(draws, rates, strict=True), 1):
        stepper.set_rate(rate)
        stepper.step(parts, phase, gather)
        advance(len(batch_rows[done - 1]))
        if done % _STEPS_BETWEEN_CHECKS == 0 or done == len(batch_rows):
            for name, value in stepper.take_loss_sums(phase).items():
                if not math.isfinite(value):
                    raise NonFiniteError(f"the {name} loss is not finite")
                sums[name] += value
    return {name: value / len(batch_rows) for name, value in sums.items()}


def _check_weights(network: Network) -> None:
    """The last step can spoil them although its loss was finite."""
    if not torch.stack([weight.isfinite().all() for weight in network.parameters()]).all():
        raise NonFiniteError("the weights are not finite")
