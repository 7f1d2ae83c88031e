"""NExT-QA's CSV files, as published and as other projects have copied them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Media, Question, Source
from reelcache.features.common.documents import read_json, whole_number
from reelcache.features.common.media_files import is_media, is_picture
from reelcache.features.datasets.files import find_by_id
from reelcache.features.datasets.interface import DatasetKind, Request, Unit
from reelcache.features.datasets.splitting import given_splits, split_files, split_in_name
from reelcache.features.tables.answers import read_answers, read_labels, repeated_answer_notes
from reelcache.features.tables.files import NoHeaderError
from reelcache.features.tables.table import TIME_COLUMNS, Record, Table, plain_heading
from reelcache.features.tasks import TASKS

_TYPES = ("CW", "CH", "TN", "TP", "TC", "DC", "DL", "DO")
_FAMILIES = {"C": "causal", "T": "temporal", "D": "descriptive"}
_CHOICES = 5
_MAP = "map_vid_vidorID.json"
_SCIENTIFIC = re.compile(r"\d[.,]?(\d*)E\+(\d\d)", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}([,.'\s]\d{3})+")


class _NextQA(DatasetKind):
    def read(self, request: Request) -> Source | None:
        path = request.path
        if path.is_dir():
            folders = (path, path / "nextqa", path / "dataset" / "nextqa")
            paths = next(filter(None, map(split_files, folders)), [])
            paths = [file for file in paths if file.stem == request.only] or paths
        else:
            paths = [] if is_media(path.name) or is_picture(path.name) else [path]
        try:
            if not (paths and all(_recognises(request.table(file)) for file in paths)):
                return None
        except NoHeaderError:
            return None
        root = path if path.is_dir() else path.parent
        return _read(list(map(request.table, paths)), root, request.split)

    def defaults(self, method: str | None, backbone: str = "") -> dict[str, Any]:
        model = {"width": 512} if backbone == "hcrn" else {}
        if method == "mcr":
            return model | {"batch_size": 64, "decay_every": 5}
        if method == "igv":
            return model | {"batch_size": 256, "patience": 5}
        if backbone == "hcrn":
            schedule = {"lr": 1e-4, "epochs": 50, "patience": None, "decay_every": 10}
            return model | schedule | {"loss": "summed_hinge", "clip_norm": 12}
        return {"lr": 5e-5, "epochs": 49, "loss": "hinge", "patience": 5}

    def units(self, questions: Sequence[Question]) -> list[Unit]:
        """The official scorer folds "previous" into "next"."""
        groups = ((_FAMILIES.get(q.type[:1]), q.type.replace("TP", "TN")) for q in questions)
        return [Unit((q,), tuple(filter(None, g))) for q, g in zip(questions, groups, strict=True)]


NEXTQA = _NextQA(
    "nextqa",
    TASKS["choices"],
    "NExT-QA",
    group_order=(*_FAMILIES.values(), "CW", "CH", "TN", "TC", "DC", "DL", "DO"),
    find_files=find_by_id,
)


def _recognises(table: Table) -> bool:
    """NExT-QA has one's own columns too, but names videos by id and has its own types."""
    columns = table.columns.keys()
    if not (table.has_choices and columns >= {"qid", "type"}):
        return False
    has_extensions = any(is_media(record.cells["video"]) for record in table.records)
    if has_extensions or columns & {"video2", *TIME_COLUMNS}:
        return False
    return "framecount" in map(plain_heading, table.header) or all(
        record.cells["type"].upper() in _TYPES and len(record.choices) == _CHOICES
        for record in table.records
    )


def _read(tables: Sequence[Table], root: Path, stated: str | None) -> Source:
    questions: dict[str, Question] = {}
    places: dict[str, str] = {}
    notes, others = [], {}
    for table in tables:
        for record in table.records:
            _check(table, record)
        videos = [(_id(table, record, "video"),) for record in table.records]
        splits = given_splits(table, split_in_name(table.path), stated)
        answers, folds = read_answers(table, counts_from=0), read_labels(table, "fold")
        notes += repeated_answer_notes(table)
        origin = table.path.name
        for record, video, split, answer, fold, other in zip(
            table.records, videos, splits, answers, folds, table.other_rows(), strict=True
        ):
            if split is None:
                continue
            id = f"{video[0]}_{_id(table, record, 'qid')}"
            if id in questions:
                raise table.error(record, f"question {id} is also in {places[id]}. Keep one.")
            places[id] = f"{origin}, row {record.line}"
            text, type = record.cells["question"], record.cells["type"].upper()
            group = record.cells.get("group", "")
            questions[id] = Question(
                id, split, text, video, record.choices, answer, type, origin, group, fold=fold
            )
            others[id] = other
    map_file = tables[0].path.with_name(_MAP)
    paths = read_json(map_file) if map_file.exists() else {}
    ids = dict.fromkeys(question.media[0] for question in questions.values())
    media = {id: Media(id, f"{paths.get(id, id)}.mp4") for id in ids}
    annotations = Annotations(NEXTQA.name, media, questions)
    return Source(annotations, {}, root, tuple(notes), tables[0].reading(), others)


def _check(table: Table, record: Record) -> None:
    if len(record.choices) != _CHOICES:
        raise table.error(record, f"it has {len(record.choices)} choices, and NExT-QA has five.")
    if record.cells["type"].upper() not in _TYPES:
        raise table.error(
            record, f"its type is {record.cells['type']!r}. NExT-QA's are {', '.join(_TYPES)}."
        )


def _id(table: Table, record: Record, column: str) -> str:
    """NExT-QA's ids are numbers, which spreadsheets and pandas like to reformat."""
    written = record.cells[column]
    if written.isdecimal() and written.isascii():
        return written
    if not written:
        raise table.error(record, f"its {column} is empty.")
    if (parts := _SCIENTIFIC.fullmatch(written)) and len(parts[1]) < int(parts[2]):
        raise table.error(
            record,
            f"a spreadsheet has rounded its {column} to {written}. Use the published file, or "
            "format that column as text before saving.",
        )
    if _GROUPED.fullmatch(written):
        return re.sub(r"\D", "", written)
    number = whole_number(written)
    return written if number is None else str(number)
