"""A linear model under the task's loss, with a ridge penalty that cross-validation chooses.

A candidate's score is `context · weights · candidate + similarities · gains`. Classes are
candidates without vectors: each has a column of the weights, and may start from a zero-shot score.
Where iterating would take minutes, they are fitted by least squares, which takes one pass.

Axes: N questions, K candidates, C context, A a candidate's width, S similarities.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy  # which loads each part on first use
import torch
from threadpoolctl import ThreadpoolController

from reelcache.features.common.rows import Array
from reelcache.features.tasks.interface import Task
from reelcache.train.data.splits import make_folds

_STRENGTHS = tuple(10 ** (power / 2) for power in range(3, -9, -1))  # from 32 to 0.0001
_UNVALIDATED_STRENGTH = 0.01
_FOLDS, _ENOUGH_HELD_OUT = 5, 2000
_MOST_STEPS = 100
# Questions times weights. Above it classes use one fold, and above five times it least squares.
_MOST_PRODUCTS = 5e8
_FEWEST_COLUMNS = 16  # fewer take as long, since reading the context is then the work
_LEAST_SQUARES_STRENGTHS = (100, 30, 10, 3, 1, 0.3, 0.1, 0.01)
_MOST_HELD_SCORES = 5e6

Folds: TypeAlias = list[tuple[Array, Array]]  # the numbers of the kept rows and of the held ones


class Design(NamedTuple):
    """The context's first column holds ones."""

    task: Task
    answers_N: Array  # the task's targets, which may have more axes
    valid_NK: Array
    context_NC: Array
    candidates_NKA: Array | None = None
    similarities_NKS: Array | None = None
    offsets_NK: Array | None = None  # added to the scores

    def take(self, rows: Array) -> "Design":
        return Design(self.task, *(None if part is None else part[rows] for part in self[1:]))  # type: ignore[arg-type]


class Solution(NamedTuple):
    weights_CA: Array
    gains_S: Array
    strength: float
    loss: float
    merit: float | None  # the task's, on the rows that were held out
    zero_shot: float = 0  # the weight of those scores


def fair_folds(task: Task, answers_N: Array, groups: Sequence[tuple[str, ...]]) -> Folds:
    """Questions that have one of their `groups` in common are never on both sides of a fold."""
    is_ungrouped = len(set(chain(*groups))) == sum(map(len, groups))
    can_deal = task.target == "class" and task.is_exclusive and is_ungrouped
    folds = []
    for kept, held in _dealt(answers_N) if can_deal else make_folds(groups, _FOLDS):
        fair = held[task.can_judge(answers_N[kept], answers_N[held])]
        folds += [(kept, fair)] * bool(len(fair))
    return folds


def _dealt(answers_N: Array) -> Iterator[tuple[Array, Array]]:
    """Each class is dealt out evenly. Else a fold lacks just those that it is then asked about."""
    shuffled_N = np.random.default_rng(0).permutation(len(answers_N))
    order_N = shuffled_N[np.argsort(answers_N[shuffled_N], kind="stable")]
    count = int(np.median(np.unique(answers_N, return_counts=True)[1]).clip(2, _FOLDS))
    fold_N = np.argsort(order_N) % count
    for fold in range(min(count, math.ceil(_ENOUGH_HELD_OUT * count / len(answers_N)))):
        yield np.flatnonzero(fold_N != fold), np.flatnonzero(fold_N == fold)


def solve(
    design: Design,
    groups: Sequence[tuple[str, ...]],
    classes: Sequence[str] = (),
    zero_shot: Callable[[], Array | None] = lambda: None,
) -> Solution:
    """`zero_shot` gives (N, K) scores to start from. A large problem does without them."""
    folds = fair_folds(design.task, design.answers_N, groups)
    if design.candidates_NKA is not None:
        return _iterate(design, folds, classes)
    (count, width), columns = design.context_NC.shape, design.valid_NK.shape[1]
    products = count * min(width, 2 * count) * max(columns, _FEWEST_COLUMNS)
    if products > _MOST_PRODUCTS:
        del folds[1:]
    if products > _FOLDS * _MOST_PRODUCTS:
        return _by_least_squares(design, folds, classes)

    context_NC, usual_K = design.context_NC, np.zeros(columns, np.float32)
    if not design.task.is_exclusive:  # or the penalty would make rare labels common
        constants = design._replace(context_NC=context_NC[:, :1])
        usual_K = _fit(constants, _UNVALIDATED_STRENGTH).astype(np.float32)
    design = design._replace(offsets_NK=np.tile(usual_K, (count, 1)))
    if is_wide := width > 2 * count:  # the weights lie in the span of the rows, so fit them there
        rows_NC = context_NC.astype(np.float64)
        factor_NN = np.linalg.cholesky(rows_NC @ rows_NC.T + 1e-8 * np.eye(count))
        design = design._replace(context_NC=factor_NN.astype(np.float32))
    found = _iterate(design, folds, classes, zero_shot())
    if is_wide:
        duals_NK = scipy.linalg.solve_triangular(factor_NN, found.weights_CA, "T", lower=True)
        found = found._replace(weights_CA=(rows_NC.T @ duals_NK).astype(np.float32))
    found.weights_CA[0] += usual_K
    return found


class _Try(NamedTuple):
    losses_N: Array  # of the held-out rows
    strength: float
    zero_shot: float
    fits: list[Array]  # of each fold
    scores_NK: Array


