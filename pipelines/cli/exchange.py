"""Commands that trade with other people's code: score, import, export and tune-text."""

from pathlib import Path
from typing import Annotated

import typer

from reelcache.pipelines.cli.output import Json, print_json, print_table, say

app = typer.Typer()

Source = Annotated[
    Path, typer.Argument(help="A NExT-QA, Causal-VidQA or PACS folder, or a CSV of questions.")
]


@app.command()
def score(
    source: Source,
    predictions: Annotated[Path, typer.Argument(help="A file in the dataset's official format.")],
    split: Annotated[
        str | None, typer.Option(help="By default val, or the one split that the file answers.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A file of PACS's test labels.")] = None,
    json: Json = False,
) -> None:
    """Score a prediction file against the dataset's labels."""
    from reelcache.pipelines.scoring import score

    result = score(source, predictions, split=split, labels=labels)
    if json:
        print_json(result)
        return
    low, high = result["interval"]
    say(
        f"Accuracy {result['accuracy']:.2f}% on {result['count']:,} {result['split']} questions "
        f"(95% interval {low:.2f} to {high:.2f})"
    )
    if result["groups"]:
        print_table(
            ["group", "accuracy", "count"],
            [
                (group, f"{accuracy:.2f}", f"{result['counts'][group]:,}")
                for group, accuracy in result["groups"].items()
            ],
        )
