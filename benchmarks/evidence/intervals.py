"""How often the 95% intervals hold the truth, in generated splits whose truth is known.

python -m benchmarks.evidence.intervals
"""

from functools import partial
from itertools import compress

import numpy as np

from reelcache.features.annotations import Question
from reelcache.features.datasets import task_of
from reelcache.features.tasks.metrics import bootstrap_interval


def groups(count, a, b, rng, size=8, is_lead=False):
    """Each group's accuracy is drawn from Beta(a, b). A size of None is drawn too."""
    sizes = [size] * count if size else np.ceil(rng.lognormal(1.5, 1.2, count)).astype(int)
    group_N = np.repeat(np.arange(count), sizes)
    rows = [
        Question(str(n), "val", "", (str(n),), (), 1, group=str(g)) for n, g in enumerate(group_N)
    ]
    odds = [rng.beta(a, b, count)[group_N]] + [np.full(len(rows), 0.7)] * is_lead
    return "choices", rows, odds, 100 * a / (a + b) - 70 * is_lead


def pairs(objects, count, rng):
    """Three questions on each pair, whose two objects each add or take 22 points."""
    pair_N2 = np.array([rng.choice(objects, 2, replace=False) for _ in range(count)]).repeat(3, 0)
    rows = [Question(str(n), "val", "", tuple(map(str, p)), (), 1) for n, p in enumerate(pair_N2)]
    return "pairs", rows, [0.55 + rng.choice([-0.22, 0.22], objects)[pair_N2].sum(1)], 55


WORLDS = {
    "30 items, 90% right": partial(groups, 30, 9, 1, size=1),
    "5 groups of 8 that vary around 75%": partial(groups, 5, 3, 1),
    "5 groups of unequal size": partial(groups, 5, 3, 1, size=None),
    "5 groups, most all right or all wrong": partial(groups, 5, 0.2, 0.05),
    "The lead over a rival, in 5 groups": partial(groups, 5, 3, 1, is_lead=True),
    "The lead over a rival, on 30 items": partial(groups, 30, 9, 1, size=1, is_lead=True),
    "30 groups of 8 that vary around 75%": partial(groups, 30, 3, 1),
    "30 pairs of 10 objects": partial(pairs, 10, 30),
}


def coverages(draws):
    """By world, the percentage of intervals that hold the truth, and their mean width."""
    found = {}
    for name, world in WORLDS.items():
        rng, outcomes = np.random.default_rng(0), []
        for _ in range(draws):
            kind, rows, odds, truth = world(rng)
            said = [
                {q.id: int(x) for q, x in zip(rows, rng.random(len(p)) < p, strict=True)}
                for p in odds
            ]
            low, high = bootstrap_interval(kind, rows, *said)
            outcomes.append((100 * (low <= truth <= high), high - low))
        found[name] = np.mean(outcomes, 0).round(1).tolist()
    return found


def labels(count, rng, size=1, shift=1.5):
    """Five labels, each on 30% of the items, whose scores are `shift` deviations higher."""
    shift_N1 = rng.normal(shift, 0.5 * (size > 1), count).repeat(size)[:, None]
    has_NK = rng.random((count * size, 5)) < 0.3
    truths = [{"labels": tuple(compress("abcde", has_K))} for has_K in has_NK]
    return "labels", truths, size, has_NK * shift_N1 + rng.normal(size=has_NK.shape)


def numbers(count, rng, size=1, freedom=30):
    """Errors from Student's t. Each group also has an offset of its own."""
    offsets_N = rng.normal(0, size > 1, count).repeat(size)
    errors_N = offsets_N + rng.standard_t(freedom, count * size)
    return "number", [{"target": 0.0}] * len(errors_N), size, errors_N


GRADED = {
    "mAP of 30 items": partial(labels, count=30),
    "mAP of 30 items, by random scores": partial(labels, count=30, shift=0),
    "mAP of 300 items": partial(labels, count=300),
    "mAP of 5 groups of 8": partial(labels, count=5, size=8),
    "MAE of 30 items": partial(numbers, count=30),
    "MAE of 30 items, with heavy tails": partial(numbers, count=30, freedom=2),
    "MAE of 5 groups of 8": partial(numbers, count=5, size=8),
}


def graded_coverages(draws, large=20_000):
    """Likewise. The truth is the metric of a `large` number of items or groups."""

    def drawn(kind, truths, size, said):
        rows = [
            Question(str(n), "val", "", (str(n),), group=str(n // size), **truth)
            for n, truth in enumerate(truths)
        ]
        return kind, rows, {row.id: x for row, x in zip(rows, said, strict=True)}

    found = {}
    for name, world in GRADED.items():
        rng, outcomes = np.random.default_rng(0), []
        kind, rows, said = drawn(*world(count=large, rng=rng))
        truth = task_of(kind).metric.value([[row] for row in rows], said, "abcde")
        for _ in range(draws):
            low, high = bootstrap_interval(*drawn(*world(rng=rng)), classes="abcde")
            outcomes.append((100 * (low <= truth <= high), high - low))
        found[name] = np.mean(outcomes, 0).round(1).tolist()
    return found


if __name__ == "__main__":
    for name, (share, width) in (coverages(draws=1000) | graded_coverages(draws=400)).items():
        print(f"| {name} | {share} | {width:g} |")
