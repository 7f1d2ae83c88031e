"""Commands that train and evaluate: train, evaluate, compare, sweep, reproduce and debias."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from reelcache.features.common.progress import notify
from reelcache.pipelines.cli.output import (
    Assignments,
    DatasetOption,
    Gpus,
    Json,
    Names,
    Scheduler,
    StoreArgument,
    StoreOption,
    print_failures,
    print_json,
    print_table,
    say,
    split_names,
)

if TYPE_CHECKING:
    from reelcache.features.tasks.measures import Metric
    from reelcache.train.runs.folder import Result

app = typer.Typer()

_MOST_ROWS = 60  # the report and --json have them all
_MISTAKES = 5


@app.command()
def train(
    model: Annotated[
        str,
        typer.Argument(
            help="probe, or a backbone alone or behind a method: lm, hga, mcr+hga, "
            "late-fusion, cfpacr+late-fusion. Your own backbone is FILE.py:CLASS."
        ),
    ],
    store: StoreOption,
    dataset: DatasetOption,
    out: Annotated[Path, typer.Option(help="The run's folder. The same command resumes it.")],
    assignments: Assignments = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to train, each in a folder.")] = 1,
    folds: Annotated[
        int | None,
        typer.Option(help="Cross-validate, and report every labelled row once. 0 keeps one split."),
    ] = None,
    json: Json = False,
) -> None:
    """Train a model on stored features, and score it."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.training import train_model

    settings = parse_assignments(assignments or [])
    result = train_model(model, store, dataset, out, settings=settings, seeds=seeds, folds=folds)
    print_figures(result, json)
    if not json:
        say(f"Checkpoints, predictions and the report are in {out}.")


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="A folder that `train` made.")],
    split: Annotated[
        str | None,
        typer.Option(help="The split to score. By default, the one that the run reports."),
    ] = None,
    store: Annotated[str | None, typer.Option(help="Where the store lies, if it moved.")] = None,
    assignments: Assignments = None,
    code: Annotated[
        list[Path] | None, typer.Option(help="A trusted file with the run's own backbone.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the predictions.")] = None,
    json: Json = False,
) -> None:
    """Score a run's best checkpoint on a split."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.training import evaluate

    settings = parse_assignments(assignments or [])
    result = evaluate(run, split=split, store=store, settings=settings, code=code, out=out)
    print_figures(result, json)


def print_figures(result: Mapping[str, Any], json: bool) -> None:
    """With --json the warnings also reach the terminal, where no parser can skip them."""
    if not json:
        print_result(result)
        return
    print_json(result)
    for warning in result["warnings"]:
        notify(f"WARNING: {warning}")


def print_result(figures: Mapping[str, Any]) -> None:
    from reelcache.features.tasks import metric_of
    from reelcache.train.results import near_copies_line
    from reelcache.train.runs.folder import headline, title

    result, metric = cast("Result", figures), metric_of(figures)
    if (value := headline(result)) is None:
        say(f"{result['split']} has no labels to score by. --out DIR writes its predictions.")
    else:
        spread = f" ± {metric.text(result['deviation'] or 0)}" if "deviation" in result else ""
        name = "" if metric.name == "accuracy" else f"{metric.title} "
        unit = "items" if "classes" in result or name else "questions"
        rows = (
            f"{unit} in {result['folds']} folds"
            if "folds" in result
            else f"{result['split']} {unit}"
        )
        say(
            f"{title(result)}: {name}{metric.text(value)}{spread}{metric.unit} on "
            f"{result['count']:,} {rows}{_interval(result, metric)}"
        )
        if rivals := result.get("baselines"):
            beside = ", ".join(f"{n} {metric.text(x)}{metric.unit}" for n, x in rivals.items())
            say(f"Beside it: {beside}. {result['verdict']}")
        for heading, key in (("group", "groups"), ("class", "classes"), ("fold", "by_fold")):
            if 1 < len(parts := figures.get(key, {})) <= _MOST_ROWS:
                print_table(
                    [heading, metric.title], [(n, metric.text(x)) for n, x in parts.items()]
                )
        _print_run(result, "", metric)
        for run in result.get("runs", ()):
            opening = f"Seed {run['seed']}: {metric.text(headline(run) or 0)}{metric.unit}. "
            _print_run(run, opening, metric)
        if (line := near_copies_line(result)) and not any(
            warning.startswith(line[: line.index("features")]) for warning in result["warnings"]
        ):
            say(line)
        if mistakes := result.get("likely_wrong_labels"):
            say("The likeliest wrong labels; mistakes.csv in the run has all:")
            print_table(list(mistakes[0]), [list(m.values()) for m in mistakes[:_MISTAKES]])
    if "trained_on" in result:
        say(f"Trained on {result['trained_on']}.")
    say(f"Selected on {result['selected_on']}.")
    for warning in result["warnings"]:
        say(f"WARNING: {warning}")


def _print_run(run: "Result", opening: str, metric: "Metric") -> None:
    sentences = [f"Epoch {run['epoch']}."] if run.get("epoch", 1) > 1 else []
    if "balanced_accuracy" in run and run["balanced_accuracy"] != run["accuracy"]:
        sentences.append(f"Balanced accuracy {run['balanced_accuracy']:.2f}%.")
    for rival, lead in (
        ("zero-shot", run.get("over_zero_shot")),
        ("the probe", run.get("over_probe")),
    ):
        if lead:
            points = metric.signed(lead["points"]) + " points" * bool(metric.unit)
            sentences.append(f"Over {rival}: {points}{_interval(lead, metric)}.")
    if weights := run.get("blend"):
        sentences.append(
            f"The scores are {weights['alone']:g} times the network's plus {weights['probe']:g} "
            f"times a probe's; the network alone gives {run['alone']['accuracy']:.2f}%."
        )
    if unseen := run.get("unseen_answers"):
        sentences.append(
            f"{unseen:,} answers are none of the training answers, and count as wrong."
        )
    if "macro_accuracy" in run:
        sentences.append(
            f"Macro accuracy {run['macro_accuracy']:.2f}%, "
            f"any listed material {run['any_material_accuracy']:.2f}%."
        )
    if "backbone" in run and "tau" in run:
        backbone = "the blended backbone" if "blend" in run else "the backbone alone"
        sentences.append(
            f"τ = {run['tau']:g}; {backbone} gives {run['backbone']['accuracy']:.2f}%, so "
            f"the gain is {run['gain']['points']:+.2f} points{_interval(run['gain'], metric)}."
        )
    elif "tau" in run:
        sentences.append(
            f"τ = {run['tau']:g}; τ = 0 gives {run['without_cf']['accuracy']:.2f}%. That is the "
            "two branches fused: to see any gain, train the backbone alone."
        )
    if opening or sentences:
        say(opening + " ".join(sentences))


def _interval(figures: Mapping[str, Any], metric: "Metric") -> str:
    if "interval" not in figures:
        return ""
    return f" (95% interval {' to '.join(map(metric.text, figures['interval']))})"


@app.command()
def compare(
    store: StoreArgument,
    dataset: DatasetOption,
    stages: Annotated[
        Names,
        typer.Option(
            metavar="A,B,C", help="The stages to compare. By default, all of video or sound."
        ),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(help="How many folds. By default the dataset's own, or 5.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The chart. By default DATASET-stages.html.")
    ] = None,
    json: Json = False,
) -> None:
    """Find the encoder that suits a dataset: the probe on each stage, on the same folds."""
    from reelcache.pipelines.comparing import compare, table_cells

    page = out or Path(f"{dataset}-stages.html")
    result = compare(store, dataset, stages=split_names(stages) or None, folds=folds, out=page)
    if json:
        print_figures(result, json)
        return
    print_table(*table_cells(result))
    for line in (result["protocol"], result["verdict"], f"The chart is in {page}."):
        say(line)
    for warning in result["warnings"]:
        say(f"WARNING: {warning}")


@app.command()
def sweep(
    file: Annotated[
        str,
        typer.Argument(
            help="A YAML file of models, settings and seeds, or a paper's sweep such as mcr-table2."
        ),
    ],
    store: StoreOption,
    out: Annotated[Path, typer.Option(help="A folder for runs and tables. A rerun resumes it.")],
    dataset: Annotated[str | None, typer.Option(help="A dataset in place of the file's.")] = None,
    assignments: Assignments = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="How many seeds, in place of the file's.")
    ] = None,
    gpus: Gpus = None,
    scheduler: Scheduler = None,
    json: Json = False,
) -> None:
    """Train a grid of models, settings and seeds over the GPUs, and tabulate it."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.sweep.command import sweep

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
        _print_sweep(result)
    if result["failures"]:
        raise typer.Exit(1)


