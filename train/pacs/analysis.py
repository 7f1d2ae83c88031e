"""The paper's analyses of CF-PACR, and the further accuracies of the 18-way task."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from reelcache.features.annotations import Annotations, Question
from reelcache.train.pacs.effects import TAUS, tau_curve, with_tau
from reelcache.train.pacs.tasks import has_materials, material_class, material_pair
from reelcache.train.runs.scored import Scored, paired_gain

_MINIMUM_ROWS = 10  # the median support of a material pair in PACS's val
_CASES = 4  # corrected ones, and as many broken ones


def material_figures(scored: Scored, data: Annotations) -> dict[str, Any]:
    answers_N = np.array([question.answer for question in scored.questions])
    recalls = [scored.correct[answers_N == answer].mean() for answer in np.unique(answers_N)]
    listed = [
        scored.predictions[q.id] in map(material_class, data.media[q.media[0]].labels)
        for q in scored.questions
    ]
    return {"macro_accuracy": _percent(recalls), "any_material_accuracy": _percent(listed)}


def effect_figures(scored: Scored, tau: float, backbone: str | None) -> dict[str, Any]:
    """τ = 0, which is the paper's "w/o CF", always stands beside the debiased accuracy.

    The gain is over the `backbone`: the output of a model that was trained alone, if there is one.
    """
    rivals = {"without_cf": with_tau(scored, 0)}
    if backbone:
        rivals["backbone"] = scored.by_output(backbone)
    return {
        "tau": tau,
        **{
            name: {"accuracy": s.accuracy(), "interval": s.interval()} for name, s in rivals.items()
        },
        "gain": paired_gain([scored], [rivals.get("backbone", rivals["without_cf"])]),
    }


def analyse_effects(
    report: Scored,
    select: Scored | None,
    tau: float,
    training: Sequence[Question],
    data: Annotations,
) -> dict[str, Any]:
    """Figures 4 to 6 of the paper."""
    report = report.take([row for row, q in enumerate(report.questions) if q.answer is not None])
    factual = with_tau(report, 0)
    corrected = np.flatnonzero(report.correct & ~factual.correct)[:_CASES]
    broken = np.flatnonzero(factual.correct & ~report.correct)[:_CASES]
    curves = {"select": select, "report": report}
    analysis = {
        "tau": tau,
        "tau_curve": {
            "tau": list(TAUS),
            **{
                name: rows and [round(x, 2) for x in tau_curve(rows)]
                for name, rows in curves.items()
            },
        },
        "cases": [report.questions[row].id for row in (*corrected, *broken)],
    }
    if has_materials(data):
        analysis["material_pairs"] = _gains_by_material_pair(report, training, data)
    return analysis


def training_pair_counts(
    training: Sequence[Question], data: Annotations
) -> Counter[tuple[str, ...]]:
    """How many distinct pairs of objects show each combination of materials."""
    distinct = {frozenset(question.media): question for question in training}
    return Counter(material_pair(question, data) for question in distinct.values())


def _gains_by_material_pair(
    report: Scored, training: Sequence[Question], data: Annotations
) -> dict[str, Any]:
    rows_of = defaultdict(list)
    for row, question in enumerate(report.questions):
        rows_of[material_pair(question, data)].append(row)
    groups = {
        pair: report.take(rows) for pair, rows in rows_of.items() if len(rows) >= _MINIMUM_ROWS
    }
    gains = {pair: s.accuracy() - with_tau(s, 0).accuracy() for pair, s in groups.items()}
    ranked = sorted(gains, key=lambda pair: (-gains[pair], pair))
    support = training_pair_counts(training, data)

    def describe(pair: tuple[str, ...]) -> dict[str, Any]:
        after, before = groups[pair], with_tau(groups[pair], 0)
        gain = paired_gain([after], [before])
        return {
            "materials": list(pair),
            "rows": len(after.questions),
            "training_pairs": support[pair],
            "before": before.accuracy(),
            "after": after.accuracy(),
            "gain": gain["points"],
            "interval": gain["interval"],
        }

    return {
        "minimum_rows": _MINIMUM_ROWS,
        "gains": [describe(pair) for pair in ranked[:10] if gains[pair] > 0],
        "losses": [describe(pair) for pair in ranked[::-1][:5] if gains[pair] < 0],
    }


def _percent(values: Sequence[Any]) -> float:
    return round(100 * float(np.mean(values)), 2)
