"""CF-PACR's equations and the paper's analyses. Scores are raw logits, one for each candidate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.rows import Array
from reelcache.train.pacs.settings import Fusion
from reelcache.train.pacs.tasks import has_materials, material_class, material_pair
from reelcache.train.runs.folder import Result
from reelcache.train.scored import Scored, estimate, paired_gain

TAUS = tuple(step / 10 for step in range(11))
PAPER_TAU = 0.6
CAUTIOUS_TAU = 0.25  # of the branches trained apart, where no rows are held out
_HARMLESS_TAUS = tuple(step / 20 for step in range(11))  # beyond a half, little vision is left
_AFFORDABLE_POINTS = 0.9


def fuse(visual: Tensor, audiovisual: Tensor, fusion: Fusion) -> Tensor:
    """h of Eq. 2. With the constant d for `audiovisual`, this is the counterfactual score."""
    if fusion == "sum":
        return visual + audiovisual
    if fusion == "logsum":
        return F.logsigmoid(visual + audiovisual)
    log_product = F.logsigmoid(visual) + F.logsigmoid(audiovisual)
    return log_product - F.softplus(log_product)


def cfpacr_losses(
    visual_BK: Tensor, audiovisual_BK: Tensor, d: Tensor, answer_B: Tensor, fusion: Fusion
) -> tuple[Tensor, Tensor, Tensor]:
    """The factual and counterfactual cross-entropies (Eq. 9) and the KL term (Eq. 10)."""
    factual_BK = fuse(visual_BK, audiovisual_BK, fusion)
    return (
        F.cross_entropy(factual_BK, answer_B),
        F.cross_entropy(fuse(visual_BK, d, fusion), answer_B),
        _kl_term(factual_BK, visual_BK, d, fusion),
    )


def _kl_term(factual_BK: Tensor, visual_BK: Tensor, d: Tensor, fusion: Fusion) -> Tensor:
    """It only sets d. Let into the branches, it would pull the factual scores towards the bias."""
    log_q_BK = fuse(visual_BK.detach(), d, fusion).log_softmax(-1)
    log_p_BK = factual_BK.detach().log_softmax(-1)
    return F.kl_div(log_q_BK, log_p_BK, reduction="batchmean", log_target=True)


def fit_d(visual_NK: Tensor, audiovisual_NK: Tensor, fusion: Fusion) -> Tensor:
    """d for frozen branches, by the KL term alone.

    Where the visual scores mislead, the cross-entropy would drive d up until the counterfactual
    scores are flat, and leave nothing to subtract.
    """
    factual_NK, classes = fuse(visual_NK, audiovisual_NK, fusion), visual_NK.shape[1]
    d = visual_NK.new_zeros(classes if classes > 2 else 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([d], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        kl = _kl_term(factual_NK, visual_NK, d, fusion)
        kl.backward()
        return kl

    optimizer.step(loss)
    return d.detach()


def effect_outputs(
    visual_BK: Tensor, audiovisual_BK: Tensor, d: Tensor, tau: Tensor | float, fusion: Fusion
) -> dict[str, Tensor]:
    """Every score of Fig. 5; "scores" is the total indirect effect (Eq. 8)."""
    factual_BK = fuse(visual_BK, audiovisual_BK, fusion)
    counterfactual_BK = fuse(visual_BK, d, fusion)
    return {
        "scores": factual_BK - tau * counterfactual_BK,
        "visual": visual_BK,
        "audiovisual": audiovisual_BK,
        "factual": factual_BK,
        "counterfactual": counterfactual_BK,
    }


def with_tau(scored: Scored, tau: float, factual: str = "factual") -> Scored:
    """The same rows under another τ, which needs no second pass through the network."""
    scores_NK: Array = scored.outputs[factual] - tau * scored.outputs["counterfactual"]
    return replace(scored, outputs={**scored.outputs, "scores": scores_NK})


def tau_curve(scored: Scored) -> list[float]:
    """The accuracy at each of `TAUS`."""
    return [100 * float(with_tau(scored, tau).correct.mean()) for tau in TAUS]


def best_tau(selection: Scored) -> float:
    """Ties go to the smaller τ."""
    return TAUS[int(np.argmax(tau_curve(selection)))]


def harmless_tau(selection: Scored) -> float:
    """The largest τ that should cost under a point on rows like these.

    Held-out training rows share the bias, so they can show what subtracting costs, and never what
    it gains. Counting their changed answers would be too noisy, so each candidate's chance of
    being right is first fitted to the two branches' scores.
    """
    logits_NK2 = np.stack([selection.outputs[name] for name in ("factual", "counterfactual")], -1)
    rows_N, answers_N = np.arange(len(logits_NK2)), [q.answer or 0 for q in selection.questions]

    def loss(weights_2: Array) -> float:
        log_p_NK = scipy.special.log_softmax(logits_NK2 @ weights_2, axis=1)
        return float(np.square(weights_2 - [1, 0]).sum() - log_p_NK[rows_N, answers_N].sum())

    p_NK = scipy.special.softmax(logits_NK2 @ scipy.optimize.minimize(loss, [1.0, 0.0]).x, axis=1)
    expected_T = np.array(
        [100 * p_NK[rows_N, (logits_NK2 @ [1, -tau]).argmax(1)].mean() for tau in _HARMLESS_TAUS]
    )
    is_harmless_T = np.maximum.accumulate(expected_T[0] - expected_T) <= _AFFORDABLE_POINTS
    return _HARMLESS_TAUS[int(is_harmless_T.sum()) - 1]


_MINIMUM_ROWS = 10  # the median support of a material pair in PACS's val
_CASES = 4  # corrected ones, and as many broken ones


def material_figures(scored: Scored, data: Annotations) -> Result:
    answers_N = np.array([question.answer for question in scored.questions])
    recalls = [scored.correct[answers_N == answer].mean() for answer in np.unique(answers_N)]
    listed = [
        scored.predictions[q.id] in map(material_class, data.media[q.media[0]].labels)
        for q in scored.questions
    ]
    return {"macro_accuracy": _percent(recalls), "any_material_accuracy": _percent(listed)}


def effect_figures(scored: Scored, tau: float, backbone: str | None) -> Result:
    """τ = 0, which is the paper's "w/o CF", always stands beside the debiased accuracy.

    The gain is over the `backbone`: the output of a model that was trained alone, if there is one.
    """
    rival = with_tau(scored, 0)
    figures: Result = {"tau": tau, "without_cf": estimate([rival])}
    if backbone:
        rival = scored.by_output(backbone)
        figures["backbone"] = estimate([rival])
    return figures | {"gain": paired_gain([scored], [rival])}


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
