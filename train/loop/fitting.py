"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Kind
from reelcache.features.common.errors import Error
from reelcache.features.common.progress import Advance, notify, progress
from reelcache.features.common.rows import Array
from reelcache.train.data.batches import Batches
from reelcache.train.interface import Network
from reelcache.train.loop.events import add_event, start_events
from reelcache.train.loop.steps import Stepper, make_stepper
from reelcache.train.runs import checkpoints
from reelcache.train.runs.folder import Epoch, Run, best_epoch, weights_file
from reelcache.train.runs.scored import Scored
from reelcache.train.settings import TrainSettings

_STEPS_BETWEEN_CHECKS = 200  # looking at the loss waits for the device
_WITHOUT_GRADIENTS = 4  # times as many questions fit in a batch


class NonFiniteError(Error):
    """A loss, weight or score is infinite or not a number."""

    exit_status = 1


def fit(
    run: Run,
    network: Network,
    settings: TrainSettings,
    train: Batches,
    select: Batches | None,
    weights_N: Array | None = None,
) -> None:
    """Train the epochs that `run` lacks."""
    stepper = make_stepper(network, settings, train.device)
    history = checkpoints.resume(run, network, stepper.optimizer)
    if history:
        notify(f"Resuming {run.folder} after epoch {len(history)}.")
    else:
        network.prepare(train.in_order(_WITHOUT_GRADIENTS * settings.batch_size))
    start_events(run.folder, history)
    count = len(train.questions)
    total = (settings.epochs - len(history)) * count
    with progress(f"Seed {settings.seed}", total, "questions") as advance:
        for epoch in range(len(history), settings.epochs):
            started, waited = time.perf_counter(), train.wait_seconds
            rng = seed_epoch(settings.seed, epoch)
            rate = learning_rate(settings, history)
            stepper.optimizer.set_rate(rate)
            batch_rows = epoch_batches(count, settings.batch_size, rng, weights_N)
            try:
                network.train()
                losses = _train_epoch(stepper, train, batch_rows, network.phase(epoch), advance)
                _check_weights(network)
                accuracy = None
                if select is not None:
                    selection = score(network, select, run.kind, settings.batch_size)
                    accuracy = network.calibrate(selection).accuracy()
            except NonFiniteError as error:
                kept = "no epoch had finished"
                if history:
                    kept = f"{run.folder / weights_file(best_epoch(history))} is kept"
                raise NonFiniteError(
                    f"Stopped in epoch {epoch + 1}: {error}; {kept}. "
                    "Train into another --out with a lower lr, or with clip_norm=1."
                ) from None
            history.append(
                Epoch(
                    epoch=epoch + 1,
                    lr=rate,
                    loss=sum(losses.values()),
                    losses=losses,
                    accuracy=accuracy,
                    seconds=time.perf_counter() - started,
                    data_wait_seconds=train.wait_seconds - waited,
                )
            )
            add_event(run.folder, history[-1])
            is_final = len(history) == settings.epochs
            checkpoints.save_epoch(run, network, None if is_final else stepper.optimizer, history)


def score(network: Network, batches: Batches, kind: Kind, batch_size: int) -> Scored:
    """Without half precision, and without labels."""
    network.eval()
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for batch in batches.in_order(_WITHOUT_GRADIENTS * batch_size):
            for name, values_BK in network.outputs(batch).items():
                pieces[name].append(values_BK.masked_fill(~batch["valid"], 0))
    outputs = {name: torch.cat(values).cpu().numpy() for name, values in pieces.items()}
    finite_N = np.isfinite(outputs["scores"]).all(1)
    if not finite_N.all():
        question = batches.questions[finite_N.argmin()]
        raise NonFiniteError(f"the scores of question {question.id} are not finite")
    return Scored(kind, batches.questions, outputs)


def seed_epoch(seed: int, epoch: int) -> np.random.Generator:
    """Seeds torch, and returns the generator that shuffles. So no random state needs saving."""
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def epoch_batches(
    count: int, batch_size: int, rng: np.random.Generator, weights_N: Array | None = None
) -> list[Array]:
    """Shuffled question numbers. A last batch of one joins the one before, as batch norm needs."""
    if weights_N is None:
        order_N = rng.permutation(count)
    else:
        order_N = rng.choice(count, count, p=weights_N / weights_N.sum())
    return np.split(order_N, range(batch_size, count - 1, batch_size))


def learning_rate(settings: TrainSettings, history: Sequence[Epoch]) -> float:
    """The next epoch's rate. It follows from the history alone, so a resumed run has it too."""
    done = len(history)
    decays = sum(done >= epoch for epoch in settings.decay_after)
    if settings.decay_every:
        decays += done // settings.decay_every
    if settings.patience:
        best, stale = -math.inf, 0
        for epoch in history:
            merit = -epoch["loss"] if epoch["accuracy"] is None else epoch["accuracy"]
            best, stale = (merit, 0) if merit > best else (best, stale + 1)
            if stale > settings.patience:
                decays, stale = decays + 1, 0
    return settings.lr * settings.lr_decay**decays


def _train_epoch(
    stepper: Stepper, train: Batches, batch_rows: list[Array], phase: Hashable, advance: Advance
) -> dict[str, float]:
    """The mean of each loss."""
    sums: dict[str, float] = defaultdict(float)
    for done, batch in enumerate(train.load(batch_rows, with_answers=True), 1):
        stepper.step(batch, phase)
        advance(len(batch["answer"]))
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
