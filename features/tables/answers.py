"""Reads a table's answers, written as indices, letters or the choice's own text.

One cell can often be read in two ways: with the choices 1, 2 and 3, an answer of 2 is an index or
a text. So the column is read as a whole, and what stays in doubt is refused.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reelcache.features.common.documents import loose, plain_text, whole_number
from reelcache.features.common.errors import UsageError, some
from reelcache.features.tables.cells import THOUSANDS, as_list, parse_list
from reelcache.features.tables.table import ANSWER_COLUMNS, Record, Table, blanks

_LETTER = re.compile(r"\(?([a-j])[.)]?", re.IGNORECASE)
_LETTERED = re.compile(r"\(?([A-J])[.):]\s")
_NUMBERING = re.compile(r"\d+$|[ _][a-jA-J]$|(?<=[a-z])[A-J]$")
_HEADING = re.compile(r"a(\d+)", re.IGNORECASE)
_TIMED = re.compile(r"(.+?) \d+\.\d+ \d+\.\d+")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_TYPO_SHARE = 0.1
_FEW_ROWS = 3  # among so few, it means nothing that no answer is 0


class _Cell(NamedTuple):
    record: Record
    written: str
    options: Sequence[str]


def read_answers(table: Table, counts_from: int | None = None) -> list[int | None]:
    """Each record's answer; None for an empty cell or -1. `counts_from` is for a known format."""
    column = next((name for name in ANSWER_COLUMNS if name in table.columns), "")
    cells = [
        _Cell(record, record.cells.get(column, ""), _options(record)) for record in table.records
    ]
    if column == "answer":
        cells = list(map(_by_own_number, cells))
    labelled = [cell for cell in cells if _is_labelled(cell)]
    if column.startswith("answerfrom"):
        answers = _as_indices(table, labelled, int(column[-1]))
    elif column == "answertext":
        answers = [_required(table, cell, _as_text(cell)) for cell in labelled]
    else:
        answers = _as_whatever_fits(table, labelled, counts_from)
    waiting = iter(answers)
    return [next(waiting) if _is_labelled(cell) else None for cell in cells]


def _options(record: Record) -> Sequence[str]:
    if "video2" not in record.cells:
        return record.choices
    return record.choices or (record.cells["video"], record.cells["video2"])


def _by_own_number(cell: _Cell) -> _Cell:
    """Where the choices number themselves, the answer becomes the letter of its position."""
    if cell.written.isdecimal() and cell.written in {*cell.record.keys} - {*cell.options}:
        return cell._replace(written=chr(ord("a") + cell.record.keys.index(cell.written)))
    return cell


def _letters(cell: _Cell) -> list[str]:
    """Those that the choices bring, as keys or as in "B. a bee". Otherwise a, b, c..."""
    own = cell.record.keys or [m[1] for text in cell.options if (m := _LETTERED.match(text))]
    letters = [m[1].lower() for key in own if (m := _LETTER.fullmatch(key))]
    return letters if len(set(letters)) == len(cell.options) else list("abcdefghij")


def _is_labelled(cell: _Cell) -> bool:
    return cell.written in cell.options or (cell.written != "" and whole_number(cell.written) != -1)


def _as_text(cell: _Cell) -> int | None:
    if cell.written in cell.options:
        return cell.options.index(cell.written)
    if cell.written.isdecimal():  # the usual cell, which has no other spelling
        return None
    pair = [cell.record.cells.get(name, "") for name in ("video", "video2")]
    for options in (cell.options, pair if pair[1] else ()):
        loosely = list(map(loose, options))
        if loosely.count(loose(cell.written)) == 1:
            return loosely.index(loose(cell.written))
    return None


