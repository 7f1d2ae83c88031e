"""A sweep file, expanded into the rows of its table."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.settings import Settings, read_yaml

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("papers/*.yaml"))}
_MOST_ROWS = 5000  # the paper's whole grid over α, β and γ has 1,331


class SweepEntry(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    model: str
    """The model, as `train` takes it."""
    name: str | None = None
    """The row's name; by default the model."""
    dataset: str | None = None
    """This row's dataset, in place of the file's."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Settings for this row."""
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    """Lists of values for settings, which give one row for each combination."""
    baseline: str | None = None
    """The name of another row, over which the paired gain is given."""
    paper: float | str | None = None
    """A published figure, for a column of its own."""
    stands_in_for: str | None = None
    """The published model whose place this row takes; the table then marks it as a stand-in."""


class SweepFile(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    title: str | None = None
    """The table's title; by default the file's name."""
    note: str = ""
    """A text to show under the table."""
    dataset: str | None = None
    """The dataset, unless `--dataset` or a row names another."""
    seeds: PositiveInt | list[NonNegativeInt] = 1
    """How many seeds to train, or a list of them."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Settings for every row."""
    groups: list[str] = Field(default_factory=list)
    """Question types whose accuracies get columns of their own."""
    rows: list[dict[str, Any]] = Field(min_length=1)
    """The rows of the table."""


@dataclass(frozen=True)
class Trial:
    name: str
    model: str
    dataset: str
    settings: dict[str, Any]
    baseline: str | None
    paper: float | str | None
    stands_in_for: str | None  # the paper's model, where this one only takes its place
    grid: int | None  # equal for the combinations of one grid
    folder: str  # rows with the same one share their runs


def folder_name(name: str, identity: object, digits: int = 6) -> str:
    """Readable, and distinct for each identity."""
    words = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", name.lower()))
    return f"{words[:60] or 'row'}-{digest_json(identity)[:digits]}"


@dataclass(frozen=True)
class Sweep:
    file: Path
    title: str
    note: str
    seeds: list[int]
    groups: list[str]
    rows: list[Trial]
    caveats: tuple[str, ...] = ()  # why its figures do not compare with the paper's


def read_sweep(
    name_or_file: str | Path,
    dataset: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    seeds: int | None = None,
) -> Sweep:
    """Settings come from the file, then the row, then `overrides`, then the row's grid."""
    path = BUILT_IN.get(str(name_or_file)) or Path(name_or_file)
    if not (path.suffix or path.exists()):
        raise unknown("sweep", str(path), BUILT_IN)
    counted = {} if seeds is None else {"seeds": seeds}
    document = SweepFile.parse(read_yaml(path) | counted, str(path))
    rows: list[Trial] = []
    for number, values in enumerate(document.rows, 1):
        owner = f"{path}, row {number}:"
        entry = SweepEntry.parse(values, owner)
        named = entry.dataset or dataset or document.dataset
        if named is None:
            raise UsageError(f"{owner} no dataset is named. Give --dataset.")
        if empty := [key for key, options in entry.grid.items() if not options]:
            raise UsageError(f"{owner} the grid has no value for {empty[0]}.")
        settings = {**document.settings, **entry.settings, **(overrides or {})}
        if "seed" in settings or "seed" in entry.grid:
            raise UsageError(f"{owner} a sweep takes `seeds`, a count or a list, and not `seed`.")
        for combination in itertools.product(*entry.grid.values()):
            chosen = dict(zip(entry.grid, combination, strict=True))
            words = [entry.name or entry.model, *(f"{k}={value}" for k, value in chosen.items())]
            name, grid = " ".join(words), number if entry.grid else None
            rows.append(
                Trial(
                    name,
                    entry.model,
                    named,
                    settings | chosen,
                    entry.baseline,
                    entry.paper,
                    entry.stands_in_for,
                    grid,
                    folder_name(name, name),
                )
            )
            if len(rows) > _MOST_ROWS:
                raise UsageError(f"{path} has over {_MOST_ROWS:,} rows. Make its grids smaller.")
    names = Counter(row.name for row in rows)
    for row in rows:
        if names[row.name] > 1:
            raise UsageError(f"{path} has two rows named {row.name!r}. Give each its own `name`.")
        if row.baseline is not None and row.baseline not in names:
            raise unknown(f"baseline row in {path} named", row.baseline, names)
    listed = range(document.seeds) if isinstance(document.seeds, int) else document.seeds
    if not listed:
        raise UsageError(f"{path} lists no seeds.")
    title = document.title or path.stem
    return Sweep(path, title, document.note, sorted(set(listed)), document.groups, rows)