def _iterate(
    design: Design, folds: Folds, classes: Sequence[str], zero_shot_NK: Array | None = None
) -> Solution:
    def offset(gain: float) -> Design:
        if zero_shot_NK is None or design.offsets_NK is None:
            return design
        return design._replace(offsets_NK=design.offsets_NK + np.float32(gain) * zero_shot_NK)

    # Nothing was fitted to make these scores, so all rows can say what they are worth alone.
    whole = 0 if zero_shot_NK is None else max(0, _gains(design, zero_shot_NK[..., None])[0])
    strength, gain, merit, start = _UNVALIDATED_STRENGTH, float(whole), None, None
    if folds:
        held_N = np.concatenate([held for _, held in folds])
        judged = design.take(held_N)

        def attempt(strength: float, gain: float, starts: Sequence[Array | None]) -> _Try:
            started, fits, scores = offset(gain), [], []
            for (kept, held), start in zip(folds, starts, strict=True):
                fits.append(_fit(started.take(kept), strength, start))
                scores.append(_scores(started.take(held), fits[-1]))
            scores_NK = np.concatenate(scores)
            losses_N = _losses(judged, torch.from_numpy(scores_NK)).double().numpy()
            return _Try(losses_N, strength, gain, fits, scores_NK)

        best = attempt(_STRENGTHS[0], gain, [None] * len(folds))
        for weaker in _STRENGTHS[1:]:
            if (tried := attempt(weaker, gain, best.fits)).losses_N.sum() <= best.losses_N.sum():
                best = tried
            elif weaker <= 1:  # stronger ones differ so little that a rise may be noise
                break
        for less in (whole / 2, 0) if whole else ():
            tried = attempt(best.strength, less, best.fits)
            best = tried if is_surely_less(tried.losses_N, best.losses_N) else best
        strength, gain, start = best.strength, float(best.zero_shot), best.fits[0]
        scores_NK = np.where(judged.valid_NK, best.scores_NK, -np.inf)
        merit = design.task.merit(scores_NK, judged.answers_N, classes)
    x = _fit(started := offset(gain), strength, start)
    loss = _mean_loss(design, _scores(started, x))
    return Solution(*_unpack(design, x), strength, loss, merit, gain)


def is_surely_less(losses_N: Array, others_N: Array) -> bool:
    """By more than two standard errors of the rows' differences."""
    savings_N = others_N - losses_N
    return bool(savings_N.sum() > 2 * savings_N.std() * math.sqrt(len(savings_N)))


def _gains(design: Design, parts_NKS: Array) -> Array:
    """The weights of the best sum of these scores."""
    nothing = {"context_NC": design.context_NC[:, :0], "candidates_NKA": parts_NKS[..., :0]}
    return _fit(design._replace(**nothing, similarities_NKS=parts_NKS), 1)  # type: ignore[arg-type]


def _by_least_squares(design: Design, folds: Folds, classes: Sequence[str]) -> Solution:
    """Its scores are no logits, so the held-out questions also set their scale and their zero."""
    task, columns = design.task, design.valid_NK.shape[1]
    rows_N = np.arange(len(design.answers_N))
    [(kept, held)] = folds or [(rows_N, rows_N)]
    judged = design.take(held[:: int(len(held) * columns / _MOST_HELD_SCORES) + 1])
    gram_CC, sums_CK = _normal_equations(design, kept)
    values_C, axes_CC = np.linalg.eigh(gram_CC)
    context_NC, turned_CK = judged.context_NC @ axes_CC, axes_CC.T @ sums_CK

    def held_out(strength: float) -> Array:
        scores_NK: Array = context_NC / (values_C.clip(0) + strength) @ turned_CK
        return scores_NK

    strengths = _LEAST_SQUARES_STRENGTHS if folds else (1,)
    merits = {s: task.merit(held_out(s), judged.answers_N, classes) for s in strengths}
    strength = max(merits, key=merits.__getitem__)
    scores_NK = held_out(strength)
    spread = max(float(scores_NK.std()), 1e-12)
    parts_NK2 = np.stack([scores_NK / spread, np.ones_like(scores_NK)], -1)
    scale, zero = gains_2 = _gains(judged, parts_NK2).astype(np.float32)
    others = _normal_equations(design, np.setdiff1d(rows_N, kept))
    gram_CC += others[0] + strength * np.eye(len(gram_CC))
    weights_CK = (scale / spread * np.linalg.inv(gram_CC)).astype(np.float32) @ (
        sums_CK + others[1]
    )
    weights_CK[0] += zero
    loss = _mean_loss(judged, parts_NK2 @ gains_2)
    merit = merits[strength] if folds else None
    return Solution(weights_CK, np.empty(0, np.float32), strength, loss, merit)


def _normal_equations(design: Design, rows_N: Array) -> tuple[Array, Array]:
    context_NC = design.context_NC[rows_N]
    right_NK = as_columns(design.answers_N[rows_N], design.valid_NK.shape[1])
    return context_NC.T @ context_NC, (right_NK.T @ context_NC).T


def as_columns(answers_N: Array, columns: int) -> "scipy.sparse.csr_array":
    """(N, K): a task's targets, for least squares."""
    if answers_N.ndim > 1:
        return scipy.sparse.csr_array(answers_N)
    ones_N, places = np.ones(len(answers_N), np.float32), (np.arange(len(answers_N)), answers_N)
    return scipy.sparse.csr_array((ones_N, places), (len(answers_N), columns))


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
    return scores_NK if design.offsets_NK is None else scores_NK + design.offsets_NK


def _losses(design: Design, scores_NK: torch.Tensor) -> torch.Tensor:
    return design.task.loss(scores_NK, *map(torch.from_numpy, (design.valid_NK, design.answers_N)))


def _mean_loss(design: Design, scores_NK: Array) -> float:
    return float(_losses(design, torch.from_numpy(scores_NK)).mean(dtype=torch.float64))


def _fit(design: Design, strength: float, start: Array | None = None) -> Array:
    count, start = len(design.answers_N), np.zeros(_size(design)) if start is None else start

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