def _as_label(table: Table, cell: _Cell) -> int | None:
    """A letter, or the heading of a choice's column."""
    if letter := _LETTER.fullmatch(cell.written):
        letters = _letters(cell)
        index = letters.index(letter[1].lower()) if letter[1].lower() in letters else -1
    elif heading := _HEADING.fullmatch(cell.written):
        index = int(heading[1]) - (table.first_choice or 0)
    else:
        return None
    return index if 0 <= index < len(cell.options) else None


def _as_whatever_fits(table: Table, cells: list[_Cell], counts_from: int | None) -> list[int]:
    numbers = [whole_number(cell.written) for cell in cells]
    texts = [_as_text(cell) for cell in cells]
    # Numbers that are nearly all some choice's text may be texts with a typo among them.
    if None not in numbers and texts.count(None) > _TYPO_SHARE * len(cells):
        return _as_indices(table, cells, counts_from)
    labels = [_as_label(table, cell) for cell in cells]
    if None not in texts:
        could_be_indices = all(map(_could_be_index, cells))
        others = numbers if could_be_indices else labels if None not in labels else texts
        for cell, text, other in zip(cells, texts, others, strict=True):
            if text != other:
                raise _two_readings(table, cell)
        return [text for text in texts if text is not None]
    if None not in labels:
        return [label for label in labels if label is not None]
    return _row_by_row(table, cells, counts_from)


def _could_be_index(cell: _Cell) -> bool:
    """Counting from 0 or from 1."""
    return whole_number(cell.written) in range(len(cell.options) + 1)


def _row_by_row(table: Table, cells: list[_Cell], counts_from: int | None) -> list[int]:
    """Where rows give their answers in different ways, each must be clear by itself."""
    answers: list[int | None] = []  # None for an index, as those are read together
    numbered = []
    for cell in cells:
        text, label, number = _as_text(cell), _as_label(table, cell), whole_number(cell.written)
        if number is not None and text is None:
            if any(whole_number(option) is not None for option in cell.options):
                raise _two_readings(table, cell)
            numbered.append(cell)
            answers.append(None)
        elif text is not None and (number if _could_be_index(cell) else label) not in (None, text):
            raise _two_readings(table, cell)
        else:
            answers.append(_required(table, cell, label if text is None else text))
    indices = iter(_as_indices(table, numbered, counts_from))
    return [next(indices) if answer is None else answer for answer in answers]


def _as_indices(table: Table, cells: list[_Cell], counts_from: int | None) -> list[int]:
    numbers = [_required(table, cell, whole_number(cell.written)) for cell in cells]
    first = _first_index(table, cells, numbers) if counts_from is None else counts_from
    for cell, number in zip(cells, numbers, strict=True):
        last = first + len(cell.options) - 1
        if not first <= number <= last:
            hint = " If all answers count from 1, head the column answer_from_1."
            raise table.error(
                cell.record,
                f"answer {cell.written} is out of range: its {len(cell.options)} choices count "
                f"from {first} to {last}.{hint * (first == 0 and number == last + 1)}",
            )
    return [number - first for number in numbers]


def _first_index(table: Table, cells: list[_Cell], numbers: list[int]) -> int:
    """Counting starts at 0, unless both the headings and the answers say 1."""
    if 0 in numbers or not cells:
        return 0
    if any(number >= len(cell.options) for cell, number in zip(cells, numbers, strict=True)):
        return 0 if table.first_choice == 0 else 1
    if table.first_choice != 1 and len(table.records) <= _FEW_ROWS:
        return 0
    cell, number = cells[0], numbers[0]
    if number < 0:
        return 0
    raise table.error(
        cell.record,
        f"answer {cell.written} is {cell.options[number]!r} if answers count from 0, and "
        f"{cell.options[number - 1]!r} if they count from 1. No row settles it, as none is 0. "
        "Head the column answer_from_0 or answer_from_1.",
    )


def _required(table: Table, cell: _Cell, reading: int | None) -> int:
    if reading is None:
        options = some(map(repr, cell.options), len(cell.options))
        raise table.error(
            cell.record,
            f"answer {cell.written!r} names none of its choices ({options}). "
            "Give an index, a letter or the choice's text, or leave it empty.",
        )
    return reading


