"""Losses on scores (B, K), of which only the valid count. Each gives one value a question."""

from torch import Tensor


def mean_where(losses_B: Tensor, counted_B: Tensor) -> Tensor:
    """The mean over the counted questions, and 0 if there are none."""
    return losses_B.where(counted_B, 0).sum() / counted_B.sum().clamp(min=1)


def candidate_mean(values_BK: Tensor, valid_BK: Tensor) -> Tensor:
    return values_BK.float().where(valid_BK, 0).sum(1) / valid_BK.sum(1)


def log_probabilities(scores_BK: Tensor, valid_BK: Tensor) -> Tensor:
    """Padding gets a finite 0, to be left out by the caller."""
    return scores_BK.float().where(valid_BK, float("-inf")).log_softmax(1).where(valid_BK, 0)


def hinges(scores_BK: Tensor, valid_BK: Tensor, answer_B: Tensor) -> tuple[Tensor, Tensor]:
    """max(0, 1 + wrong - right), summed over the wrong candidates, and their number."""
    wrong_BK = valid_BK.scatter(1, answer_B[:, None], False)
    margins_BK = 1 + scores_BK.float() - scores_BK.gather(1, answer_B[:, None])
    return margins_BK.relu().where(wrong_BK, 0).sum(1), wrong_BK.sum(1)


def distance_from_neutral(scores_BK: Tensor, valid_BK: Tensor, original_BK: Tensor) -> Tensor:
    """Eq. 11-12: the squared error from `avg`, the original pass's mean score, held fixed."""
    neutral_B1 = candidate_mean(original_BK.detach(), valid_BK)[:, None]
    return candidate_mean((scores_BK - neutral_B1).square(), valid_BK)


def divergence(scores_BK: Tensor, valid_BK: Tensor, target_scores_BK: Tensor) -> Tensor:
    """KL(softmax(target) ‖ softmax(scores))."""
    target_BK = log_probabilities(target_scores_BK, valid_BK)
    return (target_BK.exp() * (target_BK - log_probabilities(scores_BK, valid_BK))).sum(1)
