"""A table's columns under our names, and its rows as text."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.media_files import is_media
from reelcache.features.tables.cells import (
    MAX_CHOICES,
    Choices,
    as_list,
    cell_seconds,
    cell_text,
    is_embedded,
    listed_choices,
    padded,
    plain_texts,
)
from reelcache.features.tables.files import KEY, NoHeaderError, open_sheet, row_error

# A header that says how answers are written settles what the column alone cannot.
ANSWER_COLUMNS = ("answer", "answertext", "answerfrom0", "answerfrom1")
LABEL_COLUMNS = ("label", "labels", "target")  # of a table without questions; the first counts
TIME_COLUMNS = ("start", "end", "start2", "end2", "duration", "segment")
_OPTIONAL_COLUMNS = {"type", "qid", "group", "fold", "box", "box2", *TIME_COLUMNS}
_COLUMNS = {"video", "video2", "question", "choices", "caption", "split", "values"}
_COLUMNS |= {*_OPTIONAL_COLUMNS, *ANSWER_COLUMNS, *LABEL_COLUMNS}
_BY_OPTION = {"values", "segment"}  # as headings, these words mean too many things
_SYNONYMS = {"videoid": "video", "video1": "video", "box1": "box", "questionid": "qid"}
_SYNONYMS |= {"options": "choices", "candidates": "choices", "onelabel": "label"}
_SYNONYMS |= {"starttime": "start", "endtime": "end"}
# Headings that count where the table has no other for the column.
_STAND_INS = {
    "video": ("file_name", "video_file_name", "audio_file_name", KEY),
    "duration": ("length",),
}
_CHOICE = re.compile(r"(?:a|choice|option|answer)(\d{1,3})|(?:choice|option)?([a-j])")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_PADDED = re.compile(r"(.+):0(\d{1,2})d?")
_BLANK = re.compile(r"<\w+>")
_Cell = TypeVar("_Cell")


class Place(NamedTuple):
    at: int  # in the header
    width: int = 0  # to which its number is padded


Parts = tuple[str | Place, ...]  # what a column's cell is made of


@lru_cache(maxsize=4096)
def plain_heading(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _name(title: str) -> str:
    return _SYNONYMS.get(plain_heading(title), plain_heading(title))


def _is_known(name: str) -> bool:
    return name in _COLUMNS or bool(_CHOICE.fullmatch(name))


def _whole(parts: Parts) -> int | None:
    """The position of the one column that is taken as it is."""
    first = parts[0] if len(parts) == 1 else None
    return first.at if isinstance(first, Place) and not first.width else None


def _positions(*columns: Parts) -> set[int]:
    return {part.at for parts in columns for part in parts if isinstance(part, Place)}


def mapped_columns(header: list[str], mapping: Mapping[str, str]) -> dict[str, Parts]:
    """Those of `mapping` that the header has. One mapped to nothing has no parts."""
    places = {plain_heading(title): at for at, title in enumerate(header)}
    places |= {title: at for at, title in enumerate(header)}

    def place(title: str) -> Place | None:
        width = 0
        if title not in places and (padding := _PADDED.fullmatch(title)):
            title, width = padding[1], int(padding[2])
        at = places.get(title, places.get(plain_heading(title)))
        return None if at is None else Place(at, width)

    mapped: dict[str, Parts] = {}
    for ours, theirs in mapping.items():
        if not _is_known(_name(ours)):
            problem = unknown("column", ours, {*_COLUMNS, "a0", "a1"} - set(ANSWER_COLUMNS[1:]))
            raise UsageError(f"--column takes OURS=THEIRS. {problem}")
        pieces = _PLACEHOLDER.split(theirs) if "{" in theirs else ["", theirs, ""] * bool(theirs)
        parts = [place(piece) if number % 2 else piece for number, piece in enumerate(pieces)]
        if None not in parts:
            mapped[ours] = tuple(part for part in parts if part)
        elif _name(ours) == "duration" and theirs[0].isdecimal():  # the same for every row
            mapped[ours] = (theirs,)
    return mapped


def named_columns(header: list[str], mapping: Mapping[str, str]) -> list[tuple[str, Parts]]:
    """The known columns. A heading that `mapping` uses or displaces loses its own meaning."""
    mapped = {_name(ours): parts for ours, parts in mapped_columns(header, mapping).items()}
    taken = set(map(_whole, mapped.values()))
    displaced = {*mapped, *_BY_OPTION, *(ANSWER_COLUMNS if mapped.keys() & ANSWER_COLUMNS else ())}
    if any(map(mapped.get, LABEL_COLUMNS)):
        displaced.update(LABEL_COLUMNS)
    if mapped.get("segment"):
        displaced.update(TIME_COLUMNS)
    if mapped.get("duration"):
        displaced.add("end")
    names = list(map(_name, header))
    for name, titles in _STAND_INS.items():
        found = [at for at, title in enumerate(header) if title.lower() in titles]
        if found and name not in names:
            names[found[0]] = name
    own: list[tuple[str, Parts]] = [
        (name, (Place(at),))
        for at, name in enumerate(names)
        if _is_known(name)
        and name not in displaced
        and (at not in taken or name == "video")
        and not ("choices" in mapped and _CHOICE.fullmatch(name))
    ]
    named = own + [(name, parts) for name, parts in mapped.items() if parts]
    have = {name for name, _ in named}
    needs_end = "start" in have and "end" not in {*have, *mapped}
    idle = set() if needs_end or "duration" in mapped else {"duration"}
    for name in LABEL_COLUMNS[1:]:
        if have & {"question", *LABEL_COLUMNS[: LABEL_COLUMNS.index(name)]}:
            idle.add(name)
    return [(name, parts) for name, parts in named if name not in idle]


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
    return columns, [choices[key][1] for key in sorted(choices)], first if numbered else None


class Record(NamedTuple):
    line: int  # for messages only: the rows of one JSON key or one list of segments share it
    cells: dict[str, str]  # by column, for the columns that mean something here
    choices: tuple[str, ...]
    keys: tuple[str, ...]  # the choices' own letters or numbers, if they have any


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # as written
    columns: Mapping[str, Parts]  # in lower case, without spaces or punctuation
    choice_columns: Sequence[Parts]
    first_choice: int | None  # 0 if the choices are headed a0, a1, ...; None for letters
    records: list[Record]
    stated: frozenset[str]  # the columns that --column names, also to leave them out
    values: Mapping[int, Sequence[Any]]  # as the file has them, by position

    @property
    def has_choices(self) -> bool:
        return bool(self.choice_columns) or "choices" in self.columns

    @property
    def embeds_media(self) -> bool:
        return any(is_embedded(self.values[at][0]) for at in _positions(self.columns["video"]))

    def unused(self, *idle: str) -> list[str]:
        """The headings that mean nothing here, with those of the `idle` columns."""
        used = _positions(*self._busy(idle))
        return [title for at, title in enumerate(self.header) if title and at not in used]

    def others(self, *idle: str) -> dict[str, Sequence[Any]]:
        """By heading, the values of all but the columns that are taken as they are."""
        taken, others = set(map(_whole, self._busy(idle))), {}
        for at, title in enumerate(self.header):
            if title and at not in taken and at in self.values:
                others[f"{title}.{at + 1}" if title in others else title] = self.values[at]
        return others

    def other_rows(self, *idle: str) -> list[dict[str, Any]]:
        """The `others` of each record, as JSON holds them."""
        columns = {
            title: values
            if set(map(type, values)) <= {str, int}
            else json.loads(json.dumps(values, default=str), parse_constant=lambda _: None)
            for title, values in self.others(*idle).items()
        }
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(self.records)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def reading(self, *idle: str) -> tuple[tuple[str, str], ...]:
        """Our columns, each with the heading that it comes from."""
        names = sorted(self.columns, key=lambda n: min(_positions(self.columns[n]), default=0))
        read = [(name, self.heading(name)) for name in names if name not in idle]
        choices = " ".join(map(self.heading, self.choice_columns))
        return (*read, *[("choices", choices)] * bool(choices))

    def heading(self, column: str | Parts) -> str:
        """What `--column` takes to name the column's cells."""
        parts = self.columns[column] if isinstance(column, str) else column
        if (at := _whole(parts)) is not None:
            return self.header[at]
        return "".join(
            p if isinstance(p, str) else f"{{{self.header[p.at]}{f':0{p.width}' * bool(p.width)}}}"
            for p in parts
        )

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
            if segment := record.cells.get("segment"):
                start, end = _edges(segment)
            if end is None and "duration" in record.cells:
                duration = cell_seconds("duration", record.cells["duration"])
                end = None if duration is None else round((start or 0) + duration, 6)
        except ValueError as problem:
            raise self.error(record, str(problem)) from None
        if end is not None and end <= (start or 0):
            raise self.error(record, f"it ends at {end:g} s, and starts at {start or 0:g} s.")
        return start, end

    def _busy(self, idle: Sequence[str]) -> list[Parts]:
        return [*(p for name, p in self.columns.items() if name not in idle), *self.choice_columns]


