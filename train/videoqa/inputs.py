"""Which stored arrays a batch holds, and how they become rows."""

import re

import numpy as np

from reelcache.features.annotations import Text
from reelcache.features.common.rows import Array
from reelcache.train.interface import Input, Stages

PER_TEXT = frozenset({"text", "words", "spans", "tokens", "heads", "mentions"})
UNKNOWN_TAG = -1
_TAG = re.compile(r"\[([^\[\]]+)\]")


def has_word_vectors(stages: Stages) -> bool:
    """Whether the text stage is a table of words, as GloVe is, rather than a contextual encoder."""
    return "text.tokens" in stages and stages["text"].identity.get("extractor") == "glove"


def can_place(stage: str, stages: Stages) -> bool:
    """Whether a stage that speaks of characters is stored, and can be matched with the tokens."""
    return stage in stages and "text.offsets" in stages


def text_inputs(stages: Stages, reads_links: bool, needs_spans: bool) -> dict[str, Input]:
    inputs = {"text": Input(("text",), "text", ragged=True)}
    if needs_spans or "text.spans" in stages:
        inputs["spans"] = Input(("text.spans",), "text")
    if has_word_vectors(stages):
        inputs["tokens"] = Input(("text.tokens",), "text", ragged=True)
    if reads_links and can_place("parses", stages):
        arrays = ("text.offsets", "parses.edges")
        inputs["heads"] = Input(arrays, "text", heads_of_tokens, ragged=True)
    return inputs


def video_inputs(reads_frames: bool) -> dict[str, Input]:
    return {
        "appearance": Input(("appearance",), convert=_frames if reads_frames else _mean_frame),
        "motion": Input(("motion",)),
    }


def tag_inputs(stages: Stages) -> dict[str, Input]:
    if not can_place("tags", stages):
        return {}
    arrays = ("text.offsets", "tags.names")
    return {
        "tags": Input(("tags",), ragged=True, may_be_absent=True),
        "mentions": Input(arrays, "text", tags_of_tokens, ragged=True, may_be_absent=True),
    }


def object_inputs() -> dict[str, Input]:
    parts = ("motion", "boxes", "categories", "mask")
    names = ["objects", *(f"objects.{part}" for part in parts)]
    return {name: Input((name,), training_only=True) for name in names}


def _frames(_: str, appearance: Array) -> Array:
    """(C, F, D), also from a stage that has one vector a clip."""
    return appearance[:, None] if appearance.ndim == 2 else appearance


def _mean_frame(id: str, appearance: Array) -> Array:
    if appearance.ndim < 2:  # for `Answerer` to refuse
        return appearance
    mean_C1D: Array = _frames(id, appearance).mean(1, np.float32, keepdims=True)
    return mean_C1D.astype(appearance.dtype)


def heads_of_tokens(_: Text, offsets_L2: Array, edges_E4: Array) -> Array:
    """(L, 2): the numbers, from 1, of each token's word and of that word's head. 0 is none."""
    edges_E4 = edges_E4.reshape(-1, 4)
    words_L = _first_overlap(offsets_L2, edges_E4[:, :2])
    heads = np.concatenate([[0], _first_overlap(edges_E4[:, 2:], edges_E4[:, :2])])
    return np.stack([words_L, heads[words_L]], 1).astype(np.int16)


def tags_of_tokens(text: Text, offsets_L2: Array, names_T32: Array) -> Array:
    """(L,): the number, from 1, of the tag that each token is part of. 0 is none."""
    mentions = list(_TAG.finditer(text.joined))
    if not mentions:
        return np.zeros(len(offsets_L2), np.int16)
    numbers = {bytes(name).rstrip(b"\0"): number for number, name in enumerate(names_T32, 1)}
    tags = [0, *(numbers.get(mention[1].encode(), UNKNOWN_TAG) for mention in mentions)]
    ranges_M2 = np.array([mention.span() for mention in mentions])
    return np.array(tags, np.int16)[_first_overlap(offsets_L2, ranges_M2)]


def _first_overlap(ranges_R2: Array, others_M2: Array) -> Array:
    """For each character range, the number, from 1, of the first other that it meets, or 0."""
    meets_RM = (ranges_R2[:, :1] < others_M2[:, 1]) & (others_M2[:, 0] < ranges_R2[:, 1:])
    first_R: Array = np.pad(meets_RM, ((0, 0), (1, 0))).argmax(1)
    return first_R
