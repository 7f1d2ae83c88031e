"""The commands sweep and debias."""

from pathlib import Path
from typing import Annotated

import typer

from reelcache.pipelines.cli.output import (
    Assignments,
    Gpus,
    Json,
    Scheduler,
    StoreOption,
    print_failures,
    print_json,
    print_table,
    say,
)
from reelcache.pipelines.cli.training import print_figures

app = typer.Typer()


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(help="A YAML file of models, settings and seeds.")],
    store: StoreOption,
    out: Annotated[Path, typer.Option(help="A folder for runs and tables. A rerun resumes it.")],
    dataset: Annotated[str | None, typer.Option(help="In place of the file's dataset.")] = None,
    assignments: Assignments = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="In place of the file's seeds.")] = None,
    gpus: Gpus = None,
    scheduler: Scheduler = None,
    json: Json = False,
) -> None:
    """Train a grid of models, settings and seeds over the GPUs, and tabulate it."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.sweep.command import sweep
    from reelcache.pipelines.sweep.table import protocol_lines, table_cells

    result = sweep(
        file,
        store,
        out,
        dataset=dataset,
        settings=parse_assignments(assignments or []),
        seeds=seeds,
        gpus=gpus,
        scheduler=scheduler,
    )
    if json:
        print_json(result)
    else:
        print_table(*table_cells(result))
        for line in protocol_lines(result):
            say(line)
        print_failures(result["failures"])
        say(f"The table is in {result['markdown']} and {result['csv']}.")
    if result["failures"]:
        raise typer.Exit(1)


@app.command()
def debias(
    source: Annotated[Path, typer.Argument(help="A PACS folder, or a CSV of pairs of objects.")],
    visual: Annotated[list[Path], typer.Option(help="The visual model's logits. May be repeated.")],
    audiovisual: Annotated[list[Path], typer.Option(help="The audiovisual model's, likewise.")],
    out: Annotated[Path | None, typer.Option(help="A new folder for the predictions.")] = None,
    split: Annotated[str, typer.Option(help="The split to report.")] = "val",
    fit_split: Annotated[
        str | None,
        typer.Option(help="Fits d and τ. By default val, or half of it if it is reported."),
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A file of PACS's test labels.")] = None,
    assignments: Assignments = None,
    json: Json = False,
) -> None:
    """Apply CF-PACR to the saved scores of a visual and an audiovisual model."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.debias import debias

    result = debias(
        source,
        visual,
        audiovisual,
        out=out,
        split=split,
        fit_split=fit_split,
        labels=labels,
        settings=parse_assignments(assignments or []),
    )
    print_figures(result, json)
