"""The figure that judges a task's predictions, and its 95% interval.

Axes: U units that each earn points, G independent groups of them, K classes, R resamples.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array

Predictions: TypeAlias = Mapping[str, Any]  # by question id, what `Task.decide` makes of scores
Units: TypeAlias = Sequence[Sequence[Question]]  # usually one question each

_RESAMPLES = 10_000
_MOST_KINDS = 1000  # of groups; beyond that, those that are nearly equal are drawn together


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


class Metric:
    """The mean of the points that units earn. As it stands: in percent, and higher is better."""

    name: str  # the key in a result
    title: str  # within a sentence
    unit = "%"

    def points(self, units: Units, predictions: Predictions, classes: Sequence[str]) -> Array:
        raise NotImplementedError

    def value(self, units: Units, predictions: Predictions, classes: Sequence[str]) -> float:
        return float(self.points(units, predictions, classes).mean())

    def chance(self, units: Units, classes: Sequence[str]) -> float | None:
        """The value of random guesses, if there is such a thing."""
        return None

    def lead(self, ours: float, theirs: float) -> float:
        """Positive where ours is the better."""
        return ours - theirs

    def most(self, points_U: Array) -> float:
        """What a unit that is not among these could earn, or lead by."""
        return 100

    def bias(self, count: int, value: float) -> float:
        """By how much so few units may flatter."""
        return 0

    def rounded(self, value: float) -> float:
        return round(float(value), 2)

    def text(self, value: float) -> str:
        """Without the unit."""
        return f"{value:.2f}"

    def signed(self, value: float) -> str:
        return "+" * (value >= 0) + self.text(value)

    @property
    def heading(self) -> str:
        return self.title.capitalize() if self.title.islower() else self.title

    def interval(
        self,
        units: Units,
        dependence: Dependence,
        runs: Sequence[Predictions],
        baselines: Sequence[Predictions],
        classes: Sequence[str],
    ) -> tuple[float, float]:
        """Of the mean value over `runs`, or of its lead over that of any `baselines`."""
        points_U = np.mean([self.points(units, run, classes) for run in runs], axis=0)
        if baselines:
            theirs_U = np.mean([self.points(units, run, classes) for run in baselines], axis=0)
            points_U = self.lead(1, 0) * (points_U - theirs_U)
        most = self.most(points_U)
        low, high = mean_interval(points_U, dependence, -most if baselines else 0, most)
        return low if baselines else max(0, low - self.bias(len(units), (low + high) / 2)), high


class Accuracy(Metric):
    name = title = "accuracy"

    def points(self, units: Units, predictions: Predictions, classes: Sequence[str]) -> Array:
        return np.array([100.0 * all(predictions[q.id] == q.answer for q in u) for u in units])

    def chance(self, units: Units, classes: Sequence[str]) -> float:
        """An answer that is no class cannot be guessed."""
        odds = (
            np.prod([((q.answer or 0) >= 0) / len(classes or q.choices or q.media) for q in unit])
            for unit in units
        )
        return 100 * float(sum(odds)) / len(units)


class MeanAveragePrecision(Metric):
    """Over the labels that some unit has. One that is no class has the probability 0."""

    name, title = "map", "mAP"

    def points(self, units: Units, predictions: Predictions, classes: Sequence[str]) -> Array:
        return precision_points(*self.table(units, predictions, classes)[1:])

    def chance(self, units: Units, classes: Sequence[str]) -> float:
        """What random scores earn on average, which on few units is over a label's share."""
        count, alone = len(units), _lone_precision(len(units))
        having_K = np.array([*Counter(n for [q] in units for n in q.labels or ()).values()])
        precisions_K = alone + (having_K - 1) / max(1, count - 1) * (1 - alone)
        return 100 * float(precisions_K.sum()) / max(1, len(having_K))

    def bias(self, count: int, value: float) -> float:
        """Each hit counts in its own precision."""
        return _lone_precision(count) * (100 - value)

    def table(
        self, units: Units, predictions: Predictions, classes: Sequence[str]
    ) -> tuple[list[str], Array, Array]:
        """The K labels that occur, their probabilities (U, K), and which units have them."""
        questions = [question for [question] in units]
        names = sorted({name for question in questions for name in question.labels or ()})
        places = {name: place for place, name in enumerate(classes)}
        said_UK = np.pad([predictions[question.id] for question in questions], ((0, 0), (0, 1)))
        return names, said_UK[:, [places.get(n, -1) for n in names]], multi_hot(questions, names)


class MeanAbsoluteError(Metric):
    name, title, unit = "mae", "MAE", ""

    def points(self, units: Units, predictions: Predictions, classes: Sequence[str]) -> Array:
        errors_U: Array = np.abs([predictions[q.id] - q.target for [q] in units])
        return errors_U

    def lead(self, ours: float, theirs: float) -> float:
        return theirs - ours

    def most(self, points_U: Array) -> float:
        """Errors have no bound, so this is a guess: twice the largest."""
        return 2 * float(np.abs(points_U).max())

    def rounded(self, value: float) -> float:
        return float(f"{value:.6g}")

    def text(self, value: float) -> str:
        return np.format_float_positional(value, 4, fractional=False, trim="-")


def _lone_precision(count: int) -> float:
    """The mean precision of a single hit at a random rank."""
    return float((1 / np.arange(1, count + 1)).mean())


def multi_hot(questions: Sequence[Question], names: Sequence[str]) -> Array:
    places = {name: place for place, name in enumerate(names)}
    has_NK = np.zeros((len(questions), len(names)), bool)
    for has_K, question in zip(has_NK, questions, strict=True):
        has_K[[places[name] for name in question.labels or () if name in places]] = True
    return has_NK


def precision_points(scores_UK: Array, has_UK: Array) -> Array:
    """Each unit's influence on the mAP, plus the mAP: points that vary as a mean's would.

    Tied scores share the precision at their end. A label that no unit has is left out.
    """
    count, occurring = len(has_UK), np.flatnonzero(has_UK.any(0))
    points_U = np.zeros(count)
    for label in occurring:
        has_U = has_UK[:, label]
        level_U = np.unique(-scores_UK[:, label], return_inverse=True)[1]  # L levels, best first
        hits_L, ranks_L = np.bincount(level_U, has_U), np.bincount(level_U).cumsum()
        precisions_L = hits_L.cumsum() / ranks_L
        average = hits_L @ precisions_L / hits_L.sum()
        # A unit counts in the precision of every hit that is not ranked above it.
        shares_2L = np.stack([hits_L, hits_L * precisions_L]) / ranks_L
        as_hit_U, as_any_U = shares_2L[:, ::-1].cumsum(1)[:, ::-1][:, level_U]
        influence_U = has_U * (precisions_L[level_U] - average + as_hit_U) - as_any_U
        points_U += average + count / hits_L.sum() * influence_U
    return 100 * points_U / max(1, len(occurring))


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
    step = sums_G.std() / (50 if len(np.unique(sums_G)) > _MOST_KINDS else 1e9) or 1
    centred_G = ((sums_G - sums_G.mean()) / step).round() * step + sums_G.mean()
    kinds, counts = np.unique(np.c_[centred_G, sizes_G], axis=0, return_counts=True)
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
