"""Commands that trade with other people's code: score, import, export and tune-text."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reelcache.pipelines.cli.extraction import Header, SourceName, Split
from reelcache.pipelines.cli.output import (
    Assignments,
    DatasetOption,
    Json,
    StoreArgument,
    StoreOption,
    print_failures,
    print_json,
    print_table,
    say,
)

app = typer.Typer()

Source = Annotated[Path, typer.Argument(help="A table, or a published dataset's folder.")]
Labels = Annotated[Path | None, typer.Option("--labels", help="A file of PACS's test labels.")]
Videos = Annotated[
    Path | None,
    typer.Option("--videos", help="The videos' folder. Their bytes split a table without splits."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=THEIRS",
        help="Read a column under another heading, as video=clip.",
    ),
]
Out = Annotated[Path, typer.Option("--out", help="A new or empty folder.")]


@app.command()
def score(
    source: Source,
    predictions: Annotated[
        Path,
        typer.Argument(
            help="A file that `predict` wrote, or one in the dataset's official format."
        ),
    ],
    split: Annotated[
        str | None,
        typer.Option(
            help="The split to score. By default val, or the only one that the file answers. If "
            "the source names no splits, all that the file answers."
        ),
    ] = None,
    labels: Labels = None,
    videos: Videos = None,
    column: Columns = None,
    header: Header = None,
    json: Json = False,
) -> None:
    """Score a prediction file against the dataset's labels."""
    from reelcache.pipelines.scoring import score

    result = score(
        source,
        predictions,
        split=split,
        labels=labels,
        videos=videos,
        columns=_columns(column),
        header=header or (),
    )
    if json:
        print_json(result)
    else:
        _print_score(result, result["split"])


def _columns(words: list[str] | None) -> dict[str, str]:
    from reelcache.features.common.settings import parse_assignments

    return parse_assignments(words or [], "--column")


def _print_score(result: dict[str, Any], split: str) -> None:
    from reelcache.features.tasks import metric_of

    metric = metric_of(result)
    say(
        f"{metric.heading} {metric.text(result[metric.name])}{metric.unit} on {result['count']:,} "
        f"{split} questions (95% interval {' to '.join(map(metric.text, result['interval']))})"
    )
    for title, key, counts in (("group", "groups", "counts"), ("class", "classes", "class_counts")):
        if shares := result.get(key):
            rows = [(n, metric.text(x), f"{result[counts][n]:,}") for n, x in shares.items()]
            print_table([title, metric.title, "count"], rows)


@app.command("import")
def import_(
    source: Source,
    store: StoreOption,
    name: Annotated[
        str, typer.Option("--name", "--dataset", help="The dataset's name in the store.")
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files of features or subtitles, their folders, or a table of captions. By "
            "default, the .srt and .vtt files beside the videos."
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="Which subtitles to take: en means film.en.srt.")
    ] = None,
    tokenizer: Annotated[
        str, typer.Option(help="The tokenizer behind NExT-QA's text features, or none.")
    ] = "google-bert/bert-base-uncased",
    labels: Labels = None,
    column: Columns = None,
    header: Header = None,
    split: Split = None,
    videos: Videos = None,
    source_name: SourceName = None,
    add: Annotated[bool, typer.Option("--add", help="Keep the dataset's other sources.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the dataset's source or features.")
    ] = False,
    json: Json = False,
) -> None:
    """Bring published feature files, captions or subtitles into a store."""
    from reelcache.pipelines.exchange import import_features

    result = import_features(
        source,
        files or [],
        store,
        name,
        language=language,
        tokenizer=tokenizer,
        labels=labels,
        columns=_columns(column),
        header=header,
        split=split,
        videos=videos,
        source_name=source_name,
        add=add,
        replace=replace,
    )
    if json:
        print_json(result)
    else:
        stages = result["stages"]
        print_table(
            ["stage", *next(iter(stages.values()))],
            [(stage, *(f"{n:,}" for n in counts.values())) for stage, counts in stages.items()],
        )
        print_failures(result["failures"])
    if result["failures"]:
        raise typer.Exit(1)


@app.command()
def export(
    store: StoreArgument,
    dataset: DatasetOption,
    layout: Annotated[
        str,
        typer.Option(
            help="nextqa, hcrn, causal-vidqa, zarr or npy; or csv for transcripts and captions."
        ),
    ],
    out: Out,
    json: Json = False,
) -> None:
    """Write a dataset for the papers' own code or as plain arrays, or its words as a table."""
    from reelcache.pipelines.exchange import export_features

    result = export_features(store, dataset, layout, out)
    if json:
        print_json(result)
    else:
        for file in result["files"]:
            say(file)


@app.command("tune-text")
def tune_text(
    source: Source,
    out: Out,
    model: Annotated[
        str, typer.Option(help="A Hugging Face name or a local folder.")
    ] = "google-bert/bert-base-uncased",
    split: Annotated[str, typer.Option(help="The questions to learn from.")] = "train",
    videos: Videos = None,
    column: Columns = None,
    assignments: Assignments = None,
    json: Json = False,
) -> None:
    """Fine-tune a text encoder on a dataset's questions, for use as the text stage's weights."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.tuning import tune_text

    settings = parse_assignments(assignments or [])
    result = tune_text(
        source,
        out,
        model=model,
        split=split,
        videos=videos,
        columns=_columns(column),
        settings=settings,
    )
    if json:
        print_json(result)
        return
    say(f"Tuned on {result['tuned_on']['count']:,} {split} questions.")
    if result["val"]:
        _print_score(result["val"], "val")
    say(f"Extract with it: --set text.weights={out}")
