"""A table's cell as text, as a list of choices or as a time. A bad one raises ValueError."""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reelcache.features.common.documents import plain_text
from reelcache.features.tasks.headings import MAX_CHOICES

_SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d*)?|\.\d+)(e[+-]\d\d)?\s*s?", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:(\d) days?,? )?"  # as pandas and Python write a duration
    r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)",
    re.ASCII,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")


def text(column: str, value: Any) -> str:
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
    if column.startswith("box") and isinstance(value, list):
        return json.dumps(value, default=str)
    if column.startswith("video") and isinstance(value, dict) and "path" in value:
        return text(column, value["path"])  # as Hugging Face's `datasets` names a file
    raise ValueError(f"its {column} is {repr(value)[:80]}. It must be one text or number.")


def plain_texts(values: Sequence[Any]) -> list[str] | None:
    """The `text` of each, many times as fast. None unless all are ASCII text, as is usual."""
    try:
        return list(map(str.strip, values)) if all(map(str.isascii, values)) else None
    except TypeError:
        return None


def listed_choices(value: Any) -> tuple[str, ...]:
    """A list of texts or of objects that hold the text, or such a list written as text."""
    items = value if isinstance(value, list | dict) else _parsed(text("choices", value) or "[]")
    if isinstance(items, dict):  # by letter, or a list of objects that was turned inside out
        is_lettered = "abcdefghij".startswith("".join(map(str, items)).lower())
        items = list(items.values()) if is_lettered else _own_text(items)
    if not isinstance(items, list | tuple) or len(items) > MAX_CHOICES:
        raise ValueError(
            f"its choices are {str(value)[:80]!r}. Write a list of up to {MAX_CHOICES}, "
            'such as ["a cup", "a key"].'
        )
    return tuple(plain_texts(items) or [text("choice", _own_text(item)) for item in items])


def _own_text(item: Any) -> Any:
    return item.get("choice", item.get("text", item)) if isinstance(item, dict) else item


def _parsed(written: str) -> Any:
    # pandas saves an array without commas, and Python would join its texts into one.
    if _ARRAY.fullmatch(written):
        written = f"[{', '.join(re.findall(_QUOTED, written))}]"
    if '"' not in written and "\\" not in written:  # as JSON, it is read many times as fast
        written = written.replace("'", '"')
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(written)
    return None


def seconds(column: str, written: str) -> float | None:
    if not written:
        return None
    if "," in written and _THOUSANDS.fullmatch(written):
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
