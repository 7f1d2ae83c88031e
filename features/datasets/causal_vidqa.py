"""Causal-VidQA: pickled splits, and a folder of six questions for each video."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.annotations import Annotations, Media, Question, Source
from reelcache.features.common.documents import parse_json, plain_text, read_json, whole_number
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import read_id_list
from reelcache.features.datasets.files import find_by_id
from reelcache.features.datasets.interface import UNLABELLED, DatasetKind, Request, Unit
from reelcache.features.tasks import TASKS


class Item(NamedTuple):
    type: str
    section: str
    field: str


# In the official order: a question's id is `<video>_<index here>`.
ITEMS = (
    Item("descriptive", "descriptive", "answer"),
    Item("explanatory", "explanatory", "answer"),
    Item("predictive_answer", "predictive", "answer"),
    Item("predictive_reason", "predictive", "reason"),
    Item("counterfactual_answer", "counterfactual", "answer"),
    Item("counterfactual_reason", "counterfactual", "reason"),
)
CHOICES = 5
_SPLIT_FILES = {"train": "train.pkl", "val": "valid.pkl", "test": "test.pkl"}
_SUBMISSION_MEMBER = "answer.json"
_MAX_SUBMISSION_BYTES = 2**28  # the full test set's takes under 1 MB


class _CausalVidQA(DatasetKind):
    def read(self, request: Request) -> Source | None:
        for folder in (request.path, request.path / "data"):
            if any((folder / "split" / name).is_file() for name in _SPLIT_FILES.values()):
                return _read(folder, request.path, request.only)
        return None

    def defaults(self, method: str | None, backbone: str = "") -> dict[str, Any]:
        model = {"variant": self.name, "subsets": 16, "text_slots": 80, "batch_size": 128}
        if method == "mcr":
            return model | {"decay_every": 5}
        if method == "igv":
            return model | {"batch_size": 256, "patience": 5}
        return model | {"lr": 2e-4, "loss": "hinge", "patience": 5}

    def units(self, questions: Sequence[Question]) -> list[Unit]:
        """An answer that has a reason earns its point only together with it."""
        by_type = {(question.media, question.type): question for question in questions}
        units = []
        for question in questions:
            section, _, part = question.type.partition("_")
            units.append(Unit((question,), (question.type,), overall=not part))
            if part == "answer" and (reason := by_type.get((question.media, f"{section}_reason"))):
                units.append(Unit((question, reason), (section,)))
        return units

    def write_submission(self, document: Mapping[str, Any], folder: Path, split: str) -> list[Path]:
        answers: dict[str, dict[str, dict[str, int]]] = {}
        for id, entry in document.items():
            video, _, index = id.rpartition("_")
            _, section, field = ITEMS[int(index)]
            answers.setdefault(video, {}).setdefault(section, {})[field] = entry["prediction"]
        path = folder / f"submission-{split}.zip"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_SUBMISSION_MEMBER, json.dumps(answers))
        return [path]

    def prediction_entries(self, path: Path) -> Iterator[tuple[str, Any]]:
        """A submission has an entry for each video."""
        document = _read_submission(path) if zipfile.is_zipfile(path) else read_json(path)
        for key, entry in document.items():
            sections = entry if isinstance(entry, dict) else {}
            choices = [_field(sections, item.section, item.field) for item in ITEMS]
            found = [(f"{key}_{i}", c) for i, c in enumerate(choices) if c is not None]
            yield from found or [(key, entry)]


CAUSAL_VIDQA = _CausalVidQA(
    "causal-vidqa",
    TASKS["choices"],
    "Causal-VidQA",
    group_order=("descriptive", "explanatory", "predictive", "counterfactual"),
    find_files=find_by_id,
)


def _read(folder: Path, root: Path, only: str | None) -> Source:
    if not (folder / "QA").is_dir():
        raise UsageError(f"{folder} has Causal-VidQA's split/ but no QA/. Unpack QA.tar there.")
    media: dict[str, Media] = {}
    questions: dict[str, Question] = {}
    for split, name in _SPLIT_FILES.items():
        file = folder / "split" / name
        for video in read_id_list(file) if only in (None, split) and file.exists() else []:
            if video in media:
                raise UsageError(f"{file} lists {video}, which the splits have listed already.")
            if "/" in video or video in ("", ".", ".."):
                raise UsageError(f"{file} lists {video!r}, which is not a video id.")
            media[video] = Media(video, f"{video}/{video}.mp4")
            for question in _questions(folder / "QA" / video, video, split, name):
                questions[question.id] = question
    return Source(Annotations(CAUSAL_VIDQA.name, media, questions), {}, root)


def _questions(folder: Path, video: str, split: str, origin: str) -> Iterator[Question]:
    text_file, answer_file = folder / "text.json", folder / "answer.json"
    texts = read_json(text_file)
    answers = None if split == "test" and not answer_file.exists() else read_json(answer_file)
    for index, item in enumerate(ITEMS):
        text = _field(texts, item.section, "question")
        choices = _field(texts, item.section, item.field)
        if not (
            isinstance(choices, list)
            and len(choices) == CHOICES
            and all(isinstance(words, str) for words in (text, *choices))
        ):
            raise UsageError(
                f"{text_file}: {item.section} needs a question, and five texts as its {item.field}."
            )
        answer = UNLABELLED if answers is None else _field(answers, item.section, item.field)
        label = whole_number(answer)
        if label is None or not UNLABELLED <= label < CHOICES:
            raise UsageError(
                f"{answer_file}: the {item.section} {item.field} is {answer!r}. "
                "It must be 0 to 4, or -1 if unknown."
            )
        yield Question(
            f"{video}_{index}",
            split,
            plain_text(text),
            (video,),
            tuple(map(plain_text, choices)),
            None if label == UNLABELLED else label,
            item.type,
            origin,
        )


def _field(document: dict[str, Any], section: str, field: str) -> Any:
    fields = document.get(section)
    return fields.get(field) if isinstance(fields, dict) else None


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
