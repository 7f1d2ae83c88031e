"""Invariant grounding (Li et al., CVPR 2022) around any backbone: answer from the causal clips."""

from typing import Any

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Question
from reelcache.train.interface import Batch, Rows, Shapes
from reelcache.train.runs.folder import Explanation
from reelcache.train.videoqa.answerer import Answerer, Texts
from reelcache.train.videoqa.backbone import Backbone, ClipFeatures
from reelcache.train.videoqa.layers.basic import untracked_statistics
from reelcache.train.videoqa.methods.common import (
    Selection,
    divergence,
    draw_partners,
    mean_where,
    select,
)
from reelcache.train.videoqa.settings import VideoQASettings


class IGV(Answerer):
    def __init__(
        self, backbone: type[Backbone[Any, Any]], shapes: Shapes, settings: VideoQASettings
    ) -> None:
        super().__init__(backbone, shapes, settings)
        self.clip = nn.Linear(self.sizes.appearance + self.sizes.motion, settings.width)
        self.queries = nn.Linear(self.widths.final, 2 * settings.width)

    def ground(self, clips: ClipFeatures, texts: Texts) -> Selection:
        """Two attention distributions over the clips, for and against, decide on each clip."""
        keys_BCW = self.clip(clips.joined()).relu()
        queries_B2W = self.queries(texts.question.final[:, 0]).unflatten(1, (2, -1))
        logits_BC2 = (keys_BCW @ queries_B2W.mT * keys_BCW.shape[-1] ** -0.5).log_softmax(1)
        every_BC = torch.ones_like(logits_BC2[..., 0], dtype=torch.bool)
        return select(logits_BC2, every_BC, self.settings.temperature if self.training else None)

    def forward(self, batch: Batch) -> Tensor:
        clips, texts = self.clips(batch), self.texts(batch, with_question=True)
        kept = _weigh(clips, self.ground(clips, texts).chosen)
        return self.score_clips(kept, texts, batch["valid"])

    def losses(self, batch: Batch, phase: Any) -> dict[str, Tensor]:
        clips, texts = self.clips(batch), self.texts(batch, with_question=True)
        valid_BK, chosen_BC = batch["valid"], self.ground(clips, texts).chosen
        kept = _weigh(clips, chosen_BC)
        has_gaps_B = (chosen_BC == 0).any(1)
        partner_B, found_B = draw_partners(batch["media"], torch.ones_like(has_gaps_B))
        foreign = ClipFeatures(clips.appearance[partner_B], clips.motion[partner_B])
        filling = _weigh(foreign, (1 - chosen_BC) * found_B[:, None])
        refilled = ClipFeatures(
            kept.appearance + filling.appearance, kept.motion + filling.motion, kept.others
        )

        kept_BK, losses = self.main_pass(self.backbone.encode_video(kept), texts, batch)
        with untracked_statistics(self.backbone):
            dropped = _weigh(ClipFeatures(clips.appearance, clips.motion), 1 - chosen_BC)
            dropped_BK = self.score_clips(dropped, texts, valid_BK & has_gaps_B[:, None])
            refilled_BK = self.score_clips(refilled, texts, valid_BK)
        from_uniform_B = divergence(dropped_BK, valid_BK, torch.zeros_like(dropped_BK))
        return losses | {
            "dropped_clips": mean_where(from_uniform_B, has_gaps_B),
            "refilled_clips": divergence(refilled_BK, valid_BK, kept_BK).mean(),
        }

    def explain(self, batch: Batch, question: Question, rows: Rows) -> Explanation:
        selection = self.ground(self.clips(batch), self.texts(batch, with_question=True))
        return {"clips": selection.chosen[0].bool().tolist()}


def _weigh(clips: ClipFeatures, weights_BC: Tensor) -> ClipFeatures:
    """Dropped clips become zeros in place, since some backbones need a fixed number."""
    appearance_BCFD = clips.appearance * weights_BC[..., None, None]
    return ClipFeatures(appearance_BCFD, clips.motion * weights_BC[..., None], clips.others)
