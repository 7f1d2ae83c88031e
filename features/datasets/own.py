"""One's own questions: multiple choice on a video, or which of two objects."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from reelcache.features.annotations import Annotations, Box, Media, Question, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.datasets.answers import read_answers, repeated_answer_notes
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.datasets.splitting import SPLIT_NAMES, assign_splits
from reelcache.features.datasets.table import ANSWER_COLUMNS, Record, Table


class _Object(NamedTuple):
    path: str
    box: Box | None


class _Entry(NamedTuple):
    table: Table
    record: Record
    objects: tuple[_Object, ...]
    split: str
    answer: int | None


def read(tables: Sequence[Table], root: Path, named_splits: bool) -> Source:
    """With `named_splits`, the files are train.csv, val.csv and test.csv."""
    is_pairs = "video2" in tables[0].columns
    entries: list[_Entry] = []
    notes = []
    for table in tables:
        file_split = SPLIT_NAMES[table.path.stem.lower()] if named_splits else None
        _check(table, is_pairs, file_split)
        objects = [tuple(_objects(table, record)) for record in table.records]
        paths = [tuple(path for path, _ in row) for row in objects]
        splits, split_notes = assign_splits(table, paths, file_split)
        answers = read_answers(table)
        notes += split_notes + repeated_answer_notes(table, answers)
        entries += [
            _Entry(table, record, row, split, answer)
            for record, row, split, answer in zip(
                table.records, objects, splits, answers, strict=True
            )
            if split
        ]

    media_ids = _media_ids(entries)
    media, box_notes = fit_boxes({id: Media(id, *item) for item, id in media_ids.items()})
    questions = {
        id: Question(
            id,
            entry.split,
            entry.record.cells["question"],
            tuple(media_ids[item] for item in entry.objects),
            () if is_pairs else entry.record.choices,
            entry.answer,
            entry.record.cells.get("type", ""),
            entry.table.path.name,
        )
        for id, entry in zip(_question_ids(entries), entries, strict=True)
    }
    annotations = Annotations("pairs" if is_pairs else "choices", media, questions)
    return Source(annotations, {}, root, (*notes, *box_notes, *_remarks(entries)))


def _check(table: Table, is_pairs: bool, file_split: str | None) -> None:
    if ("video2" in table.columns) != is_pairs:
        raise UsageError(f"Either every file beside {table.path} has a video2 column, or none.")
    if table.columns.isdisjoint(ANSWER_COLUMNS) and file_split != "test":
        raise UsageError(f"{table.path} has no answer column. Add one; its cells may be empty.")
    for record in table.records:
        if is_pairs and len(record.choices) not in (0, 2):
            raise table.error(record, "a pair's two videos are its choices. Give two or none.")
        if not is_pairs and len(record.choices) < 2:
            raise table.error(
                record, "it needs two or more choices in the columns a0, a1, ..., or a video2."
            )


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
    splits_of = defaultdict(set)
    for entry in entries:
        for item in entry.objects:
            splits_of[item.path].add(entry.split)
    if shared := [path for path, splits in splits_of.items() if len(splits) > 1]:
        yield f"Videos in two splits, which flatters scores ({len(shared):,}): {some(shared)}."
    unlabelled = [
        f"{entry.table.path.name} row {entry.record.line}"
        for entry in entries
        if entry.answer is None and entry.split != "test"
    ]
    if unlabelled:
        yield f"Questions without an answer ({len(unlabelled):,}): {some(unlabelled)}."
