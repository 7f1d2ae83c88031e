"""The headings and rows of a CSV, TSV, JSON, JSON Lines or Parquet file."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from reelcache.features.common.documents import load_json, read_bytes, read_text
from reelcache.features.common.errors import UsageError

_MAX_ROWS = 10**7


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            if path.is_dir():
                self._file = pyarrow.parquet.ParquetDataset(path)
                self._schema = self._file.schema
                count = sum(part.count_rows() for part in self._file.fragments)
            else:  # which spares importing pandas
                self._file = pyarrow.parquet.ParquetFile(path)
                self._schema, count = self._file.schema_arrow, self._file.metadata.num_rows
        if count > _MAX_ROWS:
            raise UsageError(f"{path} has over {_MAX_ROWS:,} rows, the limit for a table.")
        self.header: list[str] = self._schema.names

    def columns(self, positions: Sequence[int]) -> tuple[range, list[Sequence[Any]]]:
        """The rows' numbers, and the cells of these columns."""
        names = [self.header[at] for at in positions]
        with self._errors():
            table = self._file.read(names)
            found = dict(zip(table.column_names, table.columns, strict=True))
            cells = [self._cells(name, found[name]) for name in names]
        return range(1, len(table) + 1), cells

    def _cells(self, name: str, column: Any) -> Sequence[Any]:
        if column.type in (pyarrow.float32(), pyarrow.binary(), pyarrow.large_binary()):
            is_number = column.type == pyarrow.float32()  # widened, its 1019.6 is 1019.599976
            column = column.cast(pyarrow.string())
            column = column.cast(pyarrow.float64()) if is_number else column
        cells: list[Any] = column.to_pylist()
        if classes := self._class_names(name):
            return [None if cell == -1 else classes.get(cell, cell) for cell in cells]
        return cells

    def _class_names(self, name: str) -> dict[int, str]:
        """Hugging Face's `datasets` writes a class as its number, and -1 for none."""
        with suppress(LookupError, TypeError, ValueError):
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return dict(enumerate(features[name]["names"]))
        return {}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UsageError(f"{self._path} is not a whole Parquet file: {error}") from None


TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_MAX_BYTES = 2**30  # about six million questions
_TITLE_LINES = 50
_DELIMITERS = ",;\t|"

Columns = tuple[Sequence[int], list[Sequence[Any]]]  # the rows' numbers, and each column's cells


class NoHeaderError(UsageError):
    """The file is no table about videos."""


class Sheet(NamedTuple):
    header: list[str]
    header_line: int
    # The cells of these columns. A row of text may stop early, but not before the second argument.
    columns: Callable[[Sequence[int], int], Columns]


def row_error(path: Path, line: int, problem: str) -> UsageError:
    return UsageError(f"{path}, row {line}: {problem}" if line else f"{path}: {problem}")


def open_sheet(path: Path, fitness: Callable[[list[str]], int]) -> Sheet:
    """In a text file, the header is the line that `fitness` rates highest."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    if not path.exists():
        raise UsageError(f"There is no file {path}.")
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 GB, the limit for a table.")
    if suffix == ".parquet":
        from reelcache.features.tables.files import ParquetTable  # pyarrow is slow to import

        file = ParquetTable(path)
        return Sheet(file.header, 0, lambda positions, _: file.columns(positions))
    if suffix in (".jsonl", ".ndjson"):
        lines = enumerate(io.StringIO(read_text(path), newline=None), 1)
        return _objects(
            path, [(n, load_json(s, f"{path}, row {n}")) for n, s in lines if s.strip()]
        )
    if suffix != ".json":
        return _delimited(path, fitness)
    try:
        document = load_json(read_bytes(path), str(path))
    except UsageError as error:
        hint = " A file with one row a line is named .jsonl." * ("Extra data" in str(error))
        raise NoHeaderError(f"{error}{hint}") from None
    if not isinstance(document, list):
        raise NoHeaderError(
            f'{path} must hold a list of rows, as in [{{"video": "a.mp4"}}]. '
            'pandas writes that with orient="records".'
        )
    return _objects(path, list(enumerate(document, 1)))


def _objects(path: Path, objects: list[tuple[int, Any]]) -> Sheet:
    if not objects:
        raise NoHeaderError(f"{path} has no rows.")
    for line, row in objects:
        if not isinstance(row, dict):
            raise NoHeaderError(f'{path}, row {line}: a row is an object, as {{"video": "a.mp4"}}.')
    header = list(dict.fromkeys(key for _, row in objects for key in row))

    def columns(positions: Sequence[int], _: int) -> Columns:
        lines = [line for line, _ in objects]
        return lines, [[row.get(header[at]) for _, row in objects] for at in positions]

    return Sheet(header, 0, columns)


def _delimited(path: Path, fitness: Callable[[list[str]], int]) -> Sheet:
    content = read_text(path).replace("\ufeff", "").replace("\u200b", "")  # both are invisible
    text = io.StringIO(content, newline=None)
    readings = [
        (_cells(line, delimiter), number, delimiter)
        for number, line in enumerate(islice(text, _TITLE_LINES), 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not readings:
        raise NoHeaderError(f"{path} is empty.")
    header, header_line, delimiter = max(readings, key=lambda reading: fitness(reading[0]))

    def rows(needed: int) -> Iterator[tuple[int, list[str]]]:
        text.seek(0)
        below = islice(text, header_line, None)
        reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = header_line
        try:
            # Numbered as a spreadsheet does: by line, unless a cell spans several.
            for line, written in enumerate(reader, header_line + 1):
                cells = list(map(str.strip, written))
                is_remark = len(header) > 1 and not any(cells[1:]) and "".join(cells)[:1] == "#"
                if not any(cells) or cells == header or is_remark:
                    continue
                # Even an empty cell too many: a stray delimiter may have pushed it there.
                if not needed <= len(cells) <= len(header):
                    raise row_error(
                        path,
                        line,
                        f"the header has {len(header)} cells, and this row {len(cells)}. Give each "
                        f"column a cell, and put text that holds a {delimiter!r} in double quotes.",
                    )
                yield line, cells + [""] * (len(header) - len(cells))
        except csv.Error as error:
            raise row_error(
                path,
                line + 1,
                f"its double quotes do not pair up ({error}). A cell that starts with a double "
                "quote must end with one, and any within it must be doubled.",
            ) from None

    def columns(positions: Sequence[int], needed: int) -> Columns:
        found = list(rows(needed))
        return [line for line, _ in found], [[row[at] for _, row in found] for at in positions]

    return Sheet(header, header_line, columns)


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()].rstrip("\n")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return list(map(str.strip, cells))
