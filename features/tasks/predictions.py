"""Prediction files in each dataset's official format, both ways."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.documents import parse_json, read_json, whole_number
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.datasets.causal_vidqa import ITEMS, UNLABELLED

_SUBMISSION_MEMBER = "answer.json"
_MAX_SUBMISSION_BYTES = 2**28  # the full test set's takes under 1 MB


def write_predictions(
    kind: Kind,
    questions: Iterable[Question],
    scores: Mapping[str, Sequence[float]],
    folder: Path,
    split: str,
) -> list[Path]:
    """Write the scored questions in the order given, on which Causal-VidQA's scorer relies."""
    scored = [(q, [float(score) for score in scores[q.id]]) for q in questions if q.id in scores]
    document: dict[str, Any] = {}
    for question, values in scored:
        values = values[: len(question.choices) or None]  # a batch may have padded them
        if not all(map(math.isfinite, values)):
            raise Error(f"The scores of question {question.id} are not finite: {values}.")
        if kind == "pacs":
            pair, _, question_id = question.id.partition("/")
            document.setdefault(pair, {})[question_id] = values
        else:
            answer = UNLABELLED if question.answer is None else question.answer
            document[question.id] = {"prediction": _best(values), "answer": answer}
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"predictions-{split}.json"]
    paths[0].write_text(json.dumps(document, indent=1), encoding="utf-8")
    if kind == "causal-vidqa":
        paths.append(folder / f"submission-{split}.zip")
        _write_submission(paths[1], document)
    return paths


def read_predictions(kind: Kind, path: Path) -> dict[str, int]:
    """The chosen index by question id. Labels in the file are ignored."""
    is_submission = kind == "causal-vidqa" and zipfile.is_zipfile(path)
    predictions = {}
    for id, entry in _entries(_read_submission(path) if is_submission else read_json(path)):
        value = entry.get("prediction") if isinstance(entry, dict) else entry
        choice = _best(_scores(path, id, value)) if isinstance(value, list) else whole_number(value)
        if choice is None:
            raise UsageError(
                f"{path}: the entry for {id} is {json.dumps(entry)[:80]}. It must be "
                '{"prediction": INDEX}, an index, or a list of one score per choice.'
            )
        predictions[id] = choice
    return predictions


def read_scores(path: Path) -> dict[str, list[float]]:
    """One score per choice by question id, from PACS's format or a flat object of lists."""
    return {id: _scores(path, id, entry) for id, entry in _entries(read_json(path))}


def _best(scores: Sequence[float]) -> int:
    return max(range(len(scores)), key=scores.__getitem__)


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


def _entries(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten PACS's pairs and a submission's videos into question ids."""
    for key, entry in document.items():
        if not isinstance(entry, dict) or "prediction" in entry:
            yield key, entry
        elif any(isinstance(entry.get(item.section), dict) for item in ITEMS):
            for index, item in enumerate(ITEMS):
                section = entry.get(item.section)
                if isinstance(section, dict) and item.field in section:
                    yield f"{key}_{index}", section[item.field]
        elif key.startswith("object") or all(isinstance(value, list) for value in entry.values()):
            yield from ((f"{key}/{question_id}", value) for question_id, value in entry.items())
        else:
            yield key, entry


def _write_submission(path: Path, predictions: Mapping[str, Any]) -> None:
    answers: dict[str, dict[str, dict[str, int]]] = {}
    for id, entry in predictions.items():
        video, _, index = id.rpartition("_")
        item = ITEMS[int(index)]
        answers.setdefault(video, {}).setdefault(item.section, {})[item.field] = entry["prediction"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_SUBMISSION_MEMBER, json.dumps(answers))


def _read_submission(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(_SUBMISSION_MEMBER).file_size > _MAX_SUBMISSION_BYTES:
                raise UsageError(f"{path} unpacks to over 256 MB, far more than a submission.")
            return parse_json(archive.read(_SUBMISSION_MEMBER), f"{path}:{_SUBMISSION_MEMBER}")
    except KeyError:
        raise UsageError(f"{path} must hold {_SUBMISSION_MEMBER} at its root.") from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UsageError(f"Cannot unpack {path}: {error}.") from None
