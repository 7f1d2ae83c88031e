"""Reads users' text and JSON files, and writes CSV files whose text stays text in a spreadsheet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
from unicodedata import normalize

from reelcache.features.common.errors import UsageError

_SPACES = dict.fromkeys(map(ord, "\xa0\u2007\u202f"), " ")
_WHOLE = re.compile(r"[+-]?\d{1,19}(?:[.,]00?|(?:[.,]\d{1,19})?[eE]\+\d\d)?")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 "
            '(in a spreadsheet, choose "CSV UTF-8").'
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    return parse_json(read_bytes(path), str(path))


def load_json(data: bytes | str, origin: str) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise UsageError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid JSON: {error}.") from None


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    document = load_json(data, origin)
    if not isinstance(document, dict):
        raise UsageError(f"{origin} must hold one JSON object, {{...}}, at its top level.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of two equal keys, which would silently drop a row."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice in one object")
    return mapping


def plain_text(text: str) -> str:
    """One spelling for texts that look the same: no-break spaces, and accents typed in two ways."""
    return text.strip() if text.isascii() else normalize("NFC", text.translate(_SPACES)).strip()


def loose(name: str) -> str:
    return normalize("NFKC", name).casefold()


def whole_number(value: object) -> int | None:
    """The integer in 2, 2.0, "2", "2,0" or "2E+00": what pandas and spreadsheets make of a 2."""
    if isinstance(value, str):
        if value.isdecimal() and len(value) < 20:
            return int(value)
        written = _WHOLE.fullmatch(value.strip())
        number = Decimal(written[0].replace(",", ".")) if written else None
        return int(number) if number is not None and number == int(number) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None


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
