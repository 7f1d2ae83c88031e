"""Zero-shot: the cosine between an item's mean vector and each candidate's words. No torch.

Axes: N questions, K candidates, D the width of the stage's rows.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.store import StageRecord
from reelcache.train.scored import Scored, candidate_count

if TYPE_CHECKING:
    from reelcache.train.data.batches import Features, Stored

ZERO_SHOT = "zero-shot"

# Puts texts into the space of a stage's rows, or raises a UsageError that says why it cannot.
# The vectors are as long as the model's own logit scale: times a unit row, they give logits.
Embed: TypeAlias = Callable[[StageRecord, Sequence[str]], Array]

# By the extractors whose rows are a model's own vectors. Of several stages, the earliest is used.
_OF_PICTURES = ("{}", "a photo of {}.", "a video of {}.")
_PROMPTS = {"appearance": _OF_PICTURES, "image": _OF_PICTURES, "audio": ("{}", "the sound of {}.")}
_WORD_STARTS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def has_text_tower(record: StageRecord) -> bool:
    if record.identity.get("extractor") not in _PROMPTS or "source" in record.identity:
        return False
    return bool(record.info.get("text_tower")) and not record.info.get("random_weights")


def text_tower_stages(stages: Mapping[str, StageRecord]) -> list[str]:
    """The stages that zero-shot can read, the one that it prefers first."""
    names = [name for name, record in stages.items() if "." not in name and has_text_tower(record)]
    order = list(_PROMPTS)
    return sorted(
        names, key=lambda n: (order.index(stages[n].identity["extractor"]), n not in order, n)
    )


def as_words(name: str) -> str:
    """`brush_hair` is "brush hair", and `ApplyEyeMakeup` is "apply eye makeup"."""
    if " " not in name:
        name = _WORD_STARTS.sub(" ", name)
    return " ".join(name.replace("_", " ").lower().split()) or name


def class_vectors(embed: Embed, record: StageRecord, classes: Sequence[str]) -> Array:
    """(K, D), as long as `embed`'s: the mean direction of a few sentences with each name."""
    prompts = _PROMPTS[record.identity["extractor"]]
    texts = [prompt.format(as_words(name)) for name in classes for prompt in prompts]
    vectors_KPD = embed(record, texts).reshape(len(classes), len(prompts), -1)
    vectors_KD: Array = _unit(vectors_KPD.sum(1)) * np.linalg.norm(vectors_KPD[0, 0])
    return vectors_KD


def zero_shot_scores(
    embed: Embed,
    record: StageRecord,
    rows: "Stored",
    kind: Kind,
    questions: Sequence[Question],
    classes: Sequence[str] = (),
) -> Scored:
    """A choice is read after its question. Of two videos, the one nearer the question wins."""
    if classes:
        vectors_MD = class_vectors(embed, record, classes)
        if not task_of(kind).is_exclusive:  # a label applies if it fits better than most do
            vectors_MD -= vectors_MD.mean(0)
    else:
        vectors_MD = embed(record, [text.joined for q in questions for text in q.texts])
    ids = dict.fromkeys(id for question in questions for id in question.media)
    items = {id: _direction(rows.concatenated([id]), vectors_MD.shape[1]) for id in ids}
    if classes:
        scores_NK = np.stack([items[q.media[0]] for q in questions]) @ vectors_MD.T
    else:
        scores_NK = np.zeros((len(questions), max(map(candidate_count, questions))), np.float32)
        own_texts = np.split(vectors_MD, np.cumsum([len(q.texts) for q in questions]))
        for scores_K, question, texts in zip(scores_NK, questions, own_texts, strict=False):
            logits = (texts @ np.stack([items[id] for id in question.media]).T).ravel()
            scores_K[: len(logits)] = logits
    return Scored(kind, questions, {"scores": scores_NK}, classes)


def zero_shot_rival(
    embed: Embed,
    stages: Mapping[str, StageRecord],
    features: "Features",
    kind: Kind,
    questions: Sequence[Question],
    classes: Sequence[str] = (),
) -> Scored | None:
    """By the first stage that has a text tower and every item. None if no stage has a tower."""
    names, ids = text_tower_stages(stages), [id for q in questions for id in q.media]
    if not names or not task_of(kind).has_names:
        return None
    for name in names:
        if not features[name].gaps(ids):
            return zero_shot_scores(embed, stages[name], features[name], kind, questions, classes)
    raise UsageError(f"Some of the items have no {' and no '.join(names)}.")


def _direction(row: Array, width: int) -> Array:
    if row.shape[-1] != width:
        raise UsageError("The stage's rows are not in the space of its model's texts.")
    return _unit(row.reshape(-1, width).mean(0, dtype=np.float32))


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    return unit
