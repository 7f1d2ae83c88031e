"""`reelcache score`: a prediction file against a dataset's own labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Question, Source
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.progress import notify
from reelcache.features.datasets import (
    dataset_kind,
    read_annotations,
    read_source,
    split_by_content,
    task_of,
)
from reelcache.features.datasets.splitting import SPLIT_NAMES, split_groups
from reelcache.features.tasks.metrics import SplitGroups, bootstrap_interval, score_predictions
from reelcache.features.tasks.predictions import (
    choice_indexes,
    read_graded,
    read_predicted_rows,
    read_predictions,
)


def score(
    source: str | Path,
    predictions: str | Path,
    *,
    split: str | None = None,
    labels: str | Path | None = None,
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    header: str | Sequence[str] = (),
) -> dict[str, Any]:
    """The task's metric on `split`: by default val, or the one split that the file answers.

    Of a source that names no splits, all that the file answers is scored.
    """
    written = read_annotations(source, labels, columns, only=split or "val", header=header)
    kind, path = written.annotations.kind, user_path(predictions)
    task = task_of(kind)
    if not task.target:
        raise UsageError(f"{source} holds media and no questions, so there is nothing to score.")
    rows = read_predicted_rows(path) if task.is_exclusive else None
    answered, classes = (
        (rows or read_predictions(kind, path), []) if task.is_exclusive else read_graded(kind, path)
    )
    if not answered or not answered.keys() <= written.annotations.questions.keys():
        written = read_annotations(source, labels, columns, header=header)
    chosen: dict[str, Any] = answered
    if rows and task.target != "class":
        chosen = choice_indexes(path, rows, written.annotations.questions)
    found = split_by_content(written, videos)
    known = [q for q in written.annotations.questions.values() if q.id in answered]
    if split is None and known and not any(question.split for question in known):
        split, questions, notes = _made_split(known, found.annotations), known, written.notes
        notify(
            f"{source} names no splits, so what is answered is scored: {len(known):,} of its "
            f"{len(written.annotations.questions):,} rows."
        )
    else:
        placed = [q for q in found.annotations.questions.values() if q.id in answered]
        split, notes = _choose_split(found.annotations, placed, split), found.notes
        questions = _asked(found.annotations, placed, split)

    if task.target == "class" and task.is_exclusive:
        classes = sorted({*task.classes(questions), *chosen.values()})
        places = {name: place for place, name in enumerate(classes)}
        chosen = {id: places[name] for id, name in chosen.items()}
    questions = task.numbered(questions, classes)
    if not any(question.is_labelled for question in questions):
        hint = " Give a label file with --labels." * dataset_kind(kind).takes_labels
        raise UsageError(f"These {split} questions of {source} have no labels to score by.{hint}")
    if task.target != "class":
        _check_range(path, questions, chosen)
    others = {question.id for question in known} - {question.id for question in questions}
    if others:
        notify(f"{len(others):,} predictions are left out: only {split} is scored.")
    others |= {row.id for row in written.annotations.unlisted()}  # files in no class's folder
    chosen = {id: choice for id, choice in chosen.items() if id not in others}
    try:
        result = score_predictions(kind, questions, chosen, classes)
    except UsageError as error:
        raise UsageError(f"{predictions}, on the {split} split: {error}") from None
    result.pop("unseen_answers", None)  # only a run knows which answers it could give
    for note in notes:
        notify(note)
    groups = None
    if not dataset_kind(kind).is_published:
        groups = _split_groups(
            read_source(source, videos, labels, columns, header=header), questions
        )
    interval = bootstrap_interval(kind, questions, chosen, together=groups, classes=classes)
    return {**result, "interval": list(interval), "split": split}


def _made_split(answered: list[Question], annotations: Annotations) -> str:
    """A split that we make depends on the videos and on the other rows, which may have changed."""
    ids = {question.id for question in answered}
    same = (name for name in ("val", "train") if ids == {q.id for q in annotations.split(name)})
    return next(same, "answered")


def _split_groups(source: Source, questions: Sequence[Question]) -> SplitGroups:
    """By the bytes of those videos that are at hand, as a store would have them."""
    ids = {id for question in questions for id in question.media} & source.files.keys()
    paths = {id: path for id in ids if (path := source.files[id].video)}
    found = remembered_digests(paths.values())
    digests = {id: {"video": d} for id, path in paths.items() if isinstance(d := found[path], str)}
    return {q.id: split_groups(q, source.annotations.media, digests) for q in questions}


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
