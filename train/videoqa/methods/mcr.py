"""Multimodal causal reasoning (Zang et al., CVPR 2023) around any backbone.

MCR changes only the training. Scoring is the backbone's, on unaltered features, without objects.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Rows, Shapes
from reelcache.train.videoqa.answerer import Answerer, Texts
from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Words
from reelcache.train.videoqa.layers.basic import untracked_statistics
from reelcache.train.videoqa.losses import cross_entropy, distance_from_neutral, mean_where
from reelcache.train.videoqa.methods.mcr_textual import (
    answer_mask,
    blank,
    describe_keywords,
    insert,
    plan_insertion,
)
from reelcache.train.videoqa.methods.mcr_visual import (
    ObjectSet,
    VisualModule,
    describe_objects,
    divide,
    objects_of,
)
from reelcache.train.videoqa.methods.selection import Indicator, Selection, draw_partners
from reelcache.train.videoqa.settings import VideoQASettings

Module: TypeAlias = Literal["visual", "textual"]
Phase: TypeAlias = Module | Literal["both"]
Sets: TypeAlias = tuple[ObjectSet, ObjectSet] | None  # the causal objects and the others, if any


def schedule(
    backbone: type[Backbone[Any, Any]], settings: VideoQASettings, has_candidates: bool
) -> list[Module]:
    """One round of epochs. The visual module needs a video, and the textual one candidates."""
    visual: list[Module] = ["visual"] * settings.k1 if backbone.reads_video else []
    textual: list[Module] = ["textual"] * settings.k2 if has_candidates else []
    if not (visual or textual):
        way_out = "Raise k1 or k2." if has_candidates else "This task has only the visual one."
        raise UsageError(f"These settings leave MCR no module to train. {way_out}")
    return visual + textual


class MCR(Answerer):
    def __init__(
        self,
        backbone: type[Backbone[Any, Any]],
        shapes: Shapes,
        settings: VideoQASettings,
        labels: Sequence[str],
    ) -> None:
        super().__init__(backbone, shapes, settings)
        self.labels = labels
        self.schedule = schedule(backbone, settings, "classes" not in shapes)
        widths, shared = self.widths, (settings.width, settings.temperature)
        self.visual: VisualModule | None = None
        self.textual: Indicator | None = None
        if "visual" in self.schedule:
            self._check_objects(shapes)
            # Categories without a name share one more input.
            self.visual = VisualModule(self.sizes, len(labels) + 1, widths.final, *shared)
        if "textual" in self.schedule:
            self.textual = Indicator(widths.fused, widths.states, *shared)

    def _check_objects(self, shapes: Shapes) -> None:
        sizes = self.sizes
        found = shapes["objects"][1:], shapes["objects.motion"][1:]
        expected = (sizes.clips, sizes.appearance), (sizes.clips, sizes.motion)
        if found != expected:
            raise UsageError(
                "MCR puts objects in the place of the video, so their (clips, width) must be those "
                f"of appearance and motion, {expected}, but they are {found}. Extract the three "
                "stages with one recipe, and leave `clips` alone if they have a fixed rate."
            )

    def phase(self, epoch: int) -> Phase:
        if self.visual and self.textual and not self.settings.alternate:
            return "both"
        return self.schedule[epoch % len(self.schedule)]

    def losses(self, batch: Batch, phase: Phase) -> dict[str, Tensor]:
        """Eq. 13, with the modules that are active in this epoch."""
        texts, settings = self.texts(batch, with_question=True), self.settings
        video = self.backbone.encode_video(self.clips(batch))
        scores_BK, losses = self.main_pass(video, texts, batch)
        with torch.set_grad_enabled(torch.is_grad_enabled() and phase != "textual"):
            sets = self._divide(batch, texts)
        with untracked_statistics(self.backbone):
            if sets and phase != "textual":
                terms = self._visual_losses(batch, texts, scores_BK, *sets)
                losses |= {name: settings.lambda1 * term for name, term in terms.items()}
            if phase != "visual":
                terms = self._textual_losses(batch, video, texts, scores_BK, sets)
                losses |= {name: settings.lambda2 * term for name, term in terms.items()}
        return losses

    def _divide(self, batch: Batch, texts: Texts) -> Sets:
        if self.visual is None or "objects" not in batch:
            return None
        objects = objects_of(batch)
        return divide(objects, self.visual(objects, texts.question.final[:, 0]).chosen)

    def _visual_losses(
        self, batch: Batch, texts: Texts, original_BK: Tensor, causal: ObjectSet, others: ObjectSet
    ) -> dict[str, Tensor]:
        """Eq. 11. A term leaves out the questions whose set of objects is empty."""
        valid_BK, answer_B = batch["valid"], batch["answer"]
        mixed = causal.union(others, *draw_partners(batch["media"], others.nonempty))
        causal_BK, others_BK, mixed_BK = (
            self.score_clips(self._as_clips(part), texts, valid_BK & counted_B[:, None])
            for part, counted_B in (
                (causal, causal.nonempty),
                (others, others.nonempty),
                (mixed, causal.nonempty),
            )
        )
        neutrality_B = distance_from_neutral(others_BK, valid_BK, original_BK)
        return {
            "causal_objects": mean_where(
                cross_entropy(causal_BK, valid_BK, answer_B), causal.nonempty
            ),
            "other_objects": mean_where(neutrality_B, others.nonempty),
            "mixed_objects": mean_where(
                cross_entropy(mixed_BK, valid_BK, answer_B), causal.nonempty
            ),
        }

    def _textual_losses(
        self, batch: Batch, video: Any, texts: Texts, original_BK: Tensor, sets: Sets
    ) -> dict[str, Tensor]:
        """Eq. 12."""
        valid_BK, answer_B, spans_BK2 = batch["valid"], batch["answer"], batch["spans"][:, :, 1]
        answers_BKL = answer_mask(texts.words, spans_BK2, valid_BK)
        keywords = self._keywords(batch, texts, answers_BKL, sets)
        insertion = plan_insertion(keywords, original_BK, spans_BK2, valid_BK, answer_B)

        def rescore(words: Words) -> Tensor:
            altered = texts._replace(candidates=self.backbone.encode_text(words))
            return self.score(video, altered, valid_BK)

        keywords_BK = rescore(blank(texts.words, answers_BKL.float() - keywords.chosen))
        others_BK = rescore(blank(texts.words, keywords.chosen))
        hard_BK = rescore(insert(texts.words, insertion))
        return {
            "keywords": cross_entropy(keywords_BK, valid_BK, answer_B).mean(),
            "other_words": distance_from_neutral(others_BK, valid_BK, original_BK).mean(),
            "hard_negatives": mean_where(
                cross_entropy(hard_BK, valid_BK, answer_B), insertion.length > 0
            ),
        }

    def _keywords(self, batch: Batch, texts: Texts, answers_BKL: Tensor, sets: Sets) -> Selection:
        """Eq. 9. Its query, the question fused with the causal objects, is held fixed."""
        assert self.textual is not None
        with torch.no_grad():
            video = self.backbone.encode_video(self._causal_clips(batch, sets))
            query_BD = self.backbone.fuse(video, texts.question)[:, 0]
        keywords: Selection = self.textual(query_BD, texts.candidates.states, answers_BKL)
        return keywords

    def _as_clips(self, objects: ObjectSet) -> ClipFeatures:
        return self.standardised(objects.mean(self.sizes))

    def _causal_clips(self, batch: Batch, sets: Sets) -> ClipFeatures:
        """The causal objects' mean, or the video's own features where no object is at hand."""
        whole = self.clips(batch)
        if sets is None:
            return whole
        mean, found_B11 = self._as_clips(sets[0]), sets[0].nonempty[:, None, None]
        return ClipFeatures(
            mean.appearance.where(found_B11[..., None], whole.appearance),
            mean.motion.where(found_B11, whole.motion),
        )

    def explain(self, batch: Batch, question: Question, rows: Rows) -> dict[str, Any]:
        texts = self.texts(batch, with_question=True)
        explanation: dict[str, Any] = {}
        if self.visual is not None and "objects" in batch:
            selection = self.visual(objects_of(batch), texts.question.final[:, 0])
            stored = rows["objects"][question.media[0]]
            explanation["objects"] = describe_objects(selection, stored, self.labels)
        if self.textual is not None:
            answers_BKL = answer_mask(texts.words, batch["spans"][:, :, 1], batch["valid"])
            keywords = self._keywords(batch, texts, answers_BKL, self._divide(batch, texts))
            explanation |= describe_keywords(
                keywords, question, self.backbone.offsets(question, rows)
            )
        return explanation