def _two_readings(table: Table, cell: _Cell) -> UsageError:
    return table.error(
        cell.record,
        f"answer {cell.written!r} is ambiguous: with the choices {some(cell.options, 10)}, it may "
        "be a choice's position or its text. Write every answer in one way, and head the column "
        "answer_text, answer_from_0 or answer_from_1.",
    )


def repeated_answer_notes(table: Table) -> list[str]:
    """An answer given as text cannot tell two equal choices apart."""
    rows = [
        str(record.line)
        for record in table.records
        if record.choices.count(record.cells.get("answer") or record.cells.get("answertext")) > 1
    ]
    if not rows:
        return []
    return [
        f"{table.path.name}, row {some(rows)}: the answer's text is that of two choices. "
        "The first of them counts as right."
    ]


def read_labels(table: Table, column: str) -> list[str]:
    """A column of classes. Where all are whole numbers, 2.0 is 2, as pandas writes it for gaps."""
    labels = [record.cells.get(column, "") for record in table.records]
    numbers = {label: whole_number(label) for label in set(labels) - {""}}
    if None in numbers.values():
        return labels
    return [label if label.isdecimal() or not label else str(numbers[label]) for label in labels]


def read_label_sets(table: Table) -> list[tuple[str, ...] | None]:
    """The `labels` column. An empty cell is unlabelled, and an empty list says that none applies.

    Outside lists, names are separated by the first of ; | and , that occurs in the column.
    """
    cells = [record.cells.get("labels", "") for record in table.records]
    plain = "".join(cell for cell in cells if not cell.startswith("["))
    separator = next((mark for mark in ";|" if mark in plain), ",")
    known: dict[str, tuple[str, ...] | None] = {"": None}
    for record, cell in zip(table.records, cells, strict=True):
        if cell not in known:
            known[cell] = _names(table, record, cell, separator)
    return [known[cell] for cell in cells]


def _names(table: Table, record: Record, cell: str, separator: str) -> tuple[str, ...]:
    items = parse_list(cell) if cell.startswith("[") else cell.split(separator)
    if not isinstance(items, list) or not all(type(item) in (str, int, float) for item in items):
        raise table.error(
            record, f'its labels are {cell[:80]!r}. Write them as dog;cat or ["dog", "cat"].'
        )
    names = [_class_name(plain_text(str(item))) for item in items]
    if any(name.count('"') % 2 for name in names):
        raise table.error(
            record,
            f"its labels, {cell[:80]!r}, have a quote without its partner, as when a spreadsheet "
            "spreads them over several cells. Use the published file, or leave them out with "
            "--column labels=",
        )
    if set(names) <= {"0", "1"} and len(set(names)) < len(names):
        raise table.error(
            record, f"its labels are {cell[:80]}. List the classes that apply, not a flag for each."
        )
    # Charades follows a name by its start and end.
    untimed = (timed[1] if (timed := _TIMED.fullmatch(name)) else name for name in names)
    return tuple(sorted(set(untimed) - {""}))


def _class_name(written: str) -> str:
    number = whole_number(written)
    return written if number is None or written.isdecimal() else str(number)


def read_targets(table: Table) -> list[float | None]:
    """The `target` column; None for an empty cell."""
    return [_target(table, record) for record in table.records]


def _target(table: Table, record: Record) -> float | None:
    if not (written := record.cells.get("target")):
        return None
    if THOUSANDS.fullmatch(written.lstrip("+-")):
        readings = f"{written.replace(',', '')} or {written.replace(',', '.')}"
        raise table.error(record, f"its target is {written}. Write it as {readings}.")
    if _NUMBER.fullmatch(written) and math.isfinite(number := float(written.replace(",", "."))):
        return number
    raise table.error(
        record,
        f"its target is {written[:80]!r}, which is no number. For classes, give "
        f"--column label={table.heading('target')}. To leave the column out, give --column target=",
    )


