"""The figure that judges a task's predictions, and its 95% interval.

Axes: U units that each earn points, G independent groups of them, R resamples.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array

Predictions: TypeAlias = Mapping[str, Any]  # by question id, what `Task.decide` makes of scores
Units: TypeAlias = Sequence[Sequence[Question]]  # usually one question each

_RESAMPLES = 10_000


class Dependence(NamedTuple):
    """Which units would be right or wrong together."""

    group_U: Array  # numbered from 0
    objects: Sequence[Sequence[Hashable]] = ()  # of each unit; pairs share them across groups

    @classmethod
    def of(cls, ties: Sequence[Iterable[Hashable]], objects: Sequence[Sequence[Hashable]]) -> Self:
        """Units with one of their `ties` in common, directly or through others, are one group."""
        tied_UT = _incidence(enumerate(ties))
        graph = scipy.sparse.block_array([[None, tied_UT], [tied_UT.T, None]])
        return cls(scipy.sparse.csgraph.connected_components(graph)[1][: len(ties)], objects)


class Accuracy:
    """A task with another metric overrides these."""

    name = "accuracy"  # the key in a result

    def value(self, units: Units, predictions: Predictions) -> float:
        return float(self._points(units, [predictions]).mean())

    def lead(self, ours: float, theirs: float) -> float:
        """Positive where ours is the better."""
        return ours - theirs

    def chance(self, units: Units, classes: Sequence[str]) -> float:
        """The value of random guesses. An answer that is no class cannot be guessed."""
        odds = (
            np.prod([((q.answer or 0) >= 0) / len(classes or q.choices or q.media) for q in unit])
            for unit in units
        )
        return 100 * float(sum(odds)) / len(units)

    def interval(
        self,
        units: Units,
        dependence: Dependence,
        runs: Sequence[Predictions],
        baselines: Sequence[Predictions],
    ) -> tuple[float, float]:
        """Of the mean value over `runs`, or of its lead over that of any `baselines`."""
        points_U = self._points(units, runs)
        if baselines:
            return mean_interval(points_U - self._points(units, baselines), dependence, -100, 100)
        return mean_interval(points_U, dependence, 0, 100)

    def _points(self, units: Units, runs: Sequence[Predictions]) -> Array:
        right = [[all(run[q.id] == q.answer for q in unit) for unit in units] for run in runs]
        points_U: Array = 100 * np.mean(right, axis=0)
        return points_U


def mean_interval(
    values_U: Array, dependence: Dependence, least: float, most: float
) -> tuple[float, float]:
    """A Bayesian bootstrap over groups, with one more group at the extreme that each end fears.

    A few groups may all have missed the bad case, which resampling them alone can never show.
    For single items that are right or wrong, this is the Clopper-Pearson interval.
    """
    sums_G, sizes_G = np.bincount(dependence.group_U, values_U), np.bincount(dependence.group_U)
    if len(sizes_G) == 1:
        return least, most
    # Equal groups are drawn together, which is quick, and blind to the order of the rows.
    kinds, counts = np.unique(np.c_[sums_G.round(6), sizes_G], axis=0, return_counts=True)
    rng, totals_2R = np.random.default_rng(0), np.zeros((2, _RESAMPLES))
    for kind_2, count in zip(kinds, counts, strict=True):
        totals_2R += kind_2[:, None] * rng.standard_gamma(count, _RESAMPLES)
    unseen_R = np.average(sizes_G, weights=sizes_G) * rng.standard_exponential(_RESAMPLES)
    mean = float(values_U.mean())
    widening = _widening(sums_G - mean * sizes_G, dependence)

    def end(extreme: float, percent: float) -> float:
        means_R = (totals_2R[0] + extreme * unseen_R) / (totals_2R[1] + unseen_R)
        reach = widening * (np.percentile(means_R, percent) - mean)
        return float(np.clip(mean + reach, least, most))

    return end(least, 2.5), end(most, 97.5)


def _widening(residuals_G: Array, dependence: Dependence) -> float:
    """By how much the standard error grows where groups that share an object err alike."""
    if not dependence.objects or not residuals_G.any():
        return 1
    has_GO = _incidence(zip(dependence.group_U.tolist(), dependence.objects, strict=True))
    shared = np.square(residuals_G @ has_GO).sum() - (np.square(residuals_G) @ has_GO).sum()
    shared *= 1 + 10 / has_GO.shape[1]  # from few objects, that estimate is low and unsure
    return float(np.sqrt(1 + max(0, shared) / np.square(residuals_G).sum()))


def _incidence(rows: Iterable[tuple[int, Iterable[Hashable]]]) -> Any:
    """A sparse matrix with a column for each name, and 1 where a row has that name."""
    columns: dict[Hashable, int] = {}
    places = {(row, columns.setdefault(n, len(columns))) for row, names in rows for n in names}
    return scipy.sparse.csr_array((np.ones(len(places)), np.array([*places]).T))
