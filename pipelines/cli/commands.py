"""Every command, in the order of the help."""

import typer

from reelcache.pipelines.cli import (
    browsing,
    exchange,
    extraction,
    predicting,
    stores,
    training,
)

app = typer.Typer(
    help="Extract video features once into a zarr store, then train MCR and CF-PACR on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (extraction, training, predicting, browsing, exchange, stores):
    app.add_typer(module.app)
