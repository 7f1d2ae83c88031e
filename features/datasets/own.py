"""One's own data: a table, a folder with a table for each split, or media files alone."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.annotations import Annotations, Box, Media, Question, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.media_files import is_media, is_picture, names
from reelcache.features.datasets import media_folder
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.datasets.files import walk
from reelcache.features.datasets.interface import Request
from reelcache.features.datasets.splitting import (
    METADATA,
    file_split_of,
    given_splits,
    recording_of,
    split_files,
)
from reelcache.features.tables import answers
from reelcache.features.tables.files import TABLE_SUFFIXES, NoHeaderError
from reelcache.features.tables.table import LABEL_COLUMNS, TIME_COLUMNS, Record, Table
from reelcache.features.tasks import task_of_table
from reelcache.features.tasks.interface import Target, Task


class _Entry(NamedTuple):
    table: Table
    record: Record
    objects: tuple[Media, ...]  # their ids lack the boxes
    split: str
    target: Target
    fold: str
    others: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.table.path.name}, row {self.record.line}"


def read(request: Request) -> Source:
    path = request.path
    if path.is_dir() and path.suffix != ".parquet":
        return _read_folder(request)
    if is_media(path.name) or is_picture(path.name):
        return media_folder.read_files(path.parent, [path.name])
    return _read_tables([request.table(path)], path.parent, request)


def _read_folder(request: Request) -> Source:
    path, tables, refusals = request.path, [], []
    for file in split_files(path):
        try:
            tables.append(request.table(file))
        except NoHeaderError as refusal:
            refusals.append(refusal)
    # A media folder may well carry a train.csv of something else.
    if request.header or any(map(_states_task, tables)):
        if refusals or not tables:
            raise refusals[0] if refusals else UsageError(f"--header is for a file, not {path}.")
        source, read = _read_tables(tables, path, request), {table.path.name for table in tables}
        unread = [n for n in names(path) if n.lower().endswith(TABLE_SUFFIXES) and n not in read]
        note = f"These tables are not read: {some(unread, 20)}. To take one, extract it with --add."
        return replace(source, notes=(*source.notes, *[note] * bool(unread)))

    listing, tables = walk(path), []
    for name in sorted(name for name in listing.others if posixpath.basename(name) in METADATA):
        with suppress(NoHeaderError):  # it is named with the other files that are skipped
            tables.append(request.table(path / name))
    if not (tables and (request.columns or any(map(_states_task, tables)))):
        folder = media_folder.read_folder(path, listing, list(map(str, refusals)))
        if not tables or folder.annotations.kind != "media":
            return folder
    source = _read_tables(tables, path, request)
    listed = {item.path for item in source.annotations.media.values()}
    strays = [name for name in listing.media if name not in listed]
    note = f"In no row of the metadata, and skipped ({len(strays):,}): {some(strays, 3)}."
    return replace(source, notes=(*source.notes, *[note] * bool(strays)))


def _states_task(table: Table) -> bool:
    return not table.columns.keys().isdisjoint({"question", *LABEL_COLUMNS})


def _read_tables(tables: Sequence[Table], root: Path, request: Request) -> Source:
    task = task_of_table(next(filter(_states_task, tables), tables[0]))
    idle = ["caption", *["label"] * task.has_text, *["qid", "type", "fold"] * (not task.target)]
    entries: list[_Entry] = []
    notes = []
    for table in tables:
        splits = given_splits(table, file_split_of(table.path), request.split)
        _check(table, task, request.needs_answers, is_test=set(splits) <= {"test", None})
        objects = _objects_by_row(table, table.path.parent.relative_to(root).as_posix())
        targets, folds = task.read(table), answers.read_labels(table, "fold")
        rows = zip(
            table.records, objects, splits, targets, folds, table.other_rows(*idle), strict=True
        )
        entries += (_Entry(table, r, o, s, *rest) for r, o, s, *rest in rows if s is not None)
        notes += task.notes(table, targets) + _column_notes(table, idle)
    if not entries:
        raise UsageError(f"--split {request.split} leaves out every row of {tables[0].path}.")
    if len({bool(entry.split) for entry in entries}) > 1 and tables[0].path.name in METADATA:
        stray = next(entry.table.path for entry in entries if not entry.split)
        raise UsageError(
            f"{stray} lies in no folder named train, validation or test, as the other tables do. "
            "Extract each table by itself, with --split and --add."
        )

    media_ids = _media_ids(entries)
    media, box_notes = fit_boxes({id: item._replace(id=id) for item, id in media_ids.items()})
    ids = _question_ids(entries) if task.has_text else _item_ids(entries, media_ids)
    questions = {}
    if task.target or any(entry.split or entry.record.cells.get("group") for entry in entries):
        questions = _questions(ids, entries, media_ids)
    else:  # there is nothing to say of these media
        ids = [media_ids[entry.objects[0]] for entry in entries]
    if task.target and (repeats := len(entries) - len(questions)):
        notes.append(f"{repeats:,} rows repeat an earlier one, and count once.")
    if task.target and request.needs_answers:
        asked = ((questions[id], entry) for id, entry in zip(ids, entries, strict=True))
        if unlabelled := [e.place for q, e in asked if not q.is_labelled and q.split != "test"]:
            notes.append(f"Rows without an answer ({len(unlabelled):,}): {some(unlabelled)}.")
    return Source(
        Annotations(task.name, media, questions),
        {},
        root,
        (*dict.fromkeys(notes), *box_notes),
        tuple(dict.fromkeys(pair for table in tables for pair in table.reading(*idle))),
        _others(ids, entries),
        any(table.embeds_media for table in tables),
    )


def _column_notes(table: Table, idle: Sequence[str]) -> list[str]:
    lost = [title for at, title in enumerate(table.header) if at not in table.values]
    remarks = {"not used": table.unused(*idle), "bytes or too large, and not kept": lost}
    return [
        f"{table.path.name}: these columns are {remark}: {some(titles, 20)}."
        for remark, titles in remarks.items()
        if titles
    ]


def _questions(
    ids: Sequence[str], entries: Sequence[_Entry], media_ids: Mapping[Media, str]
) -> dict[str, Question]:
    questions: dict[str, Question] = {}
    for id, entry in zip(ids, entries, strict=True):
        cells = entry.record.cells
        row = Question(
            id,
            entry.split,
            cells.get("question", ""),
            tuple(map(media_ids.__getitem__, entry.objects)),
            type=cells.get("type", ""),
            origin=entry.table.path.name,
            group=cells.get("group", "" if entry.split else recording_of(entry.objects[0].path)),
            fold=entry.fold,
            **entry.target._asdict(),
        )
        if questions.setdefault(id, row) != row:
            raise entry.table.error(
                entry.record,
                f"{id} is also in {entries[ids.index(id)].place}, with other cells. An item has "
                "one label and one split: keep one row, give each its own start and end, or list "
                "its labels in one cell headed labels.",
            )
    return questions


def _others(ids: Sequence[str], entries: Sequence[_Entry]) -> dict[str, dict[str, Any]]:
    """A column in which the rows of one id differ, as its captions do, becomes one of lists."""
    rows = defaultdict(list)
    for id, entry in zip(ids, entries, strict=True):
        if entry.others:
            rows[id].append(entry.others)
    varied = {
        title
        for first, *rest in rows.values()
        for row in rest
        for title in row
        if row[title] != first.get(title)
    }
    return {
        id: each[0] | {title: [row.get(title) for row in each] for title in sorted(varied)}
        for id, each in rows.items()
    }


def _check(table: Table, task: Task, needs_answers: bool, is_test: bool) -> None:
    columns = table.columns.keys()
    lacks_answers = task.answer_columns and columns.isdisjoint(task.answer_columns)
    if needs_answers and lacks_answers and not is_test:
        name = task.answer_columns[0]
        raise UsageError(
            f"{table.path} has no {name} column. Name it with --column {name}=HEADING, or add one; "
            "its cells may be empty. If it is a test file without them, give --split test."
        )
    own = task_of_table(table)
    if own is not task and (own.target or task.has_text):
        raise UsageError(
            f"{table.path} holds {own.description}, and the file beside it {task.description}. "
            "Give them the same columns."
        )
    has_end = "end" in {*columns, *table.stated} or "duration" in columns
    if "start" in columns and not has_end and any(table.span(r)[0] for r in table.records):
        raise UsageError(
            f"{table.path} says where segments start, but not where they end. Give --column "
            "end=HEADING, or their length as --column duration=HEADING or --column duration=10. "
            "--column end= runs each to its file's end, and --column start= takes whole files."
        )
    if "question" in columns:
        answers.check_blanks(table)
    if task.name == "open":
        answers.check_open_answers(table)
    elif own.name == "classification" and needs_answers:
        answers.check_single_labels(table)


def _objects_by_row(table: Table, folder: str) -> list[tuple[Media, ...]]:
    """Many rows name the same clip, and its cells are read once. Paths start from `folder`."""
    used = [name for name in table.columns if name.startswith(("video", "box", *TIME_COLUMNS))]
    keys = list(map(itemgetter(*used), (record.cells for record in table.records)))
    known: dict[object, tuple[Media, ...]] = {}
    for key, record in zip(keys, table.records, strict=True):
        if key not in known:
            known[key] = tuple(_objects(table, record, folder))
    return [known[key] for key in keys]


def _objects(table: Table, record: Record, folder: str) -> Iterator[Media]:
    """An id is the path, with a segment's times as a browser takes them."""
    has_own_times = "start2" in table.columns or "end2" in table.columns
    for suffix in ("", "2") if "video2" in table.columns else ("",):
        path = table.video(record, f"video{suffix}")
        id = path = path if folder == "." else posixpath.normpath(posixpath.join(folder, path))
        start, end = table.span(record, suffix if has_own_times else "")
        start = (start or 0.0) if start or end else None  # from 0 to the end is the whole video
        if start is not None:
            id += f"#t={start:.15g}" + (f",{end:.15g}" if end else "")
        yield Media(id, path, _box(table, record, f"box{suffix}"), start=start, end=end)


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


