"""Which of a table's columns mean something, by their headings and by `--column`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from reelcache.features.common.errors import UsageError, some, unknown

MAX_CHOICES = 10
# A header that says how answers are written settles what the column alone cannot.
ANSWER_COLUMNS = ("answer", "answertext", "answerfrom0", "answerfrom1")
OPTIONAL_COLUMNS = {"type", "qid", "group", "box", "box2", "start", "end", "start2", "end2"}
_COLUMNS = {"video", "video2", "question", "choices", "label", "caption", "split"}
_COLUMNS |= {*OPTIONAL_COLUMNS, *ANSWER_COLUMNS}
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
    return columns, [choices[key][1] for key in sorted(choices)], first if numbered else None
