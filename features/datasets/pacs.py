"""PACS: questions on pairs of objects, each with a clip, a box and its materials."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Media, MediaFiles, Question, Source
from reelcache.features.common.documents import plain_text, read_json, whole_number
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import VIDEO_EXTENSIONS, names
from reelcache.features.datasets.boxes import fit_boxes
from reelcache.features.datasets.interface import DatasetKind, Request, Scores
from reelcache.features.tasks import TASKS

_WIDTH, _HEIGHT = 1280, 720  # of the frame on which the boxes were drawn
_SPLITS = ("train", "val", "test")
_TASK_FILES = {"qa": "{}_data.json", "material": "{}_data_mat.json"}
_LABELS = "test_labels.json"
_SOURCES = "youtube_info.json"


class _Pacs(DatasetKind):
    def read(self, request: Request) -> Source | None:
        files = [pattern.format(split) for pattern in _TASK_FILES.values() for split in _SPLITS]
        for folder in (request.path / "json", request.path) if request.path.is_dir() else ():
            if any((folder / name).is_file() for name in files):
                return _read(folder, request.labels)
        return None

    def is_unreleased(self, item: Media) -> bool:
        return not item.path

    def prediction_document(self, scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
        """The official format has two scores a row, so rows with choices take the usual one."""
        if any(question.choices for question, _ in scores):
            return super().prediction_document(scores, classes)
        document: dict[str, Any] = {}
        for question, values in scores:
            pair, _, question_id = question.id.partition("/")
            document.setdefault(pair, {})[question_id] = values.astype(float).tolist()
        return document


def _find_files(source: Source) -> Source:
    """The folder of videos may be the published one's parent, or hold the clips directly."""
    root = source.videos
    videos = root / "videos" if (root / "videos").is_dir() else root
    clips = _by_stem(videos, VIDEO_EXTENSIONS)
    images = _by_stem(root / "midframes", frozenset({".png", ".jpg", ".jpeg"}))
    sounds = _by_stem(root / "audio44100", frozenset({".wav"}))
    media, files = dict(source.annotations.media), {}
    for id in media:
        if id in clips or id in images or id in sounds:
            files[id] = MediaFiles(clips.get(id), images.get(id), sounds.get(id))
        if id in clips:
            media[id] = media[id]._replace(path=clips[id].name)
    annotations = replace(source.annotations, media=media)
    return replace(source, annotations=annotations, files=files, videos=videos)


PACS = _Pacs(
    "pacs",
    TASKS["pairs"],
    "PACS",
    question_sets=tuple(_TASK_FILES),
    takes_labels=True,
    find_files=_find_files,
)


def _read(folder: Path, labels: Path | None) -> Source:
    questions: dict[str, Question] = {}
    for split in _SPLITS:
        for type, pattern in _TASK_FILES.items():
            file = folder / pattern.format(split)
            for question in _questions(file, split, type) if file.exists() else ():
                if other := questions.get(question.id):
                    raise UsageError(f"{file}: {question.id} is also in {other.origin}.")
                questions[question.id] = question
    notes = []
    if labels or (folder / _LABELS).exists():
        notes.append(_add_labels(questions, labels or folder / _LABELS))

    objects_file = folder / "objects.json"
    objects = read_json(objects_file)
    ids = sorted({id for question in questions.values() for id in question.media})
    media, box_notes = fit_boxes({id: _object(objects_file, id, objects.get(id)) for id in ids})
    sourceless = _sourceless_objects(folder, ids)
    media |= {id: media[id]._replace(path="") for id in sourceless}  # unless a file is found
    notes += box_notes + _sourceless_notes(sourceless, questions)
    root = folder.parent if folder.name == "json" else folder
    return Source(Annotations(PACS.name, media, questions), {}, root, tuple(notes))