def _media_ids(entries: Sequence[_Entry]) -> dict[Media, str]:
    """A clip's id, followed by the box if the clip shows several objects."""
    clips = {item: item.id for entry in entries for item in entry.objects}
    counts = Counter(clips.values())
    return {
        item: f"{clip}@{','.join(map(str, item.box))}" if item.box and counts[clip] > 1 else clip
        for item, clip in clips.items()
    }


def _item_ids(entries: Sequence[_Entry], media_ids: Mapping[Media, str]) -> list[str]:
    pairs = [(media_ids[e.objects[0]], e.record.cells.get("qid", "")) for e in entries]
    qids = [qid for _, qid in set(pairs) if qid]
    if len(set(qids)) < len(qids):
        return [f"{item}_{qid}" if qid else item for item, qid in pairs]
    return [qid or item for item, qid in pairs]


def _question_ids(entries: Sequence[_Entry]) -> list[str]:
    """Ids come from a row's own content, so they last when other rows come, go or move."""
    qids = [entry.record.cells.get("qid", "") for entry in entries]
    given = [qid for qid in qids if qid]
    if len(set(given)) < len(given):
        pairs = zip(qids, entries, strict=True)
        qids = [qid and "_".join([*(m.id for m in e.objects), qid]) for qid, e in pairs]
    counts, ids = Counter(qids), []
    for id, entry in zip(qids, entries, strict=True):
        if not id or counts[id] > 1:
            objects = [(item.id, item.box) for item in entry.objects]
            content = [objects, entry.record.cells["question"], entry.record.choices]
            id = f"{id or objects[0][0]}_{digest_json(content)[:10]}"
        ids.append(id)

    counts, rows_of = Counter(ids), defaultdict(list)
    for row, id in enumerate(ids):
        if counts[id] > 1:
            rows_of[id].append(row)
    for id, rows in rows_of.items():
        if any(qids[row] for row in rows):
            first, second = entries[rows[0]], entries[rows[1]]
            raise second.table.error(
                second.record,
                f"its video, qid and question are those of {first.place}. Keep one.",
            )
        rows.sort(key=lambda row: (entries[row].split, sorted(entries[row].record.cells.items())))
        for copy, row in enumerate(rows[1:], 2):
            ids[row] = f"{id}-{copy}"
    return ids