def _edges(segment: str) -> tuple[float | None, float | None]:
    edges = as_list(segment) or segment.split("-")
    if len(edges) != 2:
        raise ValueError(f"its segment is {segment[:80]!r}. Write 1.5-4 or [1.5, 4].")
    start, end = (cell_seconds("segment", cell_text("time", edge)) for edge in edges)
    return start, end


def read_table(
    path: Path, mapping: Mapping[str, str] | None = None, header: str | Sequence[str] = ()
) -> Table:
    """`mapping` gives the heading for some of our columns; those that the file lacks are idle.

    `header` gives the headings of a text file that has none.
    """
    mapping = mapping or {}
    sheet = open_sheet(path, lambda line: fitness(line, mapping), header)
    named = named_columns(sheet.header, mapping)
    videos = [at for name, parts in named if name == "video" for at in _positions(parts)]
    if not videos or any(is_media(sheet.header[at]) for at in videos):
        raise NoHeaderError(
            f"{path} has no column {mapping.get('video', 'video')} (it starts with "
            f"{some(sheet.header, 12)[:200]!r}). Name the videos' with --column video=HEADING. "
            "If it has no header, name its columns in their order, as in --header video,label."
        )
    try:
        columns, choices, first = sort_columns(named)
    except ValueError as problem:
        raise row_error(path, sheet.header_line, str(problem)) from None
    positions = sorted(_positions(*columns.values(), *choices))
    optional = _OPTIONAL_COLUMNS.union(["caption", "label"] * ("question" in columns))
    needed = _positions(*(parts for name, parts in columns.items() if name not in optional))
    lines, values = sheet.columns(positions, 1 + max(needed, default=0))
    if not lines:
        raise UsageError(f"{path} has a header but no rows.")
    spare = sheet.spare([at for at in range(len(sheet.header)) if at not in positions])
    grid = _Grid(path, sheet.header, lines, dict(zip(positions, values, strict=True)) | spare)
    if (at := _whole(columns.get("segment", ()))) is not None:
        grid = grid.by_segment(at, fixed=_positions(columns.get("choices", ())))
    texts = {name: grid.texts(name, parts) for name, parts in columns.items() if name != "choices"}
    if "values" in texts and "question" in texts:
        texts["question"] = grid.each(_filled, zip(texts["question"], texts["values"], strict=True))
    rows = (dict(zip(texts, row, strict=True)) for row in zip(*texts.values(), strict=True))
    listed = grid.choices(columns.get("choices"), choices)
    records = [Record(n, row, *c) for n, row, c in zip(grid.lines, rows, listed, strict=False)]
    stated = frozenset(map(plain_heading, mapped_columns(sheet.header, mapping)))
    return Table(path, sheet.header, columns, choices, first, records, stated, grid.values)


