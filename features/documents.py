"""Reads users' text and JSON files, with errors in their terms."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from reelcache.features.errors import UsageError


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


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise UsageError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid JSON: {error}.") from None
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


def whole_number(value: object) -> int | None:
    """The integer in 2, 2.0, "2" or "2.0", which is what pandas and spreadsheets make of a 2."""
    if isinstance(value, str):
        digits, _, decimals = value.strip().replace(",", ".").partition(".")
        plain = digits.removeprefix("-").isdecimal() and len(digits) < 20
        return int(digits) if plain and decimals in ("", "0", "00") else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None
