"""The `reelcache` command. Each module adds its commands and imports its work only when run."""

import io
import signal
import sys

import typer

from reelcache.features.common.errors import Error
from reelcache.features.common.progress import notify
from reelcache.pipelines.cli import exchange, extraction, pages, stores, studies, training

app = typer.Typer(
    help="Extract video features once into a zarr store, then train MCR and CF-PACR on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (extraction, training, studies, exchange, pages, stores):
    app.add_typer(module.app)


def main() -> None:
    # Docker and SLURM stop a job with SIGTERM; it keeps finished work just as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may lack "×" and "→"
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="reelcache")
    except Error as error:
        notify(f"Error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        notify(f"Error: {error}")
        sys.exit(1)
