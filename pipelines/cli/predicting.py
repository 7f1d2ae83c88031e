"""The commands ask and predict."""

from pathlib import Path
from typing import Annotated

import typer

from reelcache.pipelines.cli.exchange import Columns
from reelcache.pipelines.cli.extraction import Header
from reelcache.pipelines.cli.output import (
    Assignments,
    Gpus,
    Json,
    Names,
    print_failures,
    print_json,
    print_table,
    say,
    split_names,
)

app = typer.Typer()

_MOST_CHOICES = 20  # that are printed

RunArgument = Annotated[str, typer.Argument(help="A folder that `train` made, or zero-shot.")]
Code = Annotated[
    list[Path] | None, typer.Option(help="A Python file that the run names, and that you trust.")
]


@app.command()
def ask(
    run: RunArgument,
    video: Annotated[Path, typer.Argument(help="A video, a sound, or a folder of frames.")],
    video2: Annotated[Path | None, typer.Argument(help="The second object of a pair.")] = None,
    question: Annotated[str, typer.Option(help="What to ask.")] = "",
    choice: Annotated[Names, typer.Option(help="A candidate answer. Give two or more.")] = None,
    box: Annotated[
        str | None,
        typer.Option(metavar="X0,Y0,X1,Y1", help="The object, as fractions of the frame."),
    ] = None,
    box2: Annotated[str | None, typer.Option(help="The same for the second video.")] = None,
    vlm: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="For zero-shot: a vision-language model to ask."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also draw the answer, as HTML.")] = None,
    assignments: Assignments = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Answer a question on new videos, with a run or without training."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.asking import ask

    result = ask(
        run,
        video,
        video2,
        question=question,
        choices=choice or (),
        box=box,
        box2=box2,
        vlm=vlm,
        out=out,
        settings=parse_assignments(assignments or ()),
        code=code or (),
    )
    if json:
        print_json(result)
        return
    if "choices" in result:
        rows = list(zip(result["choices"], result["probabilities"], result["scores"], strict=True))
        if len(rows) > _MOST_CHOICES:
            rows = sorted(rows, key=lambda row: -row[2])[:_MOST_CHOICES]
        cells = [(name, f"{share:.3f}", f"{score:.3f}") for name, share, score in rows]
        print_table(["choice", "probability", "score"], cells)
    answer = result["answer"]
    say(f"Answer: {', '.join(answer) or 'no label' if isinstance(answer, list) else answer}")
    for warning in result["warnings"]:
        say(f"WARNING: {warning}")
    if out:
        say(f"Wrote {out}.")


@app.command()
def predict(
    run: RunArgument,
    source: Annotated[Path, typer.Argument(help="A folder of videos, or a table of new items.")],
    out: Annotated[Path, typer.Option(help="The file to write: .csv, .json or .jsonl.")],
    classes: Annotated[
        Names,
        typer.Option(
            metavar="A,B", help="The classes for zero-shot. By default, the source's labels."
        ),
    ] = None,
    window: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Answer for each stretch this long.")
    ] = None,
    hop: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The step between windows. By default, --window."),
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Join neighbouring windows that have one answer.")
    ] = False,
    page: Annotated[Path | None, typer.Option(help="Also draw the timeline, as HTML.")] = None,
    store: Annotated[
        str | None,
        typer.Option(help="A store to cache the rows in. By default, one in the cache folder."),
    ] = None,
    videos: Annotated[Path | None, typer.Option(help="Where a table's videos lie.")] = None,
    column: Columns = None,
    header: Header = None,
    captions: Annotated[
        list[Path] | None,
        typer.Option(
            help="For a run on imported words: a table of captions, or subtitles' file or folder."
        ),
    ] = None,
    assignments: Assignments = None,
    code: Code = None,
    gpus: Gpus = None,
    json: Json = False,
) -> None:
    """Apply a run, or zero-shot, to new items, and write its answers with their probabilities."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.predicting import predict

    result = predict(
        run,
        source,
        out,
        classes=split_names(classes),
        window=window,
        hop=hop,
        events=events,
        page=page,
        store=store,
        videos=videos,
        columns=parse_assignments(column or (), "--column"),
        header=header,
        captions=captions,
        settings=parse_assignments(assignments or ()),
        code=code or (),
        gpus=gpus,
    )
    if json:
        print_json(result)
    else:
        for stage, counts in result["stages"].items():
            say(f"{stage}: {counts['computed']:,} computed, {counts['cached']:,} cached")
        print_failures(result["failures"])
        for warning in result["warnings"]:
            say(f"WARNING: {warning}")
        if result["out"]:
            written = "events" if events else "predictions"
            say(f"Wrote {len(result[written]):,} {written} to {result['out']}.")
        if result.get("page"):
            say(f"Wrote {result['page']}.")
    if result["failures"]:
        raise typer.Exit(1)
