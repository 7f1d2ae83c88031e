"""Which rows each step draws, and at what rate. All follows from the seed and the history."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from reelcache.features.common.rows import Array
from reelcache.train.runs.folder import Epoch
from reelcache.train.settings import TrainSettings

_BATCHES_PER_POOL = 50
_MIN_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 600, 8, 100


def sized_schedule(count: int) -> dict[str, Any]:
    """Settings for `count` training questions: a small set gets small batches and many epochs."""
    batch_size = int(np.clip(2 ** round(math.log2(count) / 2), 8, 64))
    epochs = math.ceil(_MIN_STEPS / math.ceil(count / batch_size))
    epochs = min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS)
    return {"batch_size": batch_size, "epochs": epochs, "warmup": 0.05, "anneal": True}


def seed_epoch(seed: int, epoch: int) -> np.random.Generator:
    """Seeds torch, and returns the generator that shuffles. So no random state needs saving."""
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def epoch_batches(
    count: int,
    batch_size: int,
    rng: np.random.Generator,
    weights_N: Array | None = None,
    lengths_N: Array | None = None,
) -> list[Array]:
    """Shuffled question numbers. A last batch of one joins the one before, as batch norm needs.

    With `lengths_N` a batch holds like lengths. Sorting only within pools keeps it random.
    """
    if weights_N is None:
        order_N = rng.permutation(count)
    else:
        order_N = rng.choice(count, count, p=weights_N / weights_N.sum())
    if lengths_N is not None:
        pools_N = np.arange(count) // (batch_size * _BATCHES_PER_POOL)
        order_N = order_N[np.lexsort((lengths_N[order_N], pools_N))]
    batches = np.split(order_N, range(batch_size, count - 1, batch_size))
    return batches if lengths_N is None else [batches[n] for n in rng.permutation(len(batches))]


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
