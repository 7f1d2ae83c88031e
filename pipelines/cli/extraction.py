"""Commands that run extractors: demo, extract and fetch-weights."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from reelcache.pipelines.cli.output import (
    Assignments,
    Gpus,
    Json,
    Names,
    Scheduler,
    StoreOption,
    print_failures,
    print_json,
    print_table,
    say,
    split_names,
)

app = typer.Typer()

_RECIPES = "light, modern, mcr, pacs, hcrn, or a YAML file."
Recipe = Annotated[str, typer.Option(metavar="NAME|FILE", help=_RECIPES)]
Stages = Annotated[
    Names, typer.Option(metavar="A,B", help="Only these stages, and those that they read.")
]
SourceName = Annotated[
    str | None,
    typer.Option(
        "--source",
        metavar="NAME",
        help="The source's name, which says which one this replaces. By default, its path.",
    ),
]
Header = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="The columns of a list without a header, as video,label."),
]
Split = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The split of all rows, or what a split column's cells mean, as 1=train,2=test.",
    ),
]
_COUNTS = ["computed", "cached", "absent", "failed"]


@app.command()
def demo(
    folder: Annotated[
        Path, typer.Argument(help="The folder for its videos, store and runs.")
    ] = Path("reelcache-demo"),
    samples: Annotated[
        bool, typer.Option("--samples", help="Only write the videos that the tutorial uses.")
    ] = False,
    json: Json = False,
) -> None:
    """Generate small videos, extract them, and train both methods beside their baselines."""
    from reelcache.pipelines.demo import demo

    result = demo(folder, samples=samples)
    if json:
        return print_json(result)
    if samples:
        return say(f"The folder {folder} now has {len(result['videos'])} generated videos.")
    rows = [
        (
            *(run["task"], run["model"]),
            *(f"{run[figure]:.1f}" for figure in ("accuracy", "probe", "chance")),
            run["count"],
        )
        for run in result["runs"]
    ]
    print_table(["task", "model", "accuracy %", "probe %", "chance %", "questions"], rows)
    say(f"\nExtracted {result['computed']:,} rows; {result['cached']:,} were cached.")
    say(result["note"])
    say(f"Open {result['page']} to see the features, and each run's report.html.")
    return None


@app.command()
def extract(
    store: StoreOption,
    source: Annotated[
        Path | None,
        typer.Argument(
            help="A table, a media folder or a published dataset. By default, the dataset's own."
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help=f"{_RECIPES} By default the dataset's, or light."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", "--dataset", help="The dataset's name. By default, the source's."),
    ] = None,
    source_name: SourceName = None,
    videos: Annotated[
        Path | None, typer.Option(help="The folder of videos. By default, the table's own folder.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="Labels for PACS's test questions.")] = None,
    column: Annotated[
        Names,
        typer.Option(
            metavar="OURS=THEIRS", help="Read a column under another heading, as video=clip."
        ),
    ] = None,
    header: Header = None,
    split: Split = None,
    stages: Stages = None,
    assignments: Assignments = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be computed and why. Stores nothing.")
    ] = False,
    add: Annotated[
        bool, typer.Option("--add", help="Keep this source beside the dataset's other ones.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the dataset's source or settings with these.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop the files that are gone from the folder.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do share I of N, as one job of an array.")
    ] = None,
    gpus: Gpus = None,
    scheduler: Scheduler = None,
    decoders: Annotated[
        int | None, typer.Option(min=1, help="How many processes decode for each worker.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a recipe over videos and questions, computing only what the store lacks."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.extraction.command import extract_features

    result = extract_features(
        source,
        store,
        recipe=recipe,
        name=name,
        source_name=source_name,
        videos=videos,
        labels=labels,
        columns=parse_assignments(column or (), "--column"),
        header=header,
        split=split,
        stages=split_names(stages) or None,
        settings=parse_assignments(assignments or ()),
        dry_run=dry_run,
        add=add,
        replace=replace,
        prune=prune,
        shard=shard,
        gpus=gpus,
        scheduler=scheduler,
        decoders=decoders,
    )
    if json:
        print_json(result)
    elif dry_run:
        _print_dry_run(result)
    else:
        _print_extraction(result)
    raise typer.Exit(1 if result["failures"] and not dry_run else 0)


def _counts(stage: dict[str, Any]) -> list[str]:
    return [f"{stage[count]:,}" for count in _COUNTS]


def _print_dry_run(result: dict[str, Any]) -> None:
    rows = [
        (name, *_counts(stage), decimal(stage["bytes"]), stage["why"])
        for name, stage in result["stages"].items()
    ]
    print_table(["stage", "to compute", "cached", "absent", "no file", "about", "why"], rows)
    print_failures(result["failures"])


def _print_extraction(result: dict[str, Any]) -> None:
    print_table(["stage", *_COUNTS], [(n, *_counts(s)) for n, s in result["stages"].items()])
    print_failures(result["failures"])
    if result["random_weights"]:
        say(f"RANDOM WEIGHTS, for benchmarks only: {', '.join(result['random_weights'])}.")
    if result["pace"]:
        seconds = result["seconds"]
        say(
            f"The {result['pace']} set the pace: {seconds['models']:.1f} s in the models, "
            f"{seconds['decoding']:.1f} s waiting for decoding."
        )
    say(f"Dataset: {result['dataset']}")


@app.command()
def fetch_weights(
    recipe: Recipe = "light",
    stages: Stages = None,
    assignments: Assignments = None,
    json: Json = False,
) -> None:
    """Download a recipe's weights into the cache, for machines without a network."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.extraction.command import fetch_weights

    settings = parse_assignments(assignments or ())
    result = fetch_weights(recipe, stages=split_names(stages) or None, settings=settings)
    if json:
        print_json(result)
    else:
        say(f"Ready without a network: {', '.join(result['stages'])}.")
