"""Every command, in the order of the help."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from reelcache import __version__
from reelcache.pipelines.cli import (
    browsing,
    exchange,
    extraction,
    predicting,
    stores,
    training,
)


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for command in self.commands.values():
            command.short_help = command.help  # which would else be cut off after a line
        super().format_commands(ctx, formatter)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """`--store STORE` also serves the commands whose first argument is the store."""
        name, command, words = super().resolve_command(ctx, args)
        if command and command.params[0].opts == ["store"]:
            for at, word in enumerate(words):
                if word.startswith("--store="):
                    return name, command, [word.partition("=")[2], *words[:at], *words[at + 1 :]]
                if word == "--store" and words[at + 1 :]:
                    return name, command, [words[at + 1], *words[:at], *words[at + 2 :]]
        return name, command, words


app = typer.Typer(
    cls=_Commands,
    help="Extract video features once into a zarr store, then search them and train on them.",
    epilog="`reelcache COMMAND --help` lists a command's options, and `reelcache settings` what "
    "can be given to --set. `reelcache demo` tries it all.",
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
