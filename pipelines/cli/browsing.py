"""Commands that look things up: search, show, report and settings."""

from pathlib import Path
from typing import Annotated

import typer

from reelcache.features.common.progress import clock
from reelcache.pipelines.cli.output import (
    Assignments,
    DatasetOption,
    Json,
    StoreArgument,
    print_json,
    print_table,
    say,
)
from reelcache.pipelines.cli.predicting import Code

app = typer.Typer()

Videos = Annotated[Path | None, typer.Option(help="The folder of videos, if it moved.")]


@app.command()
def search(
    store: StoreArgument,
    dataset: DatasetOption,
    text: Annotated[str | None, typer.Option(help="What to find, in words.")] = None,
    like: Annotated[
        str | None,
        typer.Option(metavar="ID_OR_FILE", help="An example to match. It may end in #t=START,END."),
    ] = None,
    said: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Words to find in transcripts and captions.")
    ] = None,
    moments: Annotated[
        bool, typer.Option("--moments", help="Give stretches, of which a file may have several.")
    ] = False,
    stage: Annotated[
        str | None, typer.Option(help="The features to compare. By default, the first that fit.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many matches to give.")] = 10,
    out: Annotated[Path | None, typer.Option(help="Also draw the matches, as HTML.")] = None,
    videos: Videos = None,
    assignments: Assignments = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Find the videos, and the moments in them, that fit a text, an example or spoken words."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.search import search

    result = search(
        store,
        dataset,
        text=text,
        like=like,
        said=said,
        moments=moments,
        stage=stage,
        top=top,
        out=out,
        videos=videos,
        settings=parse_assignments(assignments or ()),
        code=code or (),
    )
    if json:
        print_json(result)
        return
    times = {"start": "start", "end": "end"} if moments else {"time": "best moment"}
    rows = [
        (
            match["id"],
            match.get("text") or f"{match['score']:.3f}",
            *("" if match[key] is None else clock(match[key]) for key in times),
        )
        for match in result["matches"]
    ]
    if said and not rows:
        say(
            f'No line has "{said}". Only whole words count, so try their other forms too, such as '
            "plurals, or digits for numbers."
        )
    else:
        print_table(["id", f"{result['stage']}{'' if said else ' cosine'}", *times.values()], rows)
    if out:
        say(f"Wrote {out}.")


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
    out: Annotated[
        Path | None, typer.Option(help="The page. By default, report.html in the run.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a run's report again, for example with a baseline beside it."""
    from reelcache.pipelines import pages

    result = pages.report(run, baseline=baseline, store=store, videos=videos, out=out)
    if json:
        print_json(result)
    else:
        say(f"Wrote {', '.join(result['pages'])}.")


@app.command()
def settings(
    name: Annotated[
        str | None,
        typer.Argument(help="A stage, a model or a recipe, such as audio, mcr+hga or modern."),
    ] = None,
    json: Json = False,
) -> None:
    """List what --set can change for a stage or a model, and what a recipe runs."""
    from reelcache.pipelines import reference

    result = reference.settings(name)
    if json:
        print_json(result)
    elif name is None:
        names: dict[str, list[str]] = {}
        for section in result["sections"]:
            names.setdefault(section["group"], []).extend(section["names"])
        for group, known in names.items():
            say(f"{group.capitalize()}: {', '.join(dict.fromkeys(known))}")
        say("\nName one to see its settings, as in `reelcache settings appearance`.")
    else:
        for section in result["sections"]:
            say(f"{section['title']}. {section['about']}\n".replace("`", ""))
            for table in section["tables"]:
                rows = [[cell.replace("`", "") for cell in row] for row in table["rows"]]
                print_table(table["header"], rows)
                say("")
