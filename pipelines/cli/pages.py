"""The commands show and report."""

from pathlib import Path
from typing import Annotated

import typer

from reelcache.pipelines.cli.output import DatasetOption, Json, StoreArgument, print_json, say

app = typer.Typer()

Videos = Annotated[Path | None, typer.Option(help="The folder of videos, if it moved.")]


@app.command()
def show(
    store: StoreArgument,
    dataset: DatasetOption,
    out: Annotated[Path, typer.Option(help="The page to write, such as page.html.")],
    ids: Annotated[
        list[str] | None, typer.Option("--id", help="A video to show. Repeat it for more.")
    ] = None,
    count: Annotated[int, typer.Option(help="How many videos to show, without --id.")] = 6,
    videos: Videos = None,
    json: Json = False,
) -> None:
    """Write a page of a dataset's coverage, frames, boxes, sound and questions."""
    from reelcache.pipelines import pages

    result = pages.show(store, dataset, out, ids=ids, count=count, videos=videos)
    if json:
        print_json(result)
    else:
        say(f"Wrote {result['page']}.")


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A folder that `train` made.")],
    baseline: Annotated[Path | None, typer.Option(help="Another run, to compare with.")] = None,
    store: Annotated[str | None, typer.Option(help="Where the store lies, if it moved.")] = None,
    videos: Videos = None,
    out: Annotated[Path | None, typer.Option(help="By default, report.html in the run.")] = None,
    json: Json = False,
) -> None:
    """Write a run's report again, as with a baseline beside it."""
    from reelcache.pipelines import pages

    result = pages.report(run, baseline=baseline, store=store, videos=videos, out=out)
    if json:
        print_json(result)
    else:
        say(f"Wrote {', '.join(result['pages'])}.")
