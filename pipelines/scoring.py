"""`reelcache score`: a prediction file against a dataset's own labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.progress import notify
from reelcache.features.datasets import dataset_kind, read_questions, task_of
from reelcache.features.datasets.splitting import SPLIT_NAMES
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.features.tasks.predictions import read_predictions


def score(
    source: str | Path,
    predictions: str | Path,
    *,
    split: str | None = None,
    labels: str | Path | None = None,
) -> dict[str, Any]:
    """Accuracy in percent on `split`: by default val, or the one split that the file answers."""
    found = read_questions(source, labels, only=split or "val")
    kind = found.annotations.kind
    if not task_of(kind).target:
        raise UsageError(f"{source} holds media and no questions, so there is nothing to score.")
    chosen = read_predictions(kind, Path(predictions))
    if not chosen or not chosen.keys() <= found.annotations.questions.keys():
        found = read_questions(source, labels)
    annotations = found.annotations
    known = [annotations.questions[id] for id in chosen if id in annotations.questions]
    split = _choose_split(annotations, known, split)
    questions = _asked(annotations, known, split)
    if all(question.answer is None for question in questions):
        hint = " Give a label file with --labels." * dataset_kind(kind).takes_labels
        raise UsageError(f"These {split} questions of {source} have no labels to score by.{hint}")
    _check_range(Path(predictions), questions, chosen)

    other_splits = {question.id for question in known if question.split != split}
    chosen = {id: choice for id, choice in chosen.items() if id not in other_splits}
    try:
        result = score_predictions(kind, questions, chosen)
    except UsageError as error:
        raise UsageError(f"{predictions}, on the {split} split: {error}") from None
    for note in found.notes:
        notify(note)
    interval = bootstrap_interval(kind, questions, chosen)
    return {**result, "interval": list(interval), "split": split}


def _choose_split(annotations: Annotations, answered: list[Question], named: str | None) -> str:
    present = {question.split for question in annotations.questions.values()}
    if named is None:
        likely = {question.split for question in answered} or present
        named = likely.pop() if len(likely) == 1 else "val"
    split = SPLIT_NAMES.get(named.lower(), named)
    if split not in present:
        raise unknown("split", named, present)
    return split


def _asked(annotations: Annotations, answered: list[Question], split: str) -> list[Question]:
    """Of a dataset with several sets of questions, a file answers one."""
    questions = annotations.split(split)
    if not (sets := dataset_kind(annotations.kind).question_sets):
        return questions
    types = {question.type for question in answered if question.split == split} or {sets[0]}
    return [question for question in questions if question.type in types] or questions


def _check_range(path: Path, questions: list[Question], chosen: Mapping[str, int]) -> None:
    for question in questions:
        count = len(question.choices or question.media)
        if not 0 <= chosen.get(question.id, 0) < count:
            raise UsageError(
                f"{path}: the prediction for {question.id} is {chosen[question.id]}, "
                f"but its choices count from 0 to {count - 1}."
            )
