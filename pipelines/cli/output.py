"""The options and printing that every command shares."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from reelcache.features.progress import printable

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
StoreOption = Annotated[str, typer.Option("--store", help="A folder, or s3://bucket/prefix.")]
StoreArgument = Annotated[str, typer.Argument(help="A folder, or s3://bucket/prefix.")]
DatasetOption = Annotated[str, typer.Option("--dataset", help="The dataset's name in the store.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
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
