"""Multimodal causal reasoning (Zang et al., CVPR 2023) around any backbone.

MCR changes only the training. Scoring is the backbone's, on unaltered features, without objects.
The visual module (section 3.2 of the paper) comes first here, then the textual one (3.3).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, Row
from reelcache.train.interface import Batch, Rows, Shapes
from reelcache.train.runs.folder import Explanation, ObjectVerdict
from reelcache.train.videoqa.answerer import Answerer, Texts
from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Sizes, Words
from reelcache.train.videoqa.layers.basic import MLP, masked_softmax, untracked_statistics
from reelcache.train.videoqa.layers.padding import on_real
from reelcache.train.videoqa.layers.recurrent import Recurrent
from reelcache.train.videoqa.methods.common import (
    Indicator,
    Selection,
    distance_from_neutral,
    draw,
    draw_partners,
    mean_where,
)
from reelcache.train.videoqa.settings import VideoQASettings


class ObjectFeatures(NamedTuple):
    features: Tensor  # (B, N, C, D): appearance, then motion; zeros where absent
    boxes: Tensor  # (B, N, C, 4)
    categories: Tensor  # (B, N)
    mask: Tensor  # (B, N, C)

    @property
    def real(self) -> Tensor:
        return self.mask.any(-1)


def objects_of(batch: Batch) -> ObjectFeatures:
    features_BNCD = torch.cat([batch["objects"], batch["objects.motion"]], -1)
    mask_BNC = batch["objects.mask"].bool()
    return ObjectFeatures(
        features_BNCD, batch["objects.boxes"], batch["objects.categories"], mask_BNC
    )


class ObjectSet(NamedTuple):
    """Some of each video's objects, as the sums that their mean needs."""

    sums: Tensor  # (B, C, D)
    counts: Tensor  # (B, C, 1), of those present in the clip

    @property
    def nonempty(self) -> Tensor:
        return self.counts.sum((1, 2)) > 0

    def union(self, other: "ObjectSet", rows_B: Tensor, found_B: Tensor) -> "ObjectSet":
        """Eq. 7: with the objects of row `rows_B` of `other`, where `found_B`.

        Those get no gradient, or the indicator would learn to hold confounders back from mixing.
        """
        sums, counts = (part.detach()[rows_B] * found_B[:, None, None] for part in other)
        return ObjectSet(self.sums + sums, self.counts + counts)

    def mean(self, sizes: Sizes) -> ClipFeatures:
        """In the place of a video's own features, with a clip's vector for each of its frames."""
        # Not `clamp`, which passes no gradient to a count of exactly 1.
        mean_BCD = self.sums / self.counts.where(self.counts > 0, 1)
        appearance_BCD, motion_BCD = mean_BCD.split([sizes.appearance, sizes.motion], -1)
        return ClipFeatures(appearance_BCD[:, :, None].expand(-1, -1, sizes.frames, -1), motion_BCD)


def divide(objects: ObjectFeatures, chosen_BN: Tensor) -> tuple[ObjectSet, ObjectSet]:
    """Eq. 6: the causal objects, and the others."""
    sides_B2N = torch.stack([chosen_BN, 1 - chosen_BN], 1)
    sums_B2CD = torch.einsum("bsn,bncd->bscd", sides_B2N, objects.features)
    counts_B2C1 = (sides_B2N[..., None] * objects.mask[:, None]).sum(2)[..., None]
    causal, others = map(ObjectSet, sums_B2CD.unbind(1), counts_B2C1.unbind(1))
    return causal, others


