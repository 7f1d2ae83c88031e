from math import log

import numpy as np
import pytest
import torch

from reelcache.features.annotations import Question
from reelcache.train.pacs import effects
from reelcache.train.scored import Scored

LN2, LN3, LN9 = log(2), log(3), log(9)

# Worked out on paper with d = 0 and τ = 0.6: the fusion, both branches and the label; then
# exp F, exp G, the three losses, the total indirect effect and the KL term's gradient to d.
KNOWN = {
    "A": (
        ("sum", [LN9, 0], [0, LN3], 1),
        ([9, 3], [9, 1], [1.386294, 2.302585, 0.092332], [0.878890, 1.098612], [0.15, -0.15]),
    ),
    "B": (
        ("logsum", [LN3, -LN3], [-LN2, LN2], 1),
        (
            [3 / 5, 2 / 5],
            [3 / 4, 1 / 4],
            [0.916291, 1.386294, 0.054115],
            [-0.338216, -0.084514],
            [0.0375, -0.1125],
        ),
    ),
    "C": (
        ("hm", [LN3, -LN3], [0, LN3], 1),
        (
            [3 / 11, 3 / 19],
            [3 / 11, 1 / 9],
            [1.003302, 1.239691, 0.013837],
            [-0.519713, -0.527492],
            [0.028070, -0.034308],
        ),
    ),
    "D": (
        ("logsum", [LN3, -LN3, 0], [0, LN3, LN3], 2),
        (
            [3 / 4, 1 / 2, 3 / 4],
            [3 / 4, 1 / 4, 1 / 2],
            [0.980829, 1.098612, 0.037654],
            [-0.115073, 0.138629, 0.128206],
            [0.03125, -0.0625, -0.020833],
        ),
    ),
}


def leaves(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def close(tensor, expected):
    return tensor.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("case", KNOWN)
def test_known_answers(case):
    (fusion, y_v, y_m, label), (exp_f, exp_g, losses, tie, d_gradient) = KNOWN[case]
    visual, audiovisual, d = leaves([y_v], [y_m], [0.0] * len(y_v))
    outputs = effects.effect_outputs(visual, audiovisual, d, 0.6, fusion)
    assert close(outputs["factual"].exp(), exp_f)
    assert close(outputs["counterfactual"].exp(), exp_g)
    assert close(outputs["scores"], tie)

    terms = effects.cfpacr_losses(visual, audiovisual, d, torch.tensor([label]), fusion)
    assert close(torch.stack(terms), losses)
    terms[2].backward()
    assert close(d.grad, d_gradient)
    assert visual.grad is None and audiovisual.grad is None


def test_each_cross_entropy_trains_its_own_parts():
    tensors = leaves([[1.0, -1.0]], [[0.5, 0.2]], [0.1])
    factual, counterfactual, _ = effects.cfpacr_losses(*tensors, torch.tensor([1]), "logsum")
    for loss, reached in ((factual, [True, True, False]), (counterfactual, [True, False, True])):
        gradients = torch.autograd.grad(loss, tensors, allow_unused=True)
        assert [gradient is not None for gradient in gradients] == reached


@pytest.mark.parametrize("tau", [0, 0.6, 1])
def test_sum_identity(tau):
    visual, audiovisual, d = torch.randn(3, 7, 18, generator=torch.Generator().manual_seed(0))
    tie = effects.effect_outputs(visual, audiovisual, d[0], tau, "sum")["scores"]
    torch.testing.assert_close(tie, audiovisual + (1 - tau) * visual - tau * d[0])


@pytest.mark.parametrize("fusion", ["sum", "logsum", "hm"])
def test_extreme_logits_stay_finite(fusion):
    tensors = leaves([[-2000.0, 2000.0]], [[-2000.0, 3.0]], [0.0])
    sum(effects.cfpacr_losses(*tensors, torch.tensor([0]), fusion)).backward()
    assert all(tensor.grad.isfinite().all() for tensor in tensors)


def test_tau_is_the_smallest_that_does_best():
    """The first row turns right above τ = 0.25, and the second wrong above 0.75."""
    questions = [Question(str(n), "val", "?", ("a", "b"), (), 1) for n in range(2)]
    outputs = {"factual": np.array([[0.25, 0], [0, 0.75]]), "counterfactual": np.eye(2)}
    scored = Scored("pairs", questions, outputs)
    assert effects.tau_curve(scored) == [50] * 3 + [100] * 5 + [50] * 3
    assert effects.best_tau(scored) == 0.3


def test_fitted_d_recovers_a_constant_audiovisual_branch():
    visual = torch.randn(200, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    constant = torch.tensor([0.5, -1, 0, 2], dtype=torch.float64)
    d = effects.fit_d(visual, constant.expand(200, 4), "logsum")
    torch.testing.assert_close(d, constant, atol=1e-2, rtol=0)


@pytest.mark.parametrize(("sound", "lowest", "highest"), [(0, 0.05, 0.25), (2, 0.3, 0.5)])
def test_more_is_subtracted_where_the_sound_can_bear_it(sound, lowest, highest):
    rng = np.random.default_rng(0)
    answers = rng.integers(4, size=4000)
    right = np.eye(4)[answers]
    visual = 1.5 * (1.5 * right + rng.normal(size=right.shape))
    backbone = visual + max(sound, 0.9) * (sound * right + rng.normal(size=right.shape))
    questions = [Question(str(n), "", "", ("v",), tuple("abcd"), a) for n, a in enumerate(answers)]
    scored = Scored("choices", questions, {"factual": backbone, "counterfactual": visual})
    tau = effects.harmless_tau(scored)
    plain, debiased = (effects.with_tau(scored, t).correct.mean() for t in (0, tau))
    assert lowest <= tau <= highest and debiased > plain - 0.015
