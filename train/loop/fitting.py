"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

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
from reelcache.train.loop.steps import Stepper
from reelcache.train.runs import checkpoints
from reelcache.train.runs.folder import Epoch, Run, best_epoch, weights_file
from reelcache.train.runs.scored import Scored
from reelcache.train.settings import TrainSettings

_STEPS_BETWEEN_CHECKS = 200  # looking at the loss waits for the device
_GRAPH_LENGTH_STEP = 8  # few distinct shapes mean few graphs
_WITHOUT_GRADIENTS = 4  # times as many questions fit in a batch


class NonFiniteError(Error):
    """A loss, weight or score is infinite or not a number."""

    exit_status = 1


class _HalfOverflowError(Exception):
    """The same in bfloat16, which float32 may cure."""


def fit(
    run: Run,
    build: Callable[[], Network],
    settings: TrainSettings,
    train: Batches,
    select: Batches | None,
    weights_N: Array | None = None,
) -> Network:
    """Train the epochs that `run` lacks. `build` gives the network as it was before the first."""
    try:
        return _fit(run, build(), settings, train, select, weights_N, may_halve=True)
    except _HalfOverflowError as error:
        notify(f"The epoch starts again in float32: in bfloat16 {error}.")
    return _fit(run, build(), settings, train, select, weights_N, may_halve=False)


def _fit(
    run: Run,
    network: Network,
    settings: TrainSettings,
    train: Batches,
    select: Batches | None,
    weights_N: Array | None,
    may_halve: bool,
) -> Network:
    stepper = Stepper(network, settings, train.device)
    history = checkpoints.resume(run, network, stepper.optimizer)
    asked_for_half = stepper.half
    stepper.half &= may_halve and all(epoch.get("bfloat16", True) for epoch in history)
    stepper.checked = {network.phase(e["epoch"] - 1) for e in history if e.get("bfloat16")}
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
            batch_rows = epoch_batches(count, settings.batch_size, rng, weights_N)
            try:
                network.train()
                rates = rate * rate_shares(settings, epoch, len(batch_rows))
                phase = network.phase(epoch)
                losses = _train_epoch(stepper, train, batch_rows, rates.tolist(), phase, advance)
                _check_weights(network)
                accuracy = None
                if select is not None:
                    selection = score(network, select, run.kind, settings.batch_size)
                    accuracy = network.calibrate(selection).accuracy()
            except NonFiniteError as error:
                if stepper.half:
                    raise _HalfOverflowError(str(error)) from None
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
            if asked_for_half:
                history[-1]["bfloat16"] = stepper.half
            add_event(run.folder, history[-1])
            is_final = len(history) == settings.epochs
            checkpoints.save_epoch(run, network, None if is_final else stepper.optimizer, history)
    return network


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


def rate_shares(settings: TrainSettings, epoch: int, steps: int) -> Array:
    """What warming up and annealing leave of the epoch's rate, at each of its steps."""
    total, done_S = settings.epochs * steps, epoch * steps + np.arange(steps)
    rising = max(1, round(settings.warmup * total))
    falling_S = (total - done_S) / (total - rising + 1) if settings.anneal else 1
    shares_S: Array = np.minimum((done_S + 1) / rising, falling_S)
    return shares_S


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
