"""Prediction files in each dataset's official format, both ways."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.documents import (
    as_written,
    loose,
    plain_text,
    read_bytes,
    read_json,
    whole_number,
)
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.datasets.interface import best, flattened
from reelcache.features.tables.files import open_sheet, row_error

_AS_TEXT = 'the answer\'s text, or {"prediction": TEXT}.'
_AS_LABELS = 'labels, with any "probabilities" as numbers for "choices" that are spelled alike.'
_AS_INDEX = '{"prediction": INDEX}, an index, or a list of one score per choice.'


def write_predictions(
    kind: Kind,
    questions: Iterable[Question],
    scores: Mapping[str, Sequence[float] | Array],
    folder: Path,
    split: str,
    classes: Sequence[str] = (),
) -> list[Path]:
    """Write the scored questions in the order given, on which official scorers rely."""
    scored = [  # a batch may have padded the scores
        (q, np.asarray(scores[q.id][: len(q.choices) or None])) for q in questions if q.id in scores
    ]
    for question, values in scored:
        if not np.isfinite(values).all():
            raise Error(f"The scores of question {question.id} are not finite: {values}.")
    if (task := task_of(kind)).is_exclusive:
        document = dataset_kind(kind).prediction_document(scored, classes)
    else:
        document = {q.id: {**task.answer(s, classes), "answer": task.truth(q)} for q, s in scored}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"predictions-{split}.json"
    path.write_text(json.dumps(document, indent=1 if task.is_exclusive else None), encoding="utf-8")
    return [path, *dataset_kind(kind).write_submission(document, folder, split)]


def read_predictions(kind: Kind, path: Path) -> dict[str, Any]:
    """By question id, the chosen index, or the text of a class or open answer."""
    predictions, is_named = {}, task_of(kind).target == "class"
    for id, entry in dataset_kind(kind).prediction_entries(path):
        value = entry.get("prediction") if isinstance(entry, dict) else entry
        choice: int | str | None = whole_number(value)
        if is_named and (isinstance(value, str) or choice is not None):
            choice = plain_text(value) if isinstance(value, str) else str(choice)
        elif not is_named and isinstance(value, list):
            choice = best(_scores(path, id, value))
        if choice is None:
            raise UsageError(
                f"{path}: the entry for {id} is {json.dumps(entry)[:80]}. It must be "
                + (_AS_TEXT if is_named else _AS_INDEX)
            )
        predictions[id] = choice
    return predictions


def read_predicted_rows(path: Path) -> dict[str, str] | None:
    """The answer's text by id, from a table that `predict` wrote. None for any other file."""
    suffix = path.suffix.lower()
    is_list = suffix == ".json" and re.match(rb"\s*\[\s*\{", read_bytes(path))
    if not (is_list or suffix in (".csv", ".jsonl")):
        return None
    sheet = open_sheet(path, lambda header: "prediction" in map(loose, header))
    header = list(map(loose, sheet.header))
    if not {"id", "prediction"} <= set(header):
        raise UsageError(
            f"{path} must be one JSON object of predictions by id, or a table with the columns "
            "id and prediction, as `reelcache predict` writes it."
        )
    positions = [header.index(name) for name in ("id", "prediction")]
    text = as_written if suffix == ".csv" else str
    answers: dict[str, str] = {}
    lines, columns = sheet.columns(positions, 1 + max(positions))
    for line, id, answer in zip(lines, *columns, strict=True):
        if text(id) in answers:
            raise row_error(path, line, f"{id} has two predictions. Keep one.")
        answers[text(id)] = plain_text(text(answer))
    if not answers:
        raise UsageError(f"{path} has a header but no rows.")
    return answers


def read_graded(kind: Kind, path: Path) -> tuple[dict[str, Any], list[str]]:
    """By id, a number or a probability for each label, and the names of those labels."""
    said: dict[str, Any] = {}
    has_names = task_of(kind).has_names
    for id, entry in _entries(path):
        if id in said:
            raise UsageError(f"{path}: {id} has two predictions. Keep one.")
        try:
            said[id] = _label_shares(entry) if has_names else _finite(entry["prediction"])
        except (TypeError, ValueError, LookupError, OverflowError):
            raise UsageError(
                f"{path}: the entry for {id} is {json.dumps(entry)[:80]}. It must be "
                + (_AS_LABELS if has_names else 'a number, or {"prediction": NUMBER}.')
            ) from None
    if not has_names:
        return said, []
    names = sorted({name for shares in said.values() for name in shares})
    return {id: [shares.get(name, 0.0) for name in names] for id, shares in said.items()}, names


def _entries(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of a file that `predict` or a run wrote, each as a row of the JSON that `predict` writes."""
    if (answers := read_predicted_rows(path)) is None:
        for id, entry in read_json(path).items():
            yield id, entry if isinstance(entry, dict) else {"prediction": entry}
    elif path.suffix.lower() == ".csv":
        sheet = open_sheet(path, lambda header: "prediction" in map(loose, header))
        named = {at: name[2:] for at, name in enumerate(sheet.header) if re.match("[pP][_ ]", name)}
        columns = sheet.columns(list(named), 1 + max(named))[1] if named else []
        for (id, answer), *shares in zip(answers.items(), *columns, strict=True):
            yield id, {"prediction": answer, "choices": [*named.values()], "probabilities": shares}
    else:
        data = read_bytes(path)
        lines = filter(bytes.strip, data.splitlines())
        rows = json.loads(data) if path.suffix.lower() == ".json" else map(json.loads, lines)
        yield from zip(answers, rows, strict=True)


def _label_shares(entry: Mapping[str, Any]) -> dict[str, float]:
    if not entry.get("probabilities"):
        said = entry["prediction"]
        names = said.split(";") if isinstance(said, str) else said
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise TypeError(said)
        return {plain_text(name): 1.0 for name in names if name.strip()}
    if (said := entry.get("prediction")) and not any(name in said for name in entry["choices"]):
        raise ValueError(said)  # as when headings have been retyped
    shares = map(_finite, entry["probabilities"])
    return dict(zip(map(plain_text, map(str, entry["choices"])), shares, strict=True))


def _finite(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def choice_indexes(
    path: Path, answers: Mapping[str, str], questions: Mapping[str, Question]
) -> dict[str, int]:
    """Where each answer's text is among its question's choices, or its two videos."""
    indexes = {}
    for id, answer in answers.items():
        if id not in questions:
            raise UsageError(f"{path} answers {id}, and the source has no such question.")
        question = questions[id]
        candidates = map(plain_text, question.choices or question.media)
        places = [place for place, candidate in enumerate(candidates) if candidate == answer]
        if not places:
            raise UsageError(f"{path}: {answer!r} is none of the choices of {id}.")
        indexes[id] = question.answer if question.answer in places else places[0]
    return indexes


def read_scores(path: Path) -> dict[str, list[float]]:
    """One score per choice by question id."""
    return {id: _scores(path, id, entry) for id, entry in flattened(read_json(path))}


def _scores(path: Path, id: str, entry: Any) -> list[float]:
    try:
        scores = [float(score) for score in entry] if isinstance(entry, list) else []
    except (TypeError, ValueError, OverflowError):
        scores = []
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        raise UsageError(
            f"{path}: the entry for {id} is {json.dumps(entry)[:80]}. "
            "It must be a list of finite scores, one per choice."
        )
    return scores
