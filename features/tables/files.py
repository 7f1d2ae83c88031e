"""The headings and rows of a CSV, TSV, JSON, JSON Lines or Parquet file.

pyarrow is slow to import, so only the functions that read Parquet do.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from reelcache.features.common.documents import load_json, read_bytes, read_text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.media_files import is_media

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
KEY = "(key)"  # the heading of a JSON object's keys
_MAX_ROWS = 10**7
_MAX_BYTES = 2**30  # about six million questions
_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_FIELD = re.compile(r"\{([^{}]+)\}")

Columns = tuple[Sequence[int], list[Sequence[Any]]]  # the rows' numbers, and each column's cells
Rows = list[tuple[int, list[Any]]]  # each with its number


class ParquetTable:
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        self._path = path
        with self._errors():
            if path.is_dir():
                self._schema = _schema_of_parts(path)
                self._file = pyarrow.parquet.ParquetDataset(path, schema=self._schema)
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

    def spare(self, positions: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Those of the columns that can be kept as text: no bytes, and nothing huge."""
        import pyarrow

        kept = {}
        for at in positions:
            with suppress(pyarrow.ArrowException, ValueError, OverflowError):
                if "binary" not in str(self._schema.types[at]):
                    column = self._file.read([self.header[at]])[0]
                    if not _is_too_large(column.nbytes, len(column)):
                        kept[at] = self._cells(self.header[at], column)
        return kept

    def _cells(self, name: str, column: Any) -> Sequence[Any]:
        import pyarrow

        if column.type in (pyarrow.float32(), pyarrow.binary(), pyarrow.large_binary()):
            is_number = column.type == pyarrow.float32()  # widened, its 1019.6 is 1019.599976
            column = column.cast(pyarrow.string())
            column = column.cast(pyarrow.float64()) if is_number else column
        cells: list[Any] = column.to_pylist()
        if classes := self._class_names(name):
            return [
                list(map(classes.get, cell, cell))
                if type(cell) is list
                else classes.get(cell, cell)
                for cell in cells
            ]
        return cells

    def _class_names(self, name: str) -> dict[int, str | None]:
        """Hugging Face's `datasets` writes a class as its number, and -1 for none."""
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            feature = features[name][0] if isinstance(features[name], list) else features[name]
            return {-1: None} | dict(enumerate(feature.get("feature", feature)["names"]))
        return {}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UsageError(f"{self._path} is not a whole Parquet file: {error}") from None


def _is_too_large(size: float, rows: int) -> bool:
    """To keep a column that is not used, such as one of embeddings. The size is in bytes."""
    return size > max(2**26, 256 * rows)


def _schema_of_parts(folder: Path) -> Any:
    """Each part has its own columns, and pyarrow would take the first's for all."""
    import pyarrow.parquet

    parts, schemas = pyarrow.parquet.ParquetDataset(folder), []
    for schema in (parts.schema, *(part.physical_schema for part in parts.fragments)):
        plain = [
            f.with_type(f.type.value_type) if pyarrow.types.is_dictionary(f.type) else f
            for f in schema
        ]
        schemas.append(pyarrow.schema(plain, schema.metadata))
    return pyarrow.unify_schemas(schemas, promote_options="permissive")


class NoHeaderError(UsageError):
    """The file is no table about videos."""


class Sheet(NamedTuple):
    header: list[str]
    header_line: int
    # The cells of these columns. A row of text may stop early, but not before the second argument.
    columns: Callable[[Sequence[int], int], Columns]
    spare: Callable[[Sequence[int]], dict[int, Sequence[Any]]]  # those that nothing depends on


def row_error(path: Path, line: int, problem: str) -> UsageError:
    return UsageError(f"{path}, row {line}: {problem}" if line else f"{path}: {problem}")