class NonLocal(nn.Module):
    """An embedded-Gaussian non-local block (Wang et al., CVPR 2018) over the real tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * (width // 2), bias=False)  # θ, φ and g
        self.out = nn.Linear(width // 2, width, bias=False)

    def forward(self, tokens_BRW: Tensor, real_BR: Tensor) -> Tensor:
        projected = on_real(lambda rows, _: self.project(rows), tokens_BRW, real_BR)
        queries, keys, values = projected.chunk(3, -1)
        match_BRR = queries @ keys.mT * keys.shape[-1] ** -0.5
        read = masked_softmax(match_BRR, real_BR[:, None], -1) @ values
        return tokens_BRW + on_real(lambda rows, _: self.out(rows), read, real_BR)


class InteractionDetector(nn.Module):
    """Eq. 4: where each object is, what it is, and how it relates to the others over time."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__()
        self.categories = categories
        self.box = MLP(4, width)
        self.category = MLP(categories, width)
        self.joint = MLP(2 * width, width)
        self.non_local = NonLocal(width)

    def forward(self, objects: ObjectFeatures) -> Tensor:
        mask_BNC = objects.mask
        known_BN = objects.categories.clamp(0, self.categories - 1)
        numbers = torch.arange(self.categories, device=known_BN.device)
        category_BNW = self.category((known_BN[..., None] == numbers).float(), objects.real)
        box_BNCW = self.box(objects.boxes, mask_BNC)
        joined = torch.cat([box_BNCW, category_BNW[:, :, None].expand_as(box_BNCW)], -1)
        tokens_BRW = self.non_local(self.joint(joined, mask_BNC).flatten(1, 2), mask_BNC.flatten(1))
        sums_BNW: Tensor = tokens_BRW.view_as(box_BNCW).sum(2)
        return sums_BNW / mask_BNC.sum(2, keepdim=True).clamp(min=1)


class VisualModule(nn.Module):
    def __init__(
        self, sizes: Sizes, categories: int, question_width: int, width: int, temperature: float
    ) -> None:
        super().__init__()
        self.embed = MLP(sizes.appearance + sizes.motion, width)
        self.lstm = Recurrent("lstm", width, width)
        self.interactions = InteractionDetector(categories, width)
        self.indicator = Indicator(question_width, 2 * width, width, temperature)

    def forward(self, objects: ObjectFeatures, question_BD: Tensor) -> Selection:
        steps_BNCW = self.embed(objects.features, objects.mask)
        histories_BNW = on_real(lambda steps, _: self.lstm(steps)[:, -1], steps_BNCW, objects.real)
        described_BND = torch.cat([histories_BNW, self.interactions(objects)], -1)  # Eq. 3 and 4
        selection: Selection = self.indicator(question_BD, described_BND, objects.real)
        return selection


def describe_objects(
    selection: Selection, stored: Row, labels: Sequence[str]
) -> list[ObjectVerdict]:
    """One entry for each object in the video."""
    decided, probabilities = selection.decided[0].tolist(), selection.margin[0].sigmoid().tolist()
    return [
        {
            "slot": slot,
            "label": labels[category] if 0 <= category < len(labels) else f"category {category}",
            "causal": probabilities[slot] > 0.5 if decided[slot] else None,
            "probability": round(probabilities[slot], 4),
        }
        for slot, category in enumerate(stored["categories"].tolist())
        if stored["mask"][slot].any()
    ]


MOST_KEYWORDS = 3  # that are moved into a negative


class Insertion(NamedTuple):
    """Which tokens of which candidate go where. Each is (B,) but `tokens`."""

    source: Tensor
    tokens: Tensor  # (B, MOST_KEYWORDS), in reading order; those past `length` mean nothing
    length: Tensor  # 0 where the question has no candidate to alter
    target: Tensor
    position: Tensor


def answer_mask(words: Words, spans_BK2: Tensor, valid_BK: Tensor) -> Tensor:
    """(B, K, L): True for the candidate's own words."""
    time_L = torch.arange(words.vectors.shape[2], device=spans_BK2.device)
    return (spans_BK2[..., :1] <= time_L) & (time_L < spans_BK2[..., 1:]) & valid_BK[..., None]


def blank(words: Words, blanked_BKL: Tensor) -> Words:
    """Zero the vectors where `blanked_BKL` is 1. Lengths, and so positions, stay."""
    return replace(words, vectors=words.vectors * (1 - blanked_BKL[..., None]))