def check_single_labels(table: Table) -> None:
    """Refuses a `label` column whose cells are numbers to predict, or several labels each."""
    if "onelabel" in table.stated:
        return
    firsts = {record.cells["label"]: record for record in reversed(table.records)}
    labels = [label for label in sorted(firsts, key=lambda label: firsts[label].line) if label]
    parts = {label: {part.strip() for part in re.split("[,;|]", label)} for label in labels}
    counts = Counter(part for each in parts.values() for part in each)

    def is_several(label: str) -> bool:
        """`donkey, ass` is one name, unless its parts are names elsewhere."""
        each = parts[label] - {""}
        is_mixed = any(part in firsts for part in each) or all(counts[part] > 1 for part in each)
        is_timed = any(map(_TIMED.fullmatch, each))
        return (len(each) > 1 and is_mixed) or is_timed or as_list(label) is not None

    fractions = [label for label in labels if whole_number(label) is None]
    if fractions and all(map(_NUMBER.fullmatch, labels)):
        example, meaning, column = fractions[0], "a number to predict by regression", "target"
    elif example := next(filter(is_several, labels), ""):
        meaning, column = "several labels", "labels"
    else:
        return
    heading = table.heading("label")
    raise table.error(
        firsts[example],
        f"its label, {example[:80]!r}, looks like {meaning}. Give --column {column}={heading}, "
        f"or --column one_label={heading} if each cell is one class.",
    )


def check_open_answers(table: Table) -> None:
    """Refuses answers that point into choices under a heading which is not known."""
    answers = read_labels(table, "answer")
    if not any(answers) or "choices" in table.stated:
        return
    way_out = "If they are open answers, give --column choices="
    unused = set(table.unused())
    others = {title: values for title, values in table.others().items() if title in unused}
    for heading, values in others.items():
        if all(map(_is_among, answers, values)):
            raise UsageError(
                f"{table.path}: the answers look like choices among those in {heading}. Name "
                f"that column with --column choices={heading}. {way_out}"
            )
    stems = Counter(_NUMBERING.sub("", title) for title in others)
    series = [title for title in others if stems[_NUMBERING.sub("", title)] > 1]
    rows = zip(answers, *(others[title] for title in series), strict=True)
    if series and all(len(answer) < 2 or _is_among(answer, rest) for answer, *rest in rows):
        raise UsageError(
            f"{table.path}: the answers look like positions among {some(series)}. Name those as "
            f"the choices, with --column a0={series[0]} --column a1={series[1]} and so on. "
            + way_out
        )


def _is_among(answer: str, value: object) -> bool:
    if isinstance(value, str):
        value = parse_list(value) if value.startswith(("[", "{")) else re.split(r"[|;\n]", value)
    if not isinstance(value, list | dict) or len(value) < 2:
        return False
    is_position = whole_number(answer) in range(-1, len(value) + 1) or _LETTER.fullmatch(answer)
    texts = [text for item in value if (text := str(item).strip())]
    are_distinct = len(set(texts)) == len(texts)  # unlike the answers of several annotators
    return not answer or bool(is_position) or (are_distinct and answer in texts)


def check_blanks(table: Table) -> None:
    """Refuses questions that are templates, beside a column of what fills them."""
    found = [] if "values" in table.stated else [blanks(r.cells["question"]) for r in table.records]
    rows = [row for row, each in enumerate(found) if each]
    for heading, values in table.others().items() if rows else ():
        if all(len(as_list(values[row]) or ()) == len(found[row]) for row in rows):
            raise table.error(
                table.records[rows[0]],
                f"its question leaves {found[rows[0]][0]} open. Fill it in with --column "
                f"values={heading}, or keep it as written with --column values=",
            )
