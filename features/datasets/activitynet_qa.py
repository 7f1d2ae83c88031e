"""ActivityNet-QA: for each split, a file of questions and one of open answers."""

from pathlib import Path

from reelcache.features.annotations import Annotations, Media, Question, Source
from reelcache.features.common.documents import load_json, plain_text, read_bytes
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets.files import find_by_id
from reelcache.features.datasets.interface import DatasetKind, Request
from reelcache.features.tasks import TASKS

_QUESTION_TYPES = ("motion", "spatial", "temporal")
_TYPES = (*_QUESTION_TYPES, "yes/no", "color", "object", "location", "number", "other")  # by number


class _ActivityNetQA(DatasetKind):
    def read(self, request: Request) -> Source | None:
        files = [
            folder / f"{split}_q.json"
            for folder in (request.path, request.path / "dataset")
            for split in ("train", "val", "test")
        ]
        questions = {q.id: q for file in files if file.is_file() for q in _questions(file)}
        media = {id: Media(id, f"{id}.mp4") for q in questions.values() for id in q.media}
        return Source(Annotations(self.name, media, questions), {}, request.path) if media else None


ACTIVITYNET_QA = _ActivityNetQA(
    "activitynet-qa", TASKS["open"], "ActivityNet-QA", _TYPES, find_files=find_by_id
)


def _questions(file: Path) -> list[Question]:
    split = file.name.removesuffix("_q.json")
    answer_file = file.with_name(f"{split}_a.json")
    asked, answered = (load_json(read_bytes(path), str(path)) for path in (file, answer_file))
    try:
        answers = {row["question_id"]: row for row in answered}
        return [
            Question(
                str(row["question_id"]),
                split,
                plain_text(row["question"]),
                (f"v_{row['video_name']}",),
                type=_TYPES[answers[row["question_id"]]["type"]],
                origin=file.name,
                label=plain_text(answers[row["question_id"]]["answer"]),
            )
            for row in asked
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{file} and {answer_file.name} are not as ActivityNet-QA publishes them ({error!r})."
        ) from None
