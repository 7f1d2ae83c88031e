"""PACS's three tasks, as rows of questions, and the rebalanced training set."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind
from reelcache.train.pacs.settings import QuestionSet

MATERIALS = (
    *("ceramic", "clay", "foam", "glass", "goo", "ice", "leather", "metal", "minerals"),
    *("paper", "plant", "plastic", "rubber", "stone", "textiles", "wax", "wood", "other"),
)
MATERIAL_PROMPT = "What is the first object made of?"

# PACS's six templates. A material may be empty, or hold a question mark itself.
_NAMED_MATERIAL = re.compile(r"(?:made of|made out of|contain) (.*)\?$|be a (.*)-like object\?$")


def has_materials(annotations: Annotations) -> bool:
    return "material" in dataset_kind(annotations.kind).question_sets


def task_questions(annotations: Annotations, task: QuestionSet) -> list[Question]:
    questions = list(annotations.questions.values())
    if not has_materials(annotations):
        if task != "qa":
            raise UsageError(f"task={task} needs PACS's material questions. Use --set task=qa.")
        return questions
    rows = [q for q in questions if (q.type == "qa") == (task == "qa")]
    if task == "material":
        return [_as_material_row(question) for question in rows if question.answer is not None]
    return rows


def material_class(material: str) -> int:
    return MATERIALS.index(material if material in MATERIALS else "other")


def _as_material_row(question: Question) -> Question:
    """The labelled object comes first, and the question is withheld since it names the answer."""
    match = _NAMED_MATERIAL.search(question.text)
    if match is None:
        raise UsageError(
            f"{question.id} names no material in the words of PACS's templates: {question.text!r}."
        )
    return question._replace(
        text=MATERIAL_PROMPT,
        media=question.media[::-1] if question.answer else question.media,
        choices=MATERIALS,
        answer=material_class(match[1] or match[2] or ""),
    )


def material_pair(question: Question, annotations: Annotations) -> tuple[str, ...]:
    """The unordered pair of first-listed materials, by which the paper counts combinations."""
    firsts = ((*annotations.media[id].labels, "other")[0] for id in question.media)
    return tuple(sorted(MATERIALS[material_class(material)] for material in firsts))


def rebalancing_weights(
    questions: Sequence[Question], annotations: Annotations, power: float
) -> Array:
    """n^(-power) for each row, where n rows share its combination of materials."""
    if not has_materials(annotations):
        raise UsageError("rebalance needs PACS's material labels. Use --set rebalance=0.")
    pairs = [material_pair(question, annotations) for question in questions]
    counts = Counter(pairs)
    return np.array([counts[pair] ** -power for pair in pairs])
