"""One cell of a table: as text, as a list of choices, or as a time."""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from reelcache.features.common.documents import plain_text

MAX_CHOICES = 10
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
EMBEDDED = (
    "holds its media as bytes inside the table, where they are not read. Write them out as files, "
    "and name their folder with --videos."
)
_SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d*)?|\.\d+)(e[+-]\d\d)?\s*(m?s)?", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:(\d) days?,? )?"  # as pandas and Python write a duration
    r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)",
    re.ASCII,
)
_ISO = re.compile(
    r"P(?:(\d)D)?T(?=\d)(?:(\d{1,4})H)?(?:(\d{1,5})M)?(?:(\d{1,9}(?:[.,]\d+)?)S)?", re.ASCII
)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")
_KEYS = ("label", "letter", "key", "choice_id", "id")  # under which a choice names itself


class Choices(NamedTuple):
    texts: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # the letters or numbers that they bring with them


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
    if column.startswith(("box", "label", "values", "segment")) and isinstance(value, list):
        return json.dumps(value, default=str)
    if column.startswith("video") and isinstance(value, dict) and "path" in value:
        if is_embedded(value) and not value["path"]:
            raise ValueError(f"it {EMBEDDED}")
        return cell_text(column, value["path"])  # as Hugging Face's `datasets` names a file
    raise ValueError(f"its {column} is {repr(value)[:80]}. It must be one text or number.")


def is_embedded(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("bytes"))


def plain_texts(values: Sequence[Any]) -> list[str] | None:
    """The `cell_text` of each, many times as fast. None unless all are ASCII text, as is usual."""
    try:
        return list(map(str.strip, values)) if all(map(str.isascii, values)) else None
    except TypeError:
        return None


def listed_choices(value: Any) -> Choices:
    """A list of texts or of objects that hold the text, or such a list written as text."""
    items, keys = value, None
    if not isinstance(value, list | dict):
        items = parse_list(cell_text("choices", value) or "[]")
    if isinstance(items, dict) and all(len(str(key)) == 1 for key in items):
        items, keys = list(items.values()), list(items)
    elif isinstance(items, dict):  # a list of objects that was turned inside out
        items, keys = _own_text(items), _own_key(items)
    if not isinstance(items, list | tuple) or len(items) > MAX_CHOICES:
        raise ValueError(
            f"its choices are {str(value)[:80]!r}. Write a list of up to {MAX_CHOICES}, "
            'such as ["a cup", "a key"].'
        )
    if not (texts := plain_texts(items)):
        texts = [cell_text("choice", _own_text(item)) for item in items]
        keys = keys or list(map(_own_key, items))
    if isinstance(keys, list) and None not in keys and len({*map(str, keys)}) == len(texts):
        return Choices(tuple(texts), tuple(map(str, keys)))
    return Choices(tuple(texts))


def _own_text(item: Any) -> Any:
    return item.get("choice", item.get("text", item)) if isinstance(item, dict) else item


def _own_key(item: Any) -> Any:
    return next((item[k] for k in _KEYS if k in item), None) if isinstance(item, dict) else None


def parse_list(written: str) -> Any:
    """As JSON or Python writes it; None if it is neither."""
    # pandas saves an array without commas, and Python would join its texts into one.
    if _ARRAY.fullmatch(written):
        written = f"[{', '.join(re.findall(_QUOTED, written))}]"
    if '"' not in written and "\\" not in written:  # as JSON, it is read many times as fast
        written = written.replace("'", '"')
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(written)
    return None


def as_list(value: Any) -> list[Any] | None:
    """The cell's items, if it is a list or one written as text."""
    items = parse_list(value) if isinstance(value, str) and value.startswith("[") else value
    return items if isinstance(items, list) else None


def padded(column: str, width: int, written: str) -> str:
    """7, 7.0 and 7.000 as 000007."""
    if written and not re.fullmatch(r"\d+(\.0*)?", written, re.ASCII):
        raise ValueError(f"its {column} is {written!r}. Only whole numbers are padded.")
    return written and written.partition(".")[0].zfill(width)


def cell_seconds(column: str, written: str) -> float | None:
    if not written:
        return None
    if number := _SECONDS.fullmatch(written):
        if THOUSANDS.fullmatch(number[1]):
            readings = f"{written.replace(',', '')} or {written.replace(',', '.')}"
            raise ValueError(f"its {column} is {written}. Write it as {readings}.")
        unit = 1000 if (number[3] or "").lower() == "ms" else 1
        return round(float(number[1].replace(",", ".") + (number[2] or "")) / unit, 6)
    if clock := _CLOCK.fullmatch(written) or _ISO.fullmatch(written):
        days, hours, minutes, seconds = (float(n.replace(",", ".")) for n in clock.groups("0"))
        return round(((days * 24 + hours) * 60 + minutes) * 60 + seconds, 6)
    raise ValueError(
        f"its {column} is {written!r}. Write seconds from 0 up, such as 12.5, or h:mm:ss. "
        f"If the column is no time, leave it out with --column {column}="
    )
