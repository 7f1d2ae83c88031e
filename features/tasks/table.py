"""A table of questions, as people and spreadsheets really save it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from reelcache.features.common.documents import plain_text, read_text
from reelcache.features.common.errors import UsageError, some

MAX_CHOICES = 10
_MAX_BYTES = 2**30  # about six million questions
_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_CHOICE = re.compile(r"(?:a|choice|option|answer)(\d{1,3})|(?:choice|option)?([a-j])")
# A header that says how answers are written settles what the column alone cannot.
ANSWER_COLUMNS = ("answer", "answertext", "answerfrom0", "answerfrom1")
_COLUMNS = {"video", "video2", "question", "split", "type", "qid", "box", "box2", "framecount"}
_COLUMNS |= {"group"}
_SYNONYMS = {"videoid": "video", "video1": "video", "box1": "box", "questionid": "qid"}


class NoHeaderError(UsageError):
    """The file is no table of questions."""


class Record(NamedTuple):
    line: int
    cells: dict[str, str]  # by column, for the columns that mean something here
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: frozenset[str]  # in lower case, without spaces or punctuation
    first_choice: int | None  # 0 if the choices are headed a0, a1, ...; None for letters
    records: list[Record]

    def error(self, record: Record, problem: str) -> UsageError:
        return _error(self.path, record.line, problem)


def _error(path: Path, line: int, problem: str) -> UsageError:
    return UsageError(f"{path}, row {line}: {problem}")


def read_table(path: Path) -> Table:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f'{path} is a workbook. Save its sheet of questions as "CSV UTF-8".')
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 GB, the limit for a file of questions.")
    content = read_text(path).replace("\ufeff", "").replace("\u200b", "")  # both are invisible
    text = io.StringIO(content, newline=None)
    header_line, delimiter, header = _find_header(path, text)
    columns, choice_columns, first_choice = _read_header(path, header_line, header)
    needed = 1 + max(
        columns[name] for name in columns.keys() - {"type", "qid", "box", "box2", "group"}
    )
    # File names keep their own spelling.
    prose = [*choice_columns, *(at for name, at in columns.items() if "video" not in name)]

    records = []
    for line, cells in _rows(path, text, delimiter, header_line):
        if not any(cells) or cells == header or (cells[0][:1] == "#" and not any(cells[1:])):
            continue
        if any(cells[len(header) :]) or len(cells) < needed:
            raise _error(
                path,
                line,
                f"the header has {len(header)} cells, and this row {len(cells)}. Give each column "
                f"a cell, and put text that holds a {delimiter!r} in double quotes.",
            )
        cells += [""] * (len(header) - len(cells))
        if not "".join(cells).isascii():
            for position in prose:
                cells[position] = plain_text(cells[position])
        choices = [cells[position] for position in choice_columns]
        while choices and not choices[-1]:
            choices.pop()
        if "" in choices:
            name = header[choice_columns[choices.index("")]]
            raise _error(path, line, f"{name} is empty, but a later choice is not. Close the gap.")
        by_column = {name: cells[position] for name, position in columns.items()}
        for name in ("video", "video2", "question"):
            if by_column.get(name) == "":
                raise _error(path, line, f"its {name} is empty. Fill it in or delete the row.")
        records.append(Record(line, by_column, tuple(choices)))
    if not records:
        raise UsageError(f"{path} has a header but no questions.")
    return Table(path, frozenset(columns), first_choice, records)


def _column(title: str) -> str:
    name = re.sub(r"[\W_]", "", title.casefold())
    return _SYNONYMS.get(name, name)


def _clean(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))


def _find_header(path: Path, text: io.StringIO) -> tuple[int, str, list[str]]:
    """The first line that names both a video and a question; it also shows the delimiter."""
    first = ""
    for number, line in enumerate(islice(text, _TITLE_LINES), 1):
        line = line[: csv.field_size_limit()].rstrip("\n")
        first = first or line.strip()
        for delimiter in _DELIMITERS:
            cells = _clean(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if {"video", "question"} <= set(map(_column, cells)):
                return number, delimiter, cells
    raise NoHeaderError(
        f"{path} has no header with the columns video and question (it starts with "
        f"{first[:80]!r}). Questions need the columns video, question, a0, a1, ..., answer."
    )


def _read_header(
    path: Path, line: int, header: list[str]
) -> tuple[dict[str, int], list[int], int | None]:
    """The position of each known column, those of the choices, and the first choice's number."""
    positions: dict[str, int] = {}
    numbered: dict[int, int] = {}
    lettered: dict[int, int] = {}
    titles = list(map(_column, header))
    for position, name in enumerate(titles):
        choice = _CHOICE.fullmatch(name)
        if not (choice or name in _COLUMNS or name in ANSWER_COLUMNS):
            continue
        if titles.count(name) > 1:
            raise _error(path, line, f"two columns are both {header[position]}. Rename one.")
        if not choice:
            positions[name] = position
        elif choice[1]:
            if numbered.setdefault(int(choice[1]), position) != position:
                raise _error(path, line, f"two columns are both choice {choice[1]}. Rename one.")
        else:
            lettered[ord(choice[2]) - ord("a")] = position
    choices = numbered or ({} if "video2" in positions else lettered)
    first = min(choices, default=0)
    if first > bool(numbered) or sorted(choices) != list(range(first, first + len(choices))):
        found = some((header[position] for position in choices.values()), MAX_CHOICES)
        raise _error(path, line, f"the choices {found} leave one out. Head them a0, a1, a2, ...")
    if len(choices) > MAX_CHOICES:
        raise _error(path, line, f"there are {len(choices)} choices; the limit is {MAX_CHOICES}.")
    if len(positions.keys() & ANSWER_COLUMNS) > 1:
        raise _error(path, line, "there are two answer columns. Keep one.")
    return positions, [choices[key] for key in sorted(choices)], first if numbered else None


def _rows(
    path: Path, text: io.StringIO, delimiter: str, lines_read: int
) -> Iterator[tuple[int, list[str]]]:
    """Rows as a spreadsheet numbers them: by line, unless a cell spans several."""
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = lines_read
    try:
        for row, cells in enumerate(reader, lines_read + 1):
            yield row, _clean(cells)
    except csv.Error as error:
        raise _error(
            path,
            row + 1,
            f"its double quotes do not pair up ({error}). A cell that starts with a double quote "
            "must end with one, and any within it must be doubled.",
        ) from None
