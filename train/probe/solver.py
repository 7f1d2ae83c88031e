"""A linear model under the task's loss, with a ridge penalty that cross-validation chooses.

A candidate's score is `context · weights · candidate + similarities · gains`. Classes are
candidates without vectors: each has a column of the weights. Where those are so many that
iterating would take minutes, they are fitted by least squares, which takes one pass.

Axes: N questions, K candidates, C context, A a candidate's width, S similarities.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import scipy  # which loads each part on first use
import torch
from threadpoolctl import ThreadpoolController

from reelcache.features.common.rows import Array
from reelcache.features.tasks.interface import Task
from reelcache.train.data.splits import make_folds

_STRENGTHS = tuple(10 ** (power / 2) for power in range(3, -9, -1))  # from 32 to 0.0001
_UNVALIDATED_STRENGTH = 0.01
_FOLDS = 5
_MOST_STEPS = 100
# Questions times weights. Above it classes use one fold, and above five times it least squares.
_MOST_PRODUCTS = 5e8
_LEAST_SQUARES_STRENGTHS = (100, 30, 10, 3, 1, 0.3, 0.1, 0.01)


class Design(NamedTuple):
    task: Task
    answers_N: Array
    valid_NK: Array
    context_NC: Array
    candidates_NKA: Array | None = None
    similarities_NKS: Array | None = None

    def take(self, rows: Array) -> "Design":
        return Design(self.task, *(None if part is None else part[rows] for part in self[1:]))  # type: ignore[arg-type]


class Solution(NamedTuple):
    weights_CA: Array
    gains_S: Array
    strength: float
    loss: float
    accuracy: float | None  # in percent, on those that were held out


def solve(design: Design, groups: Sequence[tuple[str, ...]]) -> Solution:
    """Questions that have one of their `groups` in common are never on both sides of a fold."""
    rows = []
    for kept, held in make_folds(groups, _FOLDS):
        fair = held[design.task.can_judge(design.answers_N[kept], design.answers_N[held])]
        rows += [(kept, fair)] * bool(len(fair))
    if rows and design.candidates_NKA is None and len(groups) * _size(design) > _MOST_PRODUCTS:
        if len(groups) * _size(design) > _FOLDS * _MOST_PRODUCTS:
            return _by_least_squares(design, rows)
        del rows[1:]
    folds = [(design.take(kept), design.take(held)) for kept, held in rows]
    starts = [np.zeros(_size(design))] * max(1, len(folds))
    strength, least, accuracy = _UNVALIDATED_STRENGTH, np.inf, None
    for weaker in _STRENGTHS if folds else ():
        fits = [_fit(kept, weaker, x) for (kept, _), x in zip(folds, starts, strict=True)]
        held_out = [_judge(held, x) for (_, held), x in zip(folds, fits, strict=True)]
        loss, right = np.concatenate(held_out, 1).mean(1)
        if loss <= least:
            strength, least, accuracy, starts = weaker, loss, round(100 * float(right), 2), fits
        elif weaker <= 1:  # stronger ones differ so little that a rise may be noise
            break
    del folds
    best = _fit(design, strength, starts[0])
    training_loss = float(_judge(design, best)[0].mean())
    return Solution(*_unpack(design, best), strength, training_loss, accuracy)


def _by_least_squares(design: Design, folds: Sequence[tuple[Array, Array]]) -> Solution:
    """Its scores are no logits, so the held-out questions also set their scale."""
    answers_N = np.concatenate([design.answers_N[held] for _, held in folds])
    sums = [(_normal_equations(design.take(kept)), design.context_NC[held]) for kept, held in folds]

    def held_out(strength: float) -> Array:
        return np.concatenate([context_NC @ _ridge(*kept, strength) for kept, context_NC in sums])

    def loss(scores_NK: Array, log_scale: float) -> float:
        log_p_NK = scipy.special.log_softmax(math.exp(log_scale) * scores_NK, axis=1)
        return -float(log_p_NK[np.arange(len(answers_N)), answers_N].mean())

    right = {s: (held_out(s).argmax(1) == answers_N).mean() for s in _LEAST_SQUARES_STRENGTHS}
    strength = max(right, key=right.__getitem__)
    best = scipy.optimize.minimize_scalar(
        partial(loss, held_out(strength)), bounds=(0, 7), options={"xatol": 0.02}
    )
    weights_CK = math.exp(best.x) * _ridge(*_normal_equations(design), strength)
    accuracy = round(100 * float(right[strength]), 2)
    return Solution(weights_CK, np.empty(0, np.float32), strength, float(best.fun), accuracy)


def _normal_equations(design: Design) -> tuple[Array, Array]:
    count = len(design.answers_N)
    places = design.answers_N, np.arange(count)
    right_KN = scipy.sparse.csr_array(
        (np.ones(count, np.float32), places), design.valid_NK.shape[::-1]
    )
    return design.context_NC.T @ design.context_NC, (right_KN @ design.context_NC).T


def _ridge(gram_CC: Array, sums_CK: Array, strength: float) -> Array:
    weights_CK: Array = np.linalg.solve(gram_CC + strength * np.eye(len(gram_CC)), sums_CK)
    return weights_CK.astype(np.float32)


def _shape(design: Design) -> tuple[int, int]:
    columns = design.valid_NK if design.candidates_NKA is None else design.candidates_NKA
    return design.context_NC.shape[1], columns.shape[-1]


def _size(design: Design) -> int:
    gains = 0 if design.similarities_NKS is None else design.similarities_NKS.shape[-1]
    return int(np.prod(_shape(design))) + gains


def _unpack(design: Design, x: Array) -> tuple[Array, Array]:
    weights, gains_S = np.split(x.astype(np.float32), [np.prod(_shape(design))])
    return weights.reshape(_shape(design)), gains_S


def _scores(design: Design, x: Array) -> Array:
    weights_CA, gains_S = _unpack(design, x)
    scores_NK: Array = design.context_NC @ weights_CA
    if design.candidates_NKA is not None and design.similarities_NKS is not None:
        scores_NK = np.einsum("nka,na->nk", design.candidates_NKA, scores_NK)
        scores_NK += np.tensordot(design.similarities_NKS, gains_S, 1)
    return scores_NK


def _losses(design: Design, scores_NK: torch.Tensor) -> torch.Tensor:
    return design.task.loss(scores_NK, *map(torch.from_numpy, (design.valid_NK, design.answers_N)))


def _judge(design: Design, x: Array) -> Array:
    """(2, N): each question's loss, and whether it is answered rightly."""
    scores_NK = _scores(design, x)
    said_N = design.task.decide(np.where(design.valid_NK, scores_NK, -np.inf))
    return np.stack([_losses(design, torch.from_numpy(scores_NK)), said_N == design.answers_N])


