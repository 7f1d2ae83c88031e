"""A table about videos, as people, spreadsheets and benchmarks really save it."""

import ast
import json
import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.common.documents import plain_text
from reelcache.features.common.errors import UsageError, some
from reelcache.features.tasks import headings
from reelcache.features.tasks.table_files import NoHeaderError, open_sheet, row_error

_SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d*)?|\.\d+)(e[+-]\d\d)?\s*s?", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")


class Record(NamedTuple):
    line: int
    cells: dict[str, str]  # by column, for the columns that mean something here
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # as written
    columns: Mapping[str, headings.Parts]  # in lower case, without spaces or punctuation
    choice_columns: Sequence[headings.Parts]
    first_choice: int | None  # 0 if the choices are headed a0, a1, ...; None for letters
    records: list[Record]

    @property
    def has_choices(self) -> bool:
        return bool(self.choice_columns) or "choices" in self.columns

    def unused(self, *idle: str) -> list[str]:
        """The headings that mean nothing here, with those of the `idle` columns."""
        busy = [parts for name, parts in self.columns.items() if name not in idle]
        used = {part for parts in (*busy, *self.choice_columns) for part in parts}
        return [title for at, title in enumerate(self.header) if title and at not in used]

    def error(self, record: Record, problem: str) -> UsageError:
        return row_error(self.path, record.line, problem)

    def video(self, record: Record, column: str = "video") -> str:
        """A path with forward slashes."""
        if "\0" in record.cells[column]:
            raise self.error(record, f"its {column} holds a zero byte.")
        return posixpath.normpath(record.cells[column].replace("\\", "/"))

    def span(self, record: Record, suffix: str = "") -> tuple[float | None, float | None]:
        """The start and the end in seconds, each None if its cell is empty."""
        start, end = (self._seconds(record, edge + suffix) for edge in ("start", "end"))
        if end is not None and end <= (start or 0):
            raise self.error(record, f"it ends at {end:g} s, and starts at {start or 0:g} s.")
        return start, end

    def _seconds(self, record: Record, column: str) -> float | None:
        if not (written := record.cells.get(column)):
            return None
        if _THOUSANDS.fullmatch(written):
            readings = f"{written.replace(',', '')} or {written.replace(',', '.')}"
            raise self.error(record, f"its {column} is {written}. Write it as {readings}.")
        if number := _SECONDS.fullmatch(written):
            seconds = Decimal(number[1].replace(",", ".") + (number[2] or ""))
        elif clock := _CLOCK.fullmatch(written):
            minutes = int(clock[1] or 0) * 60 + int(clock[2])
            seconds = minutes * 60 + Decimal(clock[3].replace(",", "."))
        else:
            raise self.error(
                record,
                f"its {column} is {written!r}. Write seconds from 0 up, such as 12.5, or h:mm:ss. "
                f"If the column is no time, leave it out with --column {column}=",
            )
        return round(float(seconds), 6)


def read_table(path: Path, mapping: Mapping[str, str] | None = None) -> Table:
    """`mapping` gives the heading for some of our columns; those that the file lacks are idle."""
    mapping = mapping or {}
    sheet = open_sheet(path, lambda header: headings.fitness(header, mapping))
    if not headings.fitness(sheet.header, mapping):
        raise NoHeaderError(
            f"{path} has no column {mapping.get('video', 'video')} (it starts with "
            f"{some(sheet.header, 12)[:200]!r}). Name the videos' with --column video=HEADING."
        )
    try:
        columns, choices, first = headings.sort_columns(
            headings.named_columns(sheet.header, mapping)
        )
    except ValueError as problem:
        raise row_error(path, sheet.header_line, str(problem)) from None
    table = Table(path, sheet.header, columns, choices, first, [])
    positions = sorted(_positions(*columns.values(), *choices))
    optional = headings.OPTIONAL_COLUMNS | (
        {"caption", "label"} if "question" in columns else set()
    )
    needed = _positions(*(parts for name, parts in columns.items() if name not in optional))
    for line, values in sheet.rows(positions, 1 + max(needed, default=0)):
        try:
            table.records.append(_record(table, line, dict(zip(positions, values, strict=True))))
        except ValueError as problem:
            raise row_error(path, line, str(problem)) from None
    if not table.records:
        raise UsageError(f"{path} has a header but no rows.")
    return table


def _positions(*columns: headings.Parts) -> set[int]:
    return {part for parts in columns for part in parts if isinstance(part, int)}


def _record(table: Table, line: int, values: Mapping[int, Any]) -> Record:
    def cell(name: str, parts: headings.Parts) -> str:
        if len(parts) == 1 and isinstance(parts[0], int):
            return _text(name, values[parts[0]])
        texts = [_text(name, values[part]) if isinstance(part, int) else part for part in parts]
        return "".join(texts) if all(texts) else ""

    cells = {name: cell(name, parts) for name, parts in table.columns.items()}
    for name in ("video", "video2", "question"):
        if cells.get(name) == "":
            raise ValueError(f"its {name} is empty. Fill it in or delete the row.")
    listed = cells.pop("choices", "")
    choices = _listed(listed) if listed else [cell("choice", p) for p in table.choice_columns]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices:
        place = table.choice_columns[choices.index("")][0] if table.choice_columns else None
        name = table.header[place] if isinstance(place, int) else "a choice"
        raise ValueError(f"{name} is empty, but a later choice is not. Close the gap.")
    return Record(line, cells, tuple(choices))


def _text(column: str, value: Any) -> str:
    """A JSON or Parquet value as a CSV file would have it."""
    if isinstance(value, str):
        if value.isascii():
            return value.strip()
        if re.search("[\ud800-\udfff]", value):
            raise ValueError(f"its {column} holds half of a character: {value[:80]!a}.")
        # File names keep their own spelling.
        return value.strip() if column.startswith("video") else plain_text(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict) and column.startswith(("choices", "box")):
        return json.dumps(value, default=str)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"its {column} is {repr(value)[:80]}. It must be one text or number.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _listed(written: str) -> list[str]:
    """Choices in one cell: a JSON or Python list of texts, or of objects that hold the text."""
    items = None
    # pandas saves an array without commas, and Python would join its texts into one.
    if _ARRAY.fullmatch(written):
        written = f"[{', '.join(re.findall(_QUOTED, written))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = parse(written) if items is None else items
    if isinstance(items, dict) and "abcdefghij".startswith("".join(map(str, items)).lower()):
        items = list(items.values())
    if not isinstance(items, list | tuple) or len(items) > headings.MAX_CHOICES:
        raise ValueError(
            f"its choices are {written[:80]!r}. Write a list of up to {headings.MAX_CHOICES}, "
            'such as ["a cup", "a key"].'
        )
    texts = (i.get("choice", i.get("text", i)) if isinstance(i, dict) else i for i in items)
    return [_text("choice", text) for text in texts]
