"""Causal-VidQA: pickled splits, and a folder of six questions for each video."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.annotations import Annotations, Media, Question, Source
from reelcache.features.common.documents import plain_text, read_json, whole_number
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import read_id_list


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
UNLABELLED = -1
CHOICES = 5
_SPLIT_FILES = {"train": "train.pkl", "val": "valid.pkl", "test": "test.pkl"}


def annotation_folder(path: Path) -> Path | None:
    """The folder that holds split/ and QA/, if `path` is Causal-VidQA."""
    for folder in (path, path / "data"):
        if any((folder / "split" / name).is_file() for name in _SPLIT_FILES.values()):
            return folder
    return None


def read(folder: Path, root: Path, only: str | None) -> Source:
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
    return Source(Annotations("causal-vidqa", media, questions), {}, root)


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
