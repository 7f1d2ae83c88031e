"""The options and printing that every command shares."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from reelcache.features.common.progress import printable

_FAILURES_SHOWN = 50

Names = list[str] | None
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
StoreOption = Annotated[
    str, typer.Option("--store", help="The store: a folder, or s3://bucket/prefix.")
]
StoreArgument = Annotated[str, typer.Argument(help="The store: a folder, or s3://bucket/prefix.")]
DatasetOption = Annotated[str, typer.Option("--dataset", help="The dataset's name in the store.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a setting; `reelcache settings` lists them."
    ),
]
Gpus = Annotated[
    str | None,
    typer.Option("--gpus", metavar="0,1|none", help="The GPUs to use. By default, all of them."),
]
Scheduler = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Run on this dask scheduler's workers."),
]


def print_json(result: Any) -> None:
    print(json.dumps(result, allow_nan=False))


def say(line: str) -> None:
    print(printable(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines
    console.print(table)


def print_failures(failures: Sequence[Mapping[str, str]]) -> None:
    for failure in failures[:_FAILURES_SHOWN]:
        say(f"failed: {failure['id']}: {failure['reason']}")
    if len(failures) > _FAILURES_SHOWN:
        say(f"{len(failures) - _FAILURES_SHOWN:,} more failed; --json lists them all.")


def split_names(options: Names) -> list[str]:
    """The names in an option that may be repeated, or separated by commas."""
    return [name.strip() for option in options or () for name in option.split(",") if name.strip()]