def _rows(file: Path) -> Iterator[tuple[str, str, Any]]:
    for pair, rows in read_json(file).items():
        if pair.count("_") != 1 or not isinstance(rows, dict):
            raise UsageError(
                f"{file}: {pair!r} must be two object ids joined by an underscore, "
                "and hold its questions by id."
            )
        for question_id, row in rows.items():
            yield pair, f"{pair}/{question_id}", row


def _questions(file: Path, split: str, type: str) -> Iterator[Question]:
    """Rows keep their own wording, which can differ from questions.json, and their own order."""
    for pair, id, row in _rows(file):
        text = row.get("text") if isinstance(row, dict) else None
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f'{file}: {id} has no "text".')
        unlabelled = split == "test" and row.get("label") is None
        answer = None if unlabelled else _label(file, id, row.get("label"))
        objects = tuple(pair.split("_"))
        yield Question(id, split, plain_text(text), objects, (), answer, type, file.name)


def _label(file: Path, id: str, written: object) -> int:
    label = whole_number(written)
    if label is None or label not in (0, 1):
        raise UsageError(f'{file}: the "label" of {id} is {written!r}. It must be 0 or 1.')
    return label


def _add_labels(questions: dict[str, Question], file: Path) -> str:
    """The file has the shape of test_data.json, with a label in each row or in its place."""
    count = 0
    for _, id, row in _rows(file):
        question = questions.get(id)
        if question is None or question.split != "test":
            raise UsageError(f"{file} labels {id}, which is not a row of the test split.")
        label = _label(file, id, row.get("label") if isinstance(row, dict) else row)
        questions[id] = question._replace(answer=label)
        count += 1
    if missing := [id for id, question in questions.items() if question.answer is None]:
        raise UsageError(f"{file} has no label for {len(missing):,} test rows: {some(missing)}.")
    return f"{count:,} test labels come from {file.name}, which is no part of the PACS release."


def _object(file: Path, id: str, entry: Any) -> Media:
    if not isinstance(entry, dict):
        raise UsageError(f"{file} does not describe {id}, which the questions name.")
    materials = entry.get("materials", [])
    if not isinstance(materials, list) or not all(isinstance(name, str) for name in materials):
        raise UsageError(f'{file}: the "materials" of {id} must be a list of names.')
    try:
        x0, y0, x1, y1 = map(float, entry["bounding_box"])
    except (KeyError, TypeError, ValueError, OverflowError):
        x0 = y0 = x1 = y1 = math.nan
    if not math.isfinite(x0 + y0 + x1 + y1):
        raise UsageError(f'{file}: the "bounding_box" of {id} must be [x0, y0, x1, y1] in pixels.')
    box = (x0 / _WIDTH, y0 / _HEIGHT, x1 / _WIDTH, y1 / _HEIGHT)
    return Media(id, f"{id}.mp4", box, tuple(plain_text(name).lower() for name in materials))


def _sourceless_objects(folder: Path, ids: Iterable[str]) -> set[str]:
    """Those for which the release names no video to cut them from."""
    if not (folder / _SOURCES).exists():
        return set()
    clips = read_json(folder / _SOURCES).values()
    return set(ids).difference(*(clip for clip in clips if isinstance(clip, dict)))


def _sourceless_notes(sourceless: set[str], questions: Mapping[str, Question]) -> list[str]:
    if not sourceless:
        return []
    rows = Counter(
        question.split
        for question in questions.values()
        if question.type == "qa" and not sourceless.isdisjoint(question.media)
    )
    affected = ", ".join(f"{count:,} {split}" for split, count in rows.items()) or "no"
    return [
        f"{len(sourceless):,} objects have no source video in {_SOURCES}, and {affected} QA rows "
        f"ask about them: {some(sorted(sourceless), 30)}."
    ]


def _by_stem(folder: Path, extensions: frozenset[str]) -> dict[str, Path]:
    paths = [folder / name for name in names(folder)]
    paths.sort(key=lambda path: path.suffix.lower() in (".mp4", ".png"))  # the published kinds win
    return {path.stem: path for path in paths if path.suffix.lower() in extensions}
