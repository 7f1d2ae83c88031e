"""Writes CSV files whose text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# A spreadsheet would run the first kind of cell, and round or trim the digits of the second.
_REINTERPRETED = re.compile(r"\s*[=+\-@]|[\t\r]|(0\d+|\d{12,})$")
_SIGNED_NUMBER = re.compile(r"[+-]\d{1,11}(\.\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Excel takes a file without a byte-order mark for the machine's own code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    if isinstance(cell, str) and _REINTERPRETED.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def as_written(cell: str) -> str:
    """The text that `write_csv` was given for this cell."""
    return cell[1:] if _inert(cell[1:]) == cell else cell
