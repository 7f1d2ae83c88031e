"""MCR's textual interventions (section 3.3 of the paper): masking and moving keywords."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array
from reelcache.train.videoqa.backbone import Words
from reelcache.train.videoqa.methods.selection import Selection, draw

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
) -> dict[str, list[list[list[int]]]]:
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
