"""The views of a stage's row, which are its poolings over time and its layers, and their weights.

Axes: N questions, V views, T steps in time, D a view's width, K targets.
"""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.common.rows import Array, layer_name
from reelcache.train.data.batches import mean_vector
from reelcache.train.interface import Input
from reelcache.train.probe.solver import Folds, is_surely_less

OVER_TIME = ("trend", "arc", "spread", "speed")
_LEAST_SHARE = 0.05  # of the largest
_USUAL_ROWS = 10  # the usual shares count for as much as so many held-out rows


def _layers(stage: str, stored: Collection[str]) -> list[str]:
    prefix = f"{stage}.{layer_name('')}"
    numbers = (name.removeprefix(prefix) for name in stored if name.startswith(prefix))
    return [layer_name(number) for number in sorted(filter(str.isdecimal, numbers), key=int)]


def view_names(stage: str, stored: Collection[str]) -> list[str]:
    return ["mean", *_layers(stage, stored), *OVER_TIME]


def views_input(stage: str, stored: Collection[str]) -> Input:
    """Its rows are (V, D), in the order of `view_names`. Zeros pad the narrower views."""
    means = (stage, *(f"{stage}.{layer}" for layer in _layers(stage, stored)))
    timed = [f"{stage}.windows"] * (f"{stage}.windows" in stored)  # of sound; else the main array
    return Input((*means, *timed), convert=partial(_pool, len(means)))


def _pool(means: int, _: object, row: Array, *others: Array) -> Array:
    views = [mean_vector(_, array) for array in (row, *others)[:means]]
    [timed] = others[means - 1 :] or [row]
    if timed.ndim > 1:
        steps_TD = timed.reshape(-1, timed.shape[-1]).astype(np.float32)
        steps_TD -= steps_TD.mean(0)
        count = len(steps_TD)
        # Half a wave sets the start against the end, and a whole one both against the middle.
        waves_2T = np.cos(np.outer([1, 2], np.pi * (np.arange(count) + 0.5) / count), dtype="f4")
        views += [*(waves_2T @ steps_TD / count), np.sqrt(np.square(steps_TD).mean(0))]
        views.append(np.abs(np.diff(steps_TD, axis=0)).sum(0) / count / 2)
    views_VD = np.zeros((len(views), max(map(len, views))), np.result_type(row, np.float16))
    for place, view_D in zip(views_VD, views, strict=True):
        place[: len(view_D)] = view_D
    return views_VD


def weigh(views: Sequence[Array], usual_V: Array, targets_NK: Array, folds: Folds) -> Array:
    """The views' shares under which a ridge regression best predicts the held-out targets.

    The `usual_V` shares stand unless others beat them by more than luck would. The regression
    works on the (N, N) products of each view, so a try costs the same however wide they are.
    """
    kernels_VNN = np.stack([view_ND @ view_ND.T for view_ND in views])

    def judge(weights_V: Array) -> tuple[Array, Array]:
        """Each held-out row's squared error, and the slopes of their sum."""
        kernel_NN = np.tensordot(weights_V.astype(np.float32), kernels_VNN, 1)
        errors, duals, adjoints = [], [], []
        for kept, held in folds:
            factor = scipy.linalg.cho_factor(
                kernel_NN[kept][:, kept] + np.eye(len(kept), dtype="f4"), check_finite=False
            )
            mean_K, across = targets_NK[kept].mean(0), kernel_NN[held][:, kept]
            dual_NK, adjoint_NK = np.zeros((2, *targets_NK.shape), np.float32)
            dual_NK[kept] = scipy.linalg.cho_solve(factor, targets_NK[kept] - mean_K)
            adjoint_NK[held] = across @ dual_NK[kept] + mean_K - targets_NK[held]
            adjoint_NK[kept] = -scipy.linalg.cho_solve(factor, across.T @ adjoint_NK[held])
            errors.append(np.square(adjoint_NK[held]).sum(1, dtype=np.float64))
            duals.append(dual_NK)
            adjoints.append(adjoint_NK)
        slopes_NN = 2 * np.hstack(adjoints) @ np.hstack(duals).T
        return np.concatenate(errors), np.tensordot(kernels_VNN, slopes_NN, 2)

    def best(mixes_MV: Array, start_M: Array, steps: int) -> tuple[Array, Array]:
        """The best sum of these mixes, and its errors. Squares keep their weights positive."""
        tried = []

        def loss(roots_M: Array) -> tuple[float, Array]:
            errors_N, slopes_V = judge(weights_V := roots_M**2 @ mixes_MV)
            tried.append((weights_V, errors_N))
            return errors_N.sum(), 2 * roots_M * (mixes_MV @ slopes_V)

        options, bounds = {"maxfun": steps, "ftol": 1e-3}, [(0.01, 10)] * len(start_M)
        scipy.optimize.minimize(loss, np.sqrt(start_M), jac=True, bounds=bounds, options=options)
        return min(tried, key=lambda found: found[1].sum())

    plain_V, plain_N = best(usual_V[None], np.ones(1), 6)
    is_flat_V = ~kernels_VNN.any((1, 2))
    start_V = np.maximum(plain_V, plain_V.max() / 4)
    found_V, found_N = best(np.diag(~is_flat_V).astype(float), start_V, 15)
    if not is_surely_less(found_N, plain_N):
        return usual_V
    found_V = len(found_N) * found_V / found_V.sum() + _USUAL_ROWS * usual_V / usual_V.sum()
    found_V[found_V < _LEAST_SHARE * found_V.max()] = 0
    # Halfway to equal shares: squared errors lean on one view further than the task's loss does.
    shares_V: Array = np.sqrt(found_V) * usual_V.sum() / np.sqrt(found_V).sum()
    return shares_V
