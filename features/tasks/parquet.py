"""A Parquet file, or a folder of its parts, with each cell as its writer shows it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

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
