"""A table about videos, as people, spreadsheets and benchmarks really save it."""

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reelcache.features.common.errors import UsageError, some
from reelcache.features.tasks import cells, headings
from reelcache.features.tasks.table_files import NoHeaderError, open_sheet, row_error

_Cell = TypeVar("_Cell")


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
        try:
            start = cells.seconds(f"start{suffix}", record.cells.get(f"start{suffix}", ""))
            end = cells.seconds(f"end{suffix}", record.cells.get(f"end{suffix}", ""))
        except ValueError as problem:
            raise self.error(record, str(problem)) from None
        if end is not None and end <= (start or 0):
            raise self.error(record, f"it ends at {end:g} s, and starts at {start or 0:g} s.")
        return start, end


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
    positions = sorted(_positions(*columns.values(), *choices))
    optional = headings.OPTIONAL_COLUMNS.union(["caption", "label"] * ("question" in columns))
    needed = _positions(*(parts for name, parts in columns.items() if name not in optional))
    lines, values = sheet.columns(positions, 1 + max(needed, default=0))
    if not lines:
        raise UsageError(f"{path} has a header but no rows.")
    grid = _Grid(path, sheet.header, lines, dict(zip(positions, values, strict=True)))
    texts = {name: grid.texts(name, parts) for name, parts in columns.items() if name != "choices"}
    rows = (dict(zip(texts, row, strict=True)) for row in zip(*texts.values(), strict=True))
    records = list(map(Record, lines, rows, grid.choices(columns.get("choices"), choices)))
    return Table(path, sheet.header, columns, choices, first, records)


def _positions(*columns: headings.Parts) -> set[int]:
    return {part for parts in columns for part in parts if isinstance(part, int)}


@dataclass(frozen=True)
class _Grid:
    """A file's values, which become text a column at a time."""

    path: Path
    header: list[str]
    lines: Sequence[int]
    values: Mapping[int, Sequence[Any]]  # by position

    def texts(self, name: str, parts: headings.Parts) -> list[str]:
        pieces = [
            self._texts(name, self.values[part]) if isinstance(part, int) else repeat(part)
            for part in parts
        ]
        rows = islice(zip(*pieces, strict=False), len(self.lines))
        texts = ["".join(row) if all(row) else "" for row in rows]
        if name in ("video", "video2", "question") and "" in texts:
            problem = f"its {name} is empty. Fill it in or delete the row."
            raise row_error(self.path, self.lines[texts.index("")], problem)
        return texts

    def choices(
        self, listed: headings.Parts | None, columns: Sequence[headings.Parts]
    ) -> Iterable[tuple[str, ...]]:
        """Each row's, from one column of lists or from a column each."""
        if listed:
            at = listed[0] if len(listed) == 1 else None
            values = self.values[at] if isinstance(at, int) else self.texts("choices", listed)
            rows = self._each(cells.listed_choices, values)
        elif columns:
            rows = list(zip(*(self.texts("choice", parts) for parts in columns), strict=True))
        else:
            return repeat(())
        places = [parts[0] for parts in columns]
        names = {n: self.header[at] for n, at in enumerate(places) if isinstance(at, int)}
        return self._each(partial(_without_gaps, names), rows)

    def _texts(self, name: str, values: Sequence[Any]) -> list[str]:
        return cells.plain_texts(values) or self._each(partial(cells.text, name), values)

    def _each(self, convert: Callable[[Any], _Cell], values: Sequence[Any]) -> list[_Cell]:
        converted: list[_Cell] = []
        try:
            converted.extend(map(convert, values))
        except ValueError as problem:
            raise row_error(self.path, self.lines[len(converted)], str(problem)) from None
        return converted


def _without_gaps(names: Mapping[int, str], choices: tuple[str, ...]) -> tuple[str, ...]:
    count = choices.index("") if "" in choices else len(choices)
    if any(choices[count:]):
        name = names.get(count, "a choice")
        raise ValueError(f"{name} is empty, but a later choice is not. Close the gap.")
    return choices[:count]
