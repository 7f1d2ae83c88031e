"""A table's columns under our names, and its cells as text."""

import ast
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reelcache.features.common.documents import plain_text
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.tables.files import NoHeaderError, open_sheet, row_error

_SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d*)?|\.\d+)(e[+-]\d\d)?\s*s?", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:(\d) days?,? )?"  # as pandas and Python write a duration
    r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)",
    re.ASCII,
)
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")


def cell_text(column: str, value: Any) -> str:
    """A JSON or Parquet value as a CSV file would have it."""
    if isinstance(value, str):
        if value.isascii():
            return value.strip()
        if re.search("[\ud800-\udfff]", value):
            raise ValueError(f"its {column} holds half of a character: {value[:80]!a}.")
        # File names keep their own spelling.
        return value.strip() if column.startswith("video") else plain_text(value)
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if not isinstance(value, list | dict | bytes):
        return "" if value is None else str(value)
    if column.startswith(("box", "labels")) and isinstance(value, list):
        return json.dumps(value, default=str)
    if column.startswith("video") and isinstance(value, dict) and "path" in value:
        return cell_text(column, value["path"])  # as Hugging Face's `datasets` names a file
    raise ValueError(f"its {column} is {repr(value)[:80]}. It must be one text or number.")


def plain_texts(values: Sequence[Any]) -> list[str] | None:
    """The `text` of each, many times as fast. None unless all are ASCII text, as is usual."""
    try:
        return list(map(str.strip, values)) if all(map(str.isascii, values)) else None
    except TypeError:
        return None


def listed_choices(value: Any) -> tuple[str, ...]:
    """A list of texts or of objects that hold the text, or such a list written as text."""
    items = (
        value if isinstance(value, list | dict) else parse_list(cell_text("choices", value) or "[]")
    )
    if isinstance(items, dict):  # by letter, or a list of objects that was turned inside out
        is_lettered = "abcdefghij".startswith("".join(map(str, items)).lower())
        items = list(items.values()) if is_lettered else _own_text(items)
    if not isinstance(items, list | tuple) or len(items) > MAX_CHOICES:
        raise ValueError(
            f"its choices are {str(value)[:80]!r}. Write a list of up to {MAX_CHOICES}, "
            'such as ["a cup", "a key"].'
        )
    return tuple(plain_texts(items) or [cell_text("choice", _own_text(item)) for item in items])


def _own_text(item: Any) -> Any:
    return item.get("choice", item.get("text", item)) if isinstance(item, dict) else item


def parse_list(written: str) -> Any:
    # pandas saves an array without commas, and Python would join its texts into one.
    if _ARRAY.fullmatch(written):
        written = f"[{', '.join(re.findall(_QUOTED, written))}]"
    if '"' not in written and "\\" not in written:  # as JSON, it is read many times as fast
        written = written.replace("'", '"')
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(written)
    return None


def cell_seconds(column: str, written: str) -> float | None:
    if not written:
        return None
    if "," in written and THOUSANDS.fullmatch(written):
        readings = f"{written.replace(',', '')} or {written.replace(',', '.')}"
        raise ValueError(f"its {column} is {written}. Write it as {readings}.")
    if number := _SECONDS.fullmatch(written):
        return round(float(number[1].replace(",", ".") + (number[2] or "")), 6)
    if clock := _CLOCK.fullmatch(written):
        days, hours, minutes = (int(part or 0) for part in clock.groups()[:3])
        return round(
            ((days * 24 + hours) * 60 + minutes) * 60 + float(clock[4].replace(",", ".")), 6
        )
    raise ValueError(
        f"its {column} is {written!r}. Write seconds from 0 up, such as 12.5, or h:mm:ss. "
        f"If the column is no time, leave it out with --column {column}="
    )


MAX_CHOICES = 10
# A header that says how answers are written settles what the column alone cannot.
ANSWER_COLUMNS = ("answer", "answertext", "answerfrom0", "answerfrom1")
LABEL_COLUMNS = ("label", "labels", "target")  # of a table without questions; the first counts
OPTIONAL_COLUMNS = {"type", "qid", "group", "box", "box2", "start", "end", "start2", "end2"}
OPTIONAL_COLUMNS |= {"fold"}
_COLUMNS = {"video", "video2", "question", "choices", "caption", "split"}
_COLUMNS |= {*OPTIONAL_COLUMNS, *ANSWER_COLUMNS, *LABEL_COLUMNS}
_SYNONYMS = {"videoid": "video", "video1": "video", "box1": "box", "questionid": "qid"}
_SYNONYMS |= {"options": "choices", "candidates": "choices"}
_SYNONYMS |= {"starttime": "start", "endtime": "end"}
_CHOICE = re.compile(r"(?:a|choice|option|answer)(\d{1,3})|(?:choice|option)?([a-j])")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