def open_sheet(
    path: Path, fitness: Callable[[list[str]], int], header: str | Sequence[str] = ()
) -> Sheet:
    """In a text file, the header is the line that `fitness` rates highest, unless it is given."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    if not path.exists():
        raise UsageError(f"There is no file {path}.")
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 GB, the limit for a table.")
    if header and suffix in TABLE_SUFFIXES[2:]:
        raise UsageError(f"{path} names its own columns, so --header has no use. Give --column.")
    if suffix == ".parquet":
        file = ParquetTable(path)
        return Sheet(file.header, 0, lambda positions, _: file.columns(positions), file.spare)
    if suffix in (".jsonl", ".ndjson"):
        lines = enumerate(io.StringIO(read_text(path), newline=None), 1)
        return _objects(
            path, [(n, load_json(s, f"{path}, row {n}")) for n, s in lines if s.strip()]
        )
    if suffix != ".json":
        content = read_text(path).replace("\ufeff", "").replace("\u200b", "")  # both are invisible
        text = io.StringIO(content, newline=None)
        if isinstance(header, str) and _FIELD.search(header):
            return _patterned(path, text, header)
        names = _cells(header, ",") if isinstance(header, str) else list(header)
        return _delimited(path, text, *_layout(path, text, fitness, names))
    try:
        document = load_json(read_bytes(path), str(path))
    except UsageError as error:
        hint = " A file with one row a line is named .jsonl." * ("Extra data" in str(error))
        raise NoHeaderError(f"{error}{hint}") from None
    # Keys that are headings come from a data frame saved by column; video1 is MSR-VTT's name.
    if isinstance(document, dict) and not fitness([k for k in document if not k[-1:].isdigit()]):
        return _objects(path, _keyed_rows(path, document))
    if not isinstance(document, list):
        raise _no_rows(path)
    return _objects(path, list(enumerate(document, 1)))


def _no_rows(path: Path) -> NoHeaderError:
    return NoHeaderError(
        f'{path} must hold a list of rows, as in [{{"video": "a.mp4"}}], or an object with a key '
        'for each video. pandas writes the first with orient="records".'
    )


def _keyed_rows(path: Path, document: dict[str, Any]) -> list[tuple[int, Any]]:
    """Each key has a row, a list of rows, or a value."""
    rows: list[tuple[int, Any]] = []
    are_objects = set()
    for number, (key, value) in enumerate(document.items(), 1):
        is_rows = isinstance(value, list) and value and isinstance(value[0], dict)
        for row in value if is_rows else [value]:
            rows.append((number, {KEY: key} | (row if isinstance(row, dict) else {"value": row})))
            are_objects.update([isinstance(row, dict)] if row else [])
    if len(are_objects) > 1:  # as when the rows stand beside a version or a licence
        raise _no_rows(path)
    return rows


def _objects(path: Path, objects: list[tuple[int, Any]]) -> Sheet:
    if not objects:
        raise NoHeaderError(f"{path} has no rows.")
    for line, row in objects:
        if not isinstance(row, dict):
            raise NoHeaderError(f'{path}, row {line}: a row is an object, as {{"video": "a.mp4"}}.')
    header = list(dict.fromkeys(key for _, row in objects for key in row))
    if len(header) * len(objects) > _MAX_ROWS + 20 * sum(len(row) for _, row in objects):
        raise NoHeaderError(f"{path} is no table: its rows have {len(header):,} different keys.")
    return _sheet(header, 0, lambda _: ((n, list(map(row.get, header))) for n, row in objects))


def _sheet(
    header: list[str], header_line: int, read: Callable[[int], Iterator[tuple[int, list[Any]]]]
) -> Sheet:
    rows: Rows = []

    def columns(positions: Sequence[int], needed: int) -> Columns:
        rows[:] = read(needed)
        return [line for line, _ in rows], [[row[at] for _, row in rows] for at in positions]

    def spare(positions: Sequence[int]) -> dict[int, Sequence[Any]]:
        step = 1 + len(rows) // 100
        sizes = {at: step * len(str([row[at] for _, row in rows[::step]])) for at in positions}
        kept = (at for at, size in sizes.items() if not _is_too_large(size, len(rows)))
        return {at: [row[at] for _, row in rows] for at in kept}

    return Sheet(header, header_line, columns, spare)


def _is_remark(cells: list[str]) -> bool:
    """A file's name may start with # too, but it has an extension or a cell after it."""
    first = cells[0]
    is_marked = first.startswith("#") and (len(cells) == 1 or first.lstrip("#")[:1] in ("", " "))
    return is_marked and not is_media(first)


def _patterned(path: Path, text: io.StringIO, pattern: str) -> Sheet:
    """Lines such as `{video} {start} {end}##{caption}`."""
    pieces = _FIELD.split(pattern)

    def rows(_: int) -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(map(str.strip, text), 1):
            if cells := _cut(line, pieces[::2]):
                yield number, cells
            elif line and not _is_remark([line]):
                raise row_error(path, number, f"{line[:80]!r} is not of the form {pattern!r}.")

    return _sheet(pieces[1::2], 0, rows)


def _cut(line: str, separators: list[str]) -> list[str] | None:
    first, *inner, last = separators
    if not (line and line.startswith(first) and line.endswith(last)):
        return None
    cells, rest = [], line[len(first) : len(line) - len(last)]
    for separator in inner:
        if not separator or separator not in rest:
            return None
        cell, _, rest = rest.lstrip().partition(separator)
        cells.append(cell.strip())
    return [*cells, rest.strip()]


def _layout(
    path: Path, text: io.StringIO, fitness: Callable[[list[str]], int], names: list[str]
) -> tuple[list[str], int, str]:
    """The header, its line and the delimiter."""
    lines = [(n, line) for n, line in enumerate(islice(text, _TITLE_LINES), 1) if line.strip()]
    if not lines:
        raise NoHeaderError(f"{path} is empty.")
    if not names:
        readings = [(_cells(line, d), n, d) for n, line in lines for d in _DELIMITERS]
        return max(readings, key=lambda reading: fitness(reading[0]))
    rows = (r for r in lines if not _is_remark(re.split(f"[{_DELIMITERS}\n]", r[1])))
    number, line = next(rows, lines[0])
    for delimiter in f"{_DELIMITERS} ":
        if len(_cells(line.strip(" \n"), delimiter)) == len(names):
            return names, number - 1, delimiter
    raise row_error(
        path,
        number,
        f"--header names {len(names)} columns, which {line.strip()[:80]!r} does not have. Name "
        "each one, or give the form of a line, as in --header '{video} {start} {end}##{caption}'.",
    )


def _delimited(
    path: Path, text: io.StringIO, header: list[str], header_line: int, delimiter: str
) -> Sheet:
    def rows(needed: int) -> Iterator[tuple[int, list[str]]]:
        text.seek(0)
        below: Iterator[str] = islice(text, header_line, None)
        below = map(str.strip, below) if delimiter == " " else below
        reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = header_line
        try:
            # Numbered as a spreadsheet does: by line, unless a cell spans several.
            for line, written in enumerate(reader, header_line + 1):
                cells = list(map(str.strip, written))
                if not any(cells) or cells == header:
                    continue
                if len(header) > 1 and _is_remark(cells) and not any(cells[1:]):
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

    return _sheet(header, header_line, rows)


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()].rstrip("\n")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return list(map(str.strip, cells))
