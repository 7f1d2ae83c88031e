"""One's own questions: multiple choice on a video, or which of two objects."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from reelcache.features.annotations import Annotations, Box, Media, Question, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.datasets import files
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.datasets.interface import Request
from reelcache.features.datasets.splitting import file_split_of, given_splits
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.answers import repeated_answer_notes
from reelcache.features.tasks.interface import Target, Task
from reelcache.features.tasks.table import ANSWER_COLUMNS, NoHeaderError, Record, Table

_SPLIT_FILES = {"train.csv", "val.csv", "valid.csv", "validation.csv", "test.csv"}


class _Object(NamedTuple):
    path: str
    box: Box | None


class _Entry(NamedTuple):
    table: Table
    record: Record
    objects: tuple[_Object, ...]
    split: str
    target: Target


def read(request: Request) -> Source:
    path = request.path
    if not path.is_dir():
        if files.is_media(path.name):
            return files.read_media_file(path)
        return _read_tables([request.table(path)], path.parent)
    tables, refusals = [], []
    for file in split_files(path):
        try:
            tables.append(request.table(file))
        except NoHeaderError as refusal:
            refusals.append(refusal)
    if not tables:  # a media folder may well carry a train.csv of something else
        return files.read_media_folder(path, remarks=tuple(map(str, refusals)))
    if refusals:
        raise refusals[0]
    return _read_tables(tables, path)


def split_files(folder: Path) -> list[Path]:
    found = [folder / name for name in files.names(folder) if name.lower() in _SPLIT_FILES]
    return sorted(found, key=lambda file: (file.stem.lower() == "test", file.name.lower()))


def _task(table: Table) -> Task:
    return next(task for task in TASKS.values() if task.recognises(table))


def _read_tables(tables: Sequence[Table], root: Path) -> Source:
    task = _task(tables[0])
    entries: list[_Entry] = []
    notes = []
    for table in tables:
        file_split = file_split_of(table.path)
        _check(table, task, file_split)
        objects = [tuple(_objects(table, record)) for record in table.records]
        splits = given_splits(table, file_split)
        targets = task.read(table)
        notes += repeated_answer_notes(table, [t.answer for t in targets])
        entries += [
            _Entry(table, record, row, split, target)
            for record, row, split, target in zip(
                table.records, objects, splits, targets, strict=True
            )
        ]

    media_ids = _media_ids(entries)
    media, box_notes = fit_boxes({id: Media(id, *item) for item, id in media_ids.items()})
    questions = {
        id: Question(
            id,
            entry.split,
            entry.record.cells["question"],
            tuple(media_ids[item] for item in entry.objects),
            entry.target.choices,
            entry.target.answer,
            entry.record.cells.get("type", ""),
            entry.table.path.name,
            entry.record.cells.get("group", ""),
        )
        for id, entry in zip(_question_ids(entries), entries, strict=True)
    }
    annotations = Annotations(task.name, media, questions)
    return Source(annotations, {}, root, (*notes, *box_notes, *_remarks(entries)))


def _check(table: Table, task: Task, file_split: str | None) -> None:
    if _task(table) is not task:
        raise UsageError(f"Either every file beside {table.path} has a video2 column, or none.")
    if table.columns.isdisjoint(ANSWER_COLUMNS) and file_split != "test":
        raise UsageError(f"{table.path} has no answer column. Add one; its cells may be empty.")


def _objects(table: Table, record: Record) -> Iterator[_Object]:
    for suffix in ("", "2"):
        if written := record.cells.get(f"video{suffix}"):
            if "\0" in written:
                raise table.error(record, f"its video{suffix} holds a zero byte.")
            path = posixpath.normpath(written.replace("\\", "/"))
            yield _Object(path, _box(table, record, f"box{suffix}"))


def _box(table: Table, record: Record, column: str) -> Box | None:
    if not (written := record.cells.get(column)):
        return None
    if box := parse_box(written):
        return box
    raise table.error(
        record,
        f"its {column} is {written!r}. Give left, top, right and bottom as fractions of the "
        "frame, not pixels, such as 0.25 0.1 0.75 0.9.",
    )


def _media_ids(entries: Sequence[_Entry]) -> dict[_Object, str]:
    """A video's path, followed by the box if the video shows several objects."""
    objects = dict.fromkeys(item for entry in entries for item in entry.objects)
    per_path = Counter(item.path for item in objects)
    return {
        item: f"{item.path}@{','.join(map(str, item.box))}"
        if item.box and per_path[item.path] > 1
        else item.path
        for item in objects
    }


def _question_ids(entries: Sequence[_Entry]) -> list[str]:
    """Ids come from a row's own content, so they last when other rows come, go or move."""
    qids = [entry.record.cells.get("qid", "") for entry in entries]
    given = [qid for qid in qids if qid]
    qids_are_unique = len(set(given)) == len(given)
    rows_of = defaultdict(list)
    for row, (qid, entry) in enumerate(zip(qids, entries, strict=True)):
        paths = [item.path for item in entry.objects]
        if not qid:
            content = [entry.objects, entry.record.cells["question"], entry.record.choices]
            rows_of[f"{paths[0]}_{digest_json(content)[:10]}"].append(row)
        else:
            rows_of[qid if qids_are_unique else "_".join([*paths, qid])].append(row)

    ids = [""] * len(entries)
    for id, rows in rows_of.items():
        if len(rows) > 1 and any(qids[row] for row in rows):
            first, second = entries[rows[0]], entries[rows[1]]
            raise second.table.error(
                second.record,
                f"its video and qid are those of {first.table.path.name}, row "
                f"{first.record.line}. Give each question its own qid.",
            )
        rows.sort(key=lambda row: (entries[row].split, sorted(entries[row].record.cells.items())))
        for copy, row in enumerate(rows, 1):
            ids[row] = id if copy == 1 else f"{id}-{copy}"
    return ids


def _remarks(entries: Sequence[_Entry]) -> Iterator[str]:
    unlabelled = [
        f"{entry.table.path.name} row {entry.record.line}"
        for entry in entries
        if entry.target.answer is None and entry.split != "test"
    ]
    if unlabelled:
        yield f"Questions without an answer ({len(unlabelled):,}): {some(unlabelled)}."