def plan_insertion(
    keywords: Selection, scores_BK: Tensor, spans_BK2: Tensor, valid_BK: Tensor, answer_B: Tensor
) -> Insertion:
    """The predicted candidate's strongest keywords, for either end of another wrong candidate."""
    rows_B = torch.arange(len(answer_B), device=answer_B.device)
    source_B = scores_BK.where(valid_BK, float("-inf")).argmax(1)
    target_B, found_B = draw(valid_BK.scatter(1, torch.stack([answer_B, source_B], 1), False))
    chosen_BL = keywords.chosen[rows_B, source_B] > 0
    margins_BL = keywords.margin[rows_B, source_B].where(chosen_BL, float("-inf"))
    padded_BL = functional.pad(margins_BL, (0, MOST_KEYWORDS), value=float("-inf"))
    strongest, tokens = padded_BL.topk(MOST_KEYWORDS)
    tokens = tokens.where(strongest.isfinite(), margins_BL.shape[1] - 1).sort().values
    count_B = strongest.isfinite().sum(1) * found_B
    side_B = torch.randint(2, answer_B.shape, device=answer_B.device)
    return Insertion(source_B, tokens, count_B, target_B, spans_BK2[rows_B, target_B, side_B])


def insert(words: Words, insertion: Insertion) -> Words:
    """Splice the tokens in. In a dependency matrix they are linked only with themselves."""
    rows, candidates, longest, width = words.vectors.shape
    device = words.vectors.device
    is_target_BK = torch.arange(candidates, device=device) == insertion.target[:, None]
    count_BK1 = (is_target_BK * insertion.length[:, None])[..., None]
    time_L = torch.arange(longest + MOST_KEYWORDS, device=device)
    past_B1L = time_L - insertion.position[:, None, None]
    is_new_BKL = (past_B1L >= 0) & (past_B1L < count_BK1)
    old_BKL = (time_L - count_BK1 * (past_B1L >= 0)).clamp(0, longest - 1)

    moved_B1L = insertion.tokens[:, None].gather(2, past_B1L.clamp(0, MOST_KEYWORDS - 1))
    sequences_BK1 = torch.arange(rows * candidates, device=device).view(rows, candidates, 1)
    sources_B11 = sequences_BK1.gather(1, insertion.source[:, None, None])
    slots_BKL = torch.where(
        is_new_BKL, sources_B11 * longest + moved_B1L, sequences_BK1 * longest + old_BKL
    )
    vectors_BKLW = functional.embedding(slots_BKL, words.vectors.reshape(-1, width))

    links = words.links
    if links is not None:
        links = links.take_along_dim(old_BKL[..., None], 2).take_along_dim(old_BKL[:, :, None], 3)
        touches_new = is_new_BKL[..., None] | is_new_BKL[:, :, None]
        links = torch.where(touches_new, time_L[:, None] == time_L, links)
    return Words(vectors_BKLW, words.lengths + count_BK1[..., 0], links, words.shared)


def describe_keywords(
    selection: Selection, question: Question, offsets: Sequence[Array] | None
) -> Explanation:
    """For each choice, the character ranges of its decided keywords in that choice's own text."""
    if offsets is None:
        return {}
    keywords, shift = [], len(question.text) + 1
    sure_BKL = (selection.chosen > 0) & selection.decided & (selection.margin > 0)
    for offsets_L2, chosen_L in zip(offsets, sure_BKL[0].tolist(), strict=False):
        ranges: list[list[int]] = []
        for (start, end), chosen in zip(offsets_L2.tolist(), chosen_L, strict=False):
            if chosen and ranges and ranges[-1][1] >= start - shift:  # pieces of one word
                ranges[-1][1] = end - shift
            elif chosen:
                ranges.append([max(0, start - shift), end - shift])
        keywords.append(ranges)
    return {"keywords": keywords}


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
        return {name: loss for name, loss in losses.items() if name not in settings.omit_losses}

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
                self.task.loss(causal_BK, valid_BK, answer_B), causal.nonempty
            ),
            "other_objects": mean_where(neutrality_B, others.nonempty),
            "mixed_objects": mean_where(
                self.task.loss(mixed_BK, valid_BK, answer_B), causal.nonempty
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
            "keywords": self.task.loss(keywords_BK, valid_BK, answer_B).mean(),
            "other_words": distance_from_neutral(others_BK, valid_BK, original_BK).mean(),
            "hard_negatives": mean_where(
                self.task.loss(hard_BK, valid_BK, answer_B), insertion.length > 0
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

    def explain(self, batch: Batch, question: Question, rows: Rows) -> Explanation:
        texts = self.texts(batch, with_question=True)
        explanation = Explanation()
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
