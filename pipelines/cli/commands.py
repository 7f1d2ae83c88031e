"""Every command, in the order of the help."""

from typing import Annotated

import typer

from reelcache import __version__
from reelcache.pipelines.cli import (
    browsing,
    exchange,
    extraction,
    predicting,
    stores,
    training,
)

app = typer.Typer(
    help="Extract video features once into a zarr store, then search them and train on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (extraction, training, predicting, browsing, exchange, stores):
    app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"reelcache {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
