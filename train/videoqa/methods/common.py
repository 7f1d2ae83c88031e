"""What MCR and IGV share: random choices that stay on the device, and losses on scores (B, K)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.videoqa.layers.basic import MLP

_DECIDED = 0.65  # the probability, for or against, below which a choice is not shown as one


class Selection(NamedTuple):
    chosen: Tensor  # exactly 0 or 1; in training it has the Gumbel-softmax's gradient
    margin: Tensor  # the logit for being chosen, less the one against

    @property
    def decided(self) -> Tensor:
        return (self.margin.sigmoid() - 0.5).abs() >= _DECIDED - 0.5


def select(logits_N2: Tensor, real_N: Tensor, temperature: float | None) -> Selection:
    """A hard two-way choice for each real item on the last axis but one, of at least one item.

    It is a straight-through Gumbel-softmax sample, or without a temperature the likelier side.
    """
    logits_N2 = logits_N2.float()
    margin_N = (logits_N2[..., 0] - logits_N2[..., 1]).detach()
    if temperature is None:
        soft_N = margin_N.sigmoid()
    else:
        soft_N = functional.gumbel_softmax(logits_N2, temperature)[..., 0]
    hard_N = (soft_N > 0.5) & real_N
    best = margin_N.where(real_N, float("-inf")).argmax(-1, keepdim=True)
    forced_N = torch.zeros_like(hard_N).scatter(-1, best, ~hard_N.any(-1, keepdim=True))
    return Selection(((hard_N | forced_N) + (soft_N - soft_N.detach())) * real_N, margin_N)


def draw(allowed_BM: Tensor) -> tuple[Tensor, Tensor]:
    """A random allowed index for each row, and whether the row has one."""
    noise_BM = torch.rand(allowed_BM.shape, device=allowed_BM.device)
    return noise_BM.where(allowed_BM, -1).argmax(1), allowed_BM.any(1)


def draw_partners(media_B: Tensor, eligible_B: Tensor) -> tuple[Tensor, Tensor]:
    """For each question, an eligible one on a different video, and whether there is any."""
    return draw((media_B[:, None] != media_B) & eligible_B)


class Indicator(nn.Module):
    """Eq. 6 and 9: MLP(query) · MLP(item), twice, for and against choosing the item."""

    def __init__(self, query_width: int, item_width: int, width: int, temperature: float) -> None:
        super().__init__()
        self.query = MLP(query_width, 2 * width)
        self.item = MLP(item_width, width)
        self.temperature = temperature
        # Half of an item's units start as votes for it, and half against. Left to training they
        # become votes for, and as none is negative, useless items stall at a probability of ½.
        with torch.no_grad():
            self.query.norm.bias.copy_(torch.eye(2).repeat_interleave(width // 2))

    def forward(self, query_BD: Tensor, items: Tensor, real: Tensor) -> Selection:
        """Chooses along the last axis of `real`, which is (B, N) or (B, K, L)."""
        queries_B2W = self.query(query_BD, real.flatten(1).any(1)).unflatten(1, (2, -1))
        keys_BNW = self.item(items, real).flatten(1, -2)
        logits_BN2 = keys_BNW @ queries_B2W.mT * keys_BNW.shape[-1] ** -0.5
        temperature = self.temperature if self.training else None
        return select(logits_BN2.view(*real.shape, 2), real, temperature)


def mean_where(losses_B: Tensor, counted_B: Tensor) -> Tensor:
    """The mean over the counted questions, and 0 if there are none."""
    return losses_B.where(counted_B, 0).sum() / counted_B.sum().clamp(min=1)


def candidate_mean(values_BK: Tensor, valid_BK: Tensor) -> Tensor:
    return values_BK.float().where(valid_BK, 0).sum(1) / valid_BK.sum(1)


def log_probabilities(scores_BK: Tensor, valid_BK: Tensor) -> Tensor:
    """Padding gets a finite 0, to be left out by the caller."""
    return scores_BK.float().where(valid_BK, float("-inf")).log_softmax(1).where(valid_BK, 0)


def distance_from_neutral(scores_BK: Tensor, valid_BK: Tensor, original_BK: Tensor) -> Tensor:
    """Eq. 11-12: the squared error from `avg`, the original pass's mean score, held fixed."""
    neutral_B1 = candidate_mean(original_BK.detach(), valid_BK)[:, None]
    return candidate_mean((scores_BK - neutral_B1).square(), valid_BK)


def divergence(scores_BK: Tensor, valid_BK: Tensor, target_scores_BK: Tensor) -> Tensor:
    """KL(softmax(target) ‖ softmax(scores))."""
    target_BK = log_probabilities(target_scores_BK, valid_BK)
    return (target_BK.exp() * (target_BK - log_probabilities(scores_BK, valid_BK))).sum(1)