# A column's cell is made of these: texts as they are, and the cells at positions.
Parts = tuple[str | int, ...]


@lru_cache(maxsize=4096)
def plain_heading(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _name(title: str) -> str:
    return _SYNONYMS.get(plain_heading(title), plain_heading(title))


def _is_known(name: str) -> bool:
    return name in _COLUMNS or bool(_CHOICE.fullmatch(name))


def mapped_columns(header: list[str], mapping: Mapping[str, str]) -> dict[str, Parts]:
    """Those of `mapping` that the header has. One mapped to nothing has no parts."""
    places = {plain_heading(title): at for at, title in enumerate(header)}
    places |= {title: at for at, title in enumerate(header)}
    mapped = {}
    for ours, theirs in mapping.items():
        if not _is_known(_name(ours)):
            problem = unknown("column", ours, {*_COLUMNS, "a0", "a1"} - set(ANSWER_COLUMNS[1:]))
            raise UsageError(f"--column takes OURS=THEIRS. {problem}")
        pieces = _PLACEHOLDER.split(theirs) if "{" in theirs else ["", theirs, ""] * bool(theirs)
        parts = [
            places.get(piece, places.get(plain_heading(piece))) if number % 2 else piece
            for number, piece in enumerate(pieces)
        ]
        if None not in parts:
            mapped[ours] = tuple(part for part in parts if part not in ("", None))
    return mapped


def named_columns(header: list[str], mapping: Mapping[str, str]) -> list[tuple[str, Parts]]:
    """The known columns. A heading that `mapping` uses or displaces loses its own meaning."""
    mapped = {_name(ours): parts for ours, parts in mapped_columns(header, mapping).items()}
    taken = {parts[0] for parts in mapped.values() if len(parts) == 1}
    displaced = {*mapped, *(ANSWER_COLUMNS if mapped.keys() & ANSWER_COLUMNS else ())}
    if any(mapped.get(name) for name in LABEL_COLUMNS):
        displaced.update(LABEL_COLUMNS)
    own: list[tuple[str, Parts]] = [
        (name, (at,))
        for at, name in enumerate(map(_name, header))
        if _is_known(name)
        and name not in displaced
        and (at not in taken or name == "video")
        and not ("choices" in mapped and _CHOICE.fullmatch(name))
    ]
    return own + [(name, parts) for name, parts in mapped.items() if parts]


def fitness(header: list[str], mapping: Mapping[str, str]) -> int:
    """How much a line looks like the header: it names the video, and best something more."""
    names = {name for name, _ in named_columns(header, mapping)}
    return 0 if "video" not in names else 1 + bool(names & _COLUMNS - {"video"})


def sort_columns(
    named: list[tuple[str, Parts]],
) -> tuple[dict[str, Parts], list[Parts], int | None]:
    """The columns by name, those of the choices, and the first choice's number.

    Raises ValueError with the problem.
    """
    names = [name for name, _ in named]
    columns: dict[str, Parts] = {}
    numbered: dict[int, tuple[str, Parts]] = {}
    lettered: dict[int, tuple[str, Parts]] = {}
    for name, parts in named:
        choice = _CHOICE.fullmatch(name)
        if choice and "question" not in names:
            continue
        if names.count(name) > 1:
            raise ValueError(f"two columns are both {name}. Choose with --column {name}=HEADING.")
        if not choice:
            columns[name] = parts
        elif not choice[1]:
            lettered[ord(choice[2]) - ord("a")] = name, parts
        elif numbered.setdefault(int(choice[1]), (name, parts))[0] != name:
            raise ValueError(f"two columns are both choice {choice[1]}. Rename one.")
    choices = numbered or ({} if columns.keys() & {"video2", "choices"} else lettered)
    first = min(choices, default=0)
    if first > bool(numbered) or sorted(choices) != list(range(first, first + len(choices))):
        found = some((name for name, _ in choices.values()), MAX_CHOICES)
        raise ValueError(f"the choices {found} leave one out. Head them a0, a1, a2, ...")
    if len(choices) > MAX_CHOICES:
        raise ValueError(f"there are {len(choices)} choices; the limit is {MAX_CHOICES}.")
    if len(columns.keys() & ANSWER_COLUMNS) > 1:
        raise ValueError("there are two answer columns. Keep one.")
    if choices:
        columns.pop("choices", None)
    if columns.keys() & {"question", "label"}:
        columns.pop("labels", None)
    if columns.keys() & {"question", "label", "labels"}:
        columns.pop("target", None)
    return columns, [choices[key][1] for key in sorted(choices)], first if numbered else None


_Cell = TypeVar("_Cell")


class Record(NamedTuple):
    line: int
    cells: dict[str, str]  # by column, for the columns that mean something here
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # as written
    columns: Mapping[str, Parts]  # in lower case, without spaces or punctuation
    choice_columns: Sequence[Parts]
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

    def heading(self, column: str) -> str:
        """What `--column` takes to name the column's cells."""
        parts = self.columns[column]
        if len(parts) == 1 and isinstance(parts[0], int):
            return self.header[parts[0]]
        return "".join(p if isinstance(p, str) else f"{{{self.header[p]}}}" for p in parts)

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
            start = cell_seconds(f"start{suffix}", record.cells.get(f"start{suffix}", ""))
            end = cell_seconds(f"end{suffix}", record.cells.get(f"end{suffix}", ""))
        except ValueError as problem:
            raise self.error(record, str(problem)) from None
        if end is not None and end <= (start or 0):
            raise self.error(record, f"it ends at {end:g} s, and starts at {start or 0:g} s.")
        return start, end


def read_table(path: Path, mapping: Mapping[str, str] | None = None) -> Table:
    """`mapping` gives the heading for some of our columns; those that the file lacks are idle."""
    mapping = mapping or {}
    sheet = open_sheet(path, lambda header: fitness(header, mapping))
    if not fitness(sheet.header, mapping):
        raise NoHeaderError(
            f"{path} has no column {mapping.get('video', 'video')} (it starts with "
            f"{some(sheet.header, 12)[:200]!r}). Name the videos' with --column video=HEADING."
        )
    try:
        columns, choices, first = sort_columns(named_columns(sheet.header, mapping))
    except ValueError as problem:
        raise row_error(path, sheet.header_line, str(problem)) from None
    positions = sorted(_positions(*columns.values(), *choices))
    optional = OPTIONAL_COLUMNS.union(["caption", "label"] * ("question" in columns))
    needed = _positions(*(parts for name, parts in columns.items() if name not in optional))
    lines, values = sheet.columns(positions, 1 + max(needed, default=0))
    if not lines:
        raise UsageError(f"{path} has a header but no rows.")
    grid = _Grid(path, sheet.header, lines, dict(zip(positions, values, strict=True)))
    texts = {name: grid.texts(name, parts) for name, parts in columns.items() if name != "choices"}
    rows = (dict(zip(texts, row, strict=True)) for row in zip(*texts.values(), strict=True))
    records = list(map(Record, lines, rows, grid.choices(columns.get("choices"), choices)))
    return Table(path, sheet.header, columns, choices, first, records)


def _positions(*columns: Parts) -> set[int]:
    return {part for parts in columns for part in parts if isinstance(part, int)}


@dataclass(frozen=True)
class _Grid:
    """A file's values, which become text a column at a time."""

    path: Path
    header: list[str]
    lines: Sequence[int]
    values: Mapping[int, Sequence[Any]]  # by position

    def texts(self, name: str, parts: Parts) -> list[str]:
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

    def choices(self, listed: Parts | None, columns: Sequence[Parts]) -> Iterable[tuple[str, ...]]:
        """Each row's, from one column of lists or from a column each."""
        if listed:
            at = listed[0] if len(listed) == 1 else None
            values = self.values[at] if isinstance(at, int) else self.texts("choices", listed)
            rows = self._each(listed_choices, values)
        elif columns:
            rows = list(zip(*(self.texts("choice", parts) for parts in columns), strict=True))
        else:
            return repeat(())
        places = [parts[0] for parts in columns]
        names = {n: self.header[at] for n, at in enumerate(places) if isinstance(at, int)}
        return self._each(partial(_without_gaps, names), rows)

    def _texts(self, name: str, values: Sequence[Any]) -> list[str]:
        return plain_texts(values) or self._each(partial(cell_text, name), values)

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