def _print_sweep(result: Mapping[str, Any]) -> None:
    from reelcache.pipelines.sweep.table import protocol_lines, table_cells

    print_table(*table_cells(result))
    for line in protocol_lines(result):
        say(line)
    print_failures(result["failures"])
    say(f"The table is in {result['markdown']} and {result['csv']}.")


@app.command()
def reproduce(
    paper: Annotated[str, typer.Argument(help="mcr or cf-pacr.")],
    source: Annotated[
        Path, typer.Argument(help="The folder of NExT-QA or Causal-VidQA for mcr, or of PACS.")
    ],
    store: StoreOption,
    out: Annotated[Path, typer.Option(help="A folder for runs and tables. A rerun resumes it.")],
    table: Annotated[
        Names,
        typer.Option(
            metavar="A,B",
            help="Only these tables, such as 2 or 1-qa. lambda, losses and loss-weights run only "
            "when named, or with all.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="In place of each table's seeds.")
    ] = None,
    items: Annotated[
        int | None, typer.Option(min=1, help="Only the first so many videos of each split.")
    ] = None,
    videos: Annotated[
        Path | None, typer.Option(help="The folder of videos, if they are not below SOURCE.")
    ] = None,
    assignments: Annotated[
        Names,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a setting: STAGE.KEY of a stage, tune.KEY of tuning, or KEY of every run.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Name what is missing, or say what would be done.")
    ] = False,
    ignore_disk: Annotated[
        bool, typer.Option("--ignore-disk", help="Start even if the disk seems too small.")
    ] = False,
    gpus: Gpus = None,
    scheduler: Scheduler = None,
    json: Json = False,
) -> None:
    """Go from a downloaded dataset to a paper's tables, beside the paper's figures."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.reproduction.command import reproduce

    result = reproduce(
        paper,
        source,
        store,
        out,
        tables=split_names(table),
        seeds=seeds,
        items=items,
        videos=videos,
        settings=parse_assignments(assignments or []),
        dry_run=dry_run,
        ignore_disk=ignore_disk,
        gpus=gpus,
        scheduler=scheduler,
    )
    if json:
        print_json(result)
    elif dry_run:
        say("Nothing is missing. Without --dry-run, the work starts.")
    elif result["tables"]:
        for each in result["tables"].values():
            say(f"\n{each['title']}")
            _print_sweep(each)
        say(f"\nAll tables are in {result['markdown']}.")
    else:
        print_failures(result["failures"])
        say(
            "Nothing was trained. Mend these and run the command again, or leave their questions "
            "out with --set skip_missing=true."
        )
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
        typer.Option(
            help="The split that fits d and τ. By default val, or half of it if it is reported."
        ),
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
