"""The `search` command."""

from typing import Annotated

import typer

from reelcache.pipelines.cli.output import (
    Assignments,
    DatasetOption,
    Json,
    StoreArgument,
    print_json,
    print_table,
)

app = typer.Typer()


@app.command()
def search(
    store: StoreArgument,
    dataset: DatasetOption,
    text: Annotated[str | None, typer.Option(help="What to find, in words.")] = None,
    like: Annotated[str | None, typer.Option(metavar="ID", help="An item to find more of.")] = None,
    stage: Annotated[
        str | None, typer.Option(help="The features to compare. By default, the first that fit.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many matches to give.")] = 10,
    assignments: Assignments = None,
    json: Json = False,
) -> None:
    """Find the videos, and the moments in them, that fit a text or are like another."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.search import search

    settings = parse_assignments(assignments or ())
    result = search(store, dataset, text=text, like=like, stage=stage, top=top, settings=settings)
    if json:
        return print_json(result)
    rows = [(m["id"], f"{m['score']:.3f}", _clock(m["time"])) for m in result["matches"]]
    return print_table(["id", f"{result['stage']} cosine", "best moment"], rows)


def _clock(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
