"""One's own data: a table, a folder with a table for each split, or media files alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from reelcache.features.annotations import Annotations, Box, Media, Question, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.media_files import is_media, is_picture
from reelcache.features.datasets import media_folder
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.datasets.interface import Request
from reelcache.features.datasets.splitting import file_split_of, given_splits, split_files
from reelcache.features.tables.answers import read_labels
from reelcache.features.tables.files import NoHeaderError
from reelcache.features.tables.table import LABEL_COLUMNS, Record, Table
from reelcache.features.tasks import task_of_table
from reelcache.features.tasks.interface import Target, Task


class _Entry(NamedTuple):
    table: Table
    record: Record
    objects: tuple[Media, ...]  # their ids lack the boxes
    split: str
    target: Target
    fold: str

    @property
    def place(self) -> str:
        return f"{self.table.path.name}, row {self.record.line}"


def read(request: Request) -> Source:
    path = request.path
    if not path.is_dir() or path.suffix == ".parquet":
        if is_media(path.name) or is_picture(path.name):
            return media_folder.read_files(path.parent, [path.name])
        return _read_tables([request.table(path)], path.parent, request.needs_answers)
    tables, refusals = [], []
    for file in split_files(path):
        try:
            tables.append(request.table(file))
        except NoHeaderError as refusal:
            refusals.append(refusal)
    # A media folder may well carry a train.csv of something else.
    if not any(table.columns.keys() & {"question", *LABEL_COLUMNS} for table in tables):
        return media_folder.read_folder(path, list(map(str, refusals)))
    if refusals:
        raise refusals[0]
    return _read_tables(tables, path, request.needs_answers)


def _read_tables(tables: Sequence[Table], root: Path, needs_answers: bool) -> Source:
    task = task_of_table(tables[0])
    entries: list[_Entry] = []
    notes = []
    for table in tables:
        file_split = file_split_of(table.path)
        _check(table, task, needs_answers and file_split != "test")
        objects = _objects_by_row(table)
        splits, targets = given_splits(table, file_split), task.read(table)
        folds = read_labels(table, "fold")
        entries += map(_Entry, repeat(table), table.records, objects, splits, targets, folds)
        notes += task.notes(table, targets)
        if unused := table.unused("caption", *["label"] * task.has_text):
            notes.append(f"{table.path.name}: these columns are not used: {some(unused, 20)}.")

    media_ids = _media_ids(entries)
    media, box_notes = fit_boxes({id: item._replace(id=id) for item, id in media_ids.items()})
    if not (task.target or any(e.split or e.record.cells.get("group") for e in entries)):
        entries = []  # there is nothing to say of these media
    if task.has_text:
        ids = _question_ids(entries)
    else:
        ids = [entry.record.cells.get("qid") or media_ids[entry.objects[0]] for entry in entries]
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
            group=cells.get("group", ""),
            fold=entry.fold,
            **entry.target._asdict(),
        )
        if questions.setdefault(id, row) != row:
            raise entry.table.error(
                entry.record,
                f"{id} is also in {entries[ids.index(id)].place}, with other cells. An item has "
                "one label and one split: keep one row, or give each its own start and end.",
            )
    if repeats := len(entries) - len(questions):
        notes.append(f"{repeats:,} rows repeat an earlier one, and count once.")
    rows = zip(ids, entries, strict=True)
    unlabelled = [e.place for id, e in rows if not questions[id].is_labelled and e.split != "test"]
    if unlabelled and task.target and needs_answers:
        notes.append(f"Rows without an answer ({len(unlabelled):,}): {some(unlabelled)}.")
    return Source(Annotations(task.name, media, questions), {}, root, (*notes, *box_notes))


def _check(table: Table, task: Task, needs_answers: bool) -> None:
    lacks_answers = task.answer_columns and table.columns.keys().isdisjoint(task.answer_columns)
    if needs_answers and lacks_answers:
        name = task.answer_columns[0]
        raise UsageError(
            f"{table.path} has no {name} column. Name it with --column {name}=HEADING, or add one; "
            "its cells may be empty."
        )
    own = task_of_table(table)
    if own is not task and (own.target or task.has_text):
        raise UsageError(
            f"{table.path} holds {own.description}, and the file beside it {task.description}. "
            "Give them the same columns."
        )


def _objects_by_row(table: Table) -> list[tuple[Media, ...]]:
    """Many rows name the same clip, and its cells are read once."""
    names = [name for name in table.columns if name.startswith(("video", "start", "end", "box"))]
    keys = list(map(itemgetter(*names), (record.cells for record in table.records)))
    known: dict[object, tuple[Media, ...]] = {}
    for key, record in zip(keys, table.records, strict=True):
        if key not in known:
            known[key] = tuple(_objects(table, record))
    return [known[key] for key in keys]


def _objects(table: Table, record: Record) -> Iterator[Media]:
    """An id is the path, with a segment's times as a browser takes them."""
    has_own_times = "start2" in table.columns or "end2" in table.columns
    for suffix in ("", "2") if "video2" in table.columns else ("",):
        id = path = table.video(record, f"video{suffix}")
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
