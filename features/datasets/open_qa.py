"""The benchmarks of open answers: ActivityNet-QA, MSVD-QA and its twin MSRVTT-QA."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Media, Question, Source
from reelcache.features.common.documents import load_json, plain_text, read_bytes, read_text
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets.files import find_by_id
from reelcache.features.datasets.interface import DatasetKind, Request
from reelcache.features.tables.files import NoHeaderError
from reelcache.features.tables.table import Table, read_table
from reelcache.features.tasks import TASKS

_QUESTION_TYPES = ("motion", "spatial", "temporal")
_ACTIVITYNET_TYPES = (
    *_QUESTION_TYPES,
    "yes/no",
    "color",
    "object",
    "location",
    "number",
    "other",
)  # by number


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
    "activitynet-qa", TASKS["open"], "ActivityNet-QA", _ACTIVITYNET_TYPES, find_files=find_by_id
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
                type=_ACTIVITYNET_TYPES[answers[row["question_id"]]["type"]],
                origin=file.name,
                label=plain_text(answers[row["question_id"]]["answer"]),
            )
            for row in asked
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{file} and {answer_file.name} are not as ActivityNet-QA publishes them ({error!r})."
        ) from None


_SPLITS = {f"{split}_qa.json": split for split in ("train", "val", "test")}
_MSVD_TYPES = ("what", "who", "how", "when", "where")  # a question's first word
_MAPPING = "youtube_mapping.txt"


@dataclass(frozen=True, kw_only=True)
class _NumberedVideos(DatasetKind):
    file_name: str  # with braces for the video's number
    headings: frozenset[str] = frozenset({"id", "video_id", "question", "answer"})

    def read(self, request: Request) -> Source | None:
        root = request.path if request.path.is_dir() else request.path.parent
        files = [root / name for name in _SPLITS if request.path in (root, root / name)]
        try:
            tables = [request.table(file) for file in files if file.is_file()]
        except NoHeaderError:
            return None
        if request.columns or not (tables and all(map(self._recognises, tables))):
            return None
        questions: dict[str, Question] = {}
        others: dict[str, dict[str, Any]] = {}
        for table in (read_table(known.path, {"qid": "id"}) for known in tables):
            for record, other in zip(table.records, table.other_rows(), strict=True):
                cells, origin = record.cells, table.path.name
                if (id := cells["qid"]) in questions or not id:
                    raise table.error(record, f"its id, {id!r}, is empty or that of another row.")
                word = cells["question"].split()[0].lower()
                questions[id] = Question(
                    id,
                    _SPLITS[origin],
                    cells["question"],
                    (cells["video"],),
                    type=word if word in _MSVD_TYPES else "",
                    origin=origin,
                    label=cells["answer"],
                )
                others |= {id: other} if other else {}
        names = _youtube_names(root / _MAPPING)
        paths = {q.media[0]: self.file_name.format(q.media[0]) for q in questions.values()}
        media = {id: Media(id, names.get(path, path)) for id, path in paths.items()}
        return Source(Annotations(self.name, media, questions), {}, root, others=others)

    def _recognises(self, table: Table) -> bool:
        is_numbered = all(record.cells["video"].isdecimal() for record in table.records)
        return set(table.header) == self.headings and is_numbered


def _find_msvd(source: Source) -> Source:
    found = find_by_id(source, "vid")
    note = f"Videos with YouTube's names are found if {_MAPPING} lies beside the questions."
    return found if found.files else replace(found, notes=(note,))


MSVD_QA = _NumberedVideos(
    "msvd-qa", TASKS["open"], "MSVD-QA", _MSVD_TYPES, find_files=_find_msvd, file_name="vid{}.avi"
)
MSRVTT_QA = replace(
    MSVD_QA,
    name="msrvtt-qa",
    title="MSRVTT-QA",
    find_files=find_by_id,
    file_name="video{}.mp4",
    headings=MSVD_QA.headings | {"category_id"},
)


def _youtube_names(file: Path) -> dict[str, str]:
    """MSVD's clips are distributed under the first word of a line, and numbered by the second."""
    lines = [line.split() for line in read_text(file).splitlines()] if file.exists() else []
    for number, words in enumerate(lines, 1):
        if len(words) not in (0, 2):
            raise UsageError(f"{file}, line {number}: write a clip's name, a space, and vid<N>.")
    return {f"{words[1]}.avi": f"{words[0]}.avi" for words in lines if words}