def blanks(question: str) -> list[str]:
    """What a template leaves open, as <Object>."""
    return _BLANK.findall(question)


def _filled(cells: tuple[str, str]) -> str:
    question, values = cells[0], as_list(cells[1] or [])
    if values is None or len(values) != len(blanks(question)):
        raise ValueError(
            f"its values, {cells[1][:80]!r}, are not one for each <...> in {question!r}."
        )
    waiting = iter(values)
    return _BLANK.sub(lambda _: cell_text("value", next(waiting)), question)


@dataclass(frozen=True)
class _Grid:
    """A file's values, which become text a column at a time."""

    path: Path
    header: list[str]
    lines: Sequence[int]
    values: Mapping[int, Sequence[Any]]  # by position

    def by_segment(self, segments: int, fixed: set[int]) -> "_Grid":
        """A row for each of a list of segments. Lists with an item for each are shared out."""
        spans = [as_list(value) or [] for value in self.values[segments]]
        if not any(span and isinstance(span[0], list) for span in spans):
            return self
        rows = [(row, n) for row, span in enumerate(spans) for n in range(len(span) or 1)]
        values = {}
        for at, column in self.values.items():
            lists = list(map(as_list, column))
            counts = [len(items or ()) for items in lists]
            if at == segments or (at not in fixed and counts == list(map(len, spans))):
                lists = [[c] if own is None else own for c, own in zip(column, lists, strict=True)]
                values[at] = [(lists[row] or [None])[n] for row, n in rows]
            else:
                values[at] = [column[row] for row, _ in rows]
        return _Grid(self.path, self.header, [self.lines[row] for row, _ in rows], values)

    def texts(self, name: str, parts: Parts) -> list[str]:
        pieces = [repeat(p) if isinstance(p, str) else self._texts(name, p) for p in parts]
        rows = islice(zip(*pieces, strict=False), len(self.lines))
        texts = ["".join(row) if all(row) else "" for row in rows]
        if name in ("video", "video2", "question") and "" in texts:
            problem = f"its {name} is empty. Fill it in or delete the row."
            raise row_error(self.path, self.lines[texts.index("")], problem)
        return texts

    def choices(self, listed: Parts | None, columns: Sequence[Parts]) -> Iterable[Choices]:
        """Each row's, from one column of lists or from a column each."""
        if listed:
            at = _whole(listed)
            values = self.texts("choices", listed) if at is None else self.values[at]
            rows = self.each(listed_choices, values)
        elif columns:
            texts = zip(*(self.texts("choice", parts) for parts in columns), strict=True)
            rows = list(map(Choices, texts))
        else:
            return repeat(Choices())
        return self.each(partial(_without_gaps, self.header, columns), rows)

    def each(self, convert: Callable[[Any], _Cell], values: Iterable[Any]) -> list[_Cell]:
        converted: list[_Cell] = []
        try:
            converted.extend(map(convert, values))
        except ValueError as problem:
            raise row_error(self.path, self.lines[len(converted)], str(problem)) from None
        return converted

    def _texts(self, name: str, place: Place) -> list[str]:
        values = self.values[place.at]
        texts = plain_texts(values) or self.each(partial(cell_text, name), values)
        if place.width:
            return self.each(partial(padded, self.header[place.at], place.width), texts)
        return texts


def _without_gaps(header: list[str], columns: Sequence[Parts], choices: Choices) -> Choices:
    if "" not in choices.texts:
        return choices
    count = choices.texts.index("")
    if any(choices.texts[count:]):
        at = _whole(columns[count]) if columns else None
        name = "a choice" if at is None else header[at]
        raise ValueError(f"{name} is empty, but a later choice is not. Close the gap.")
    return Choices(choices.texts[:count], choices.keys[:count])