def _fit(design: Design, strength: float, start: Array) -> Array:
    count = len(design.answers_N)

    @torch.enable_grad()
    def loss_and_gradient(x: Array) -> tuple[float, Array]:
        scores_NK = torch.from_numpy(_scores(design, x)).requires_grad_()
        total = _losses(design, scores_NK).sum(dtype=torch.float64)
        [slopes_NK] = torch.autograd.grad(total, scores_NK)
        errors_NK = slopes_NK.hardshrink(1e-13).numpy()  # subnormal numbers are slow to multiply
        errors_NA, by_gain_S = errors_NK, np.empty(0)
        if design.candidates_NKA is not None and design.similarities_NKS is not None:
            errors_NA = np.einsum("nka,nk->na", design.candidates_NKA, errors_NK)
            by_gain_S = np.tensordot(errors_NK, design.similarities_NKS, 2)
        gradient = np.concatenate([(design.context_NC.T @ errors_NA).ravel(), by_gain_S])
        loss = strength / 2 * (x @ x) + total.item()
        return loss / count, (gradient + strength * x) / count

    options = {"maxiter": _MOST_STEPS, "ftol": 1e-5, "gtol": 0, "maxcor": 6}
    with rival_thread_pools().limit(limits=1):
        found: Array = scipy.optimize.minimize(
            loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
        ).x
    return found


@cache
def rival_thread_pools() -> ThreadpoolController:
    """SciPy's own BLAS and torch's OpenMP, whose idle threads spin on NumPy's cores."""
    import scipy.optimize  # noqa: F401  loads it

    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info() if "scipy.libs" in pool["filepath"]]
    return pools.select(filepath=paths, user_api="openmp")  # those that match either
