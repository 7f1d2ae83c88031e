"""The commands train and evaluate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from reelcache.features.common.progress import notify
from reelcache.pipelines.cli.output import (
    Assignments,
    DatasetOption,
    Json,
    StoreOption,
    print_json,
    print_table,
    say,
)

app = typer.Typer()

_MOST_ROWS = 60  # the report and --json have them all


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
    json: Json = False,
) -> None:
    """Train a model on stored features, and score it."""
    from reelcache.features.common.settings import parse_assignments
    from reelcache.pipelines.training import train_model

    settings = parse_assignments(assignments or [])
    result = train_model(model, store, dataset, out, settings=settings, seeds=seeds)
    print_figures(result, json)
    if not json:
        say(f"Checkpoints, predictions and the report are in {out}.")


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="A folder that `train` made.")],
    split: Annotated[
        str | None, typer.Option(help="By default the split that the run reports, usually val.")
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


def print_result(result: Mapping[str, Any]) -> None:
    if result["accuracy"] is None:
        say(f"{result['split']} has no labels to score by. --out DIR writes its predictions.")
    else:
        spread = f" ± {result['deviation']:.2f}" if "deviation" in result else ""
        unit = "items" if "classes" in result else "questions"
        say(
            f"{result['model']}: {result['accuracy']:.2f}{spread}% on {result['count']:,} "
            f"{result['split']} {unit}{_interval(result)}"
        )
        if rivals := result.get("baselines"):
            beside = ", ".join(f"{name} {value:.2f}%" for name, value in rivals.items())
            say(f"Beside it: {beside}. {result['verdict']}")
        for title, key in (("group", "groups"), ("class", "classes")):
            if 1 < len(rows := result.get(key, {})) <= _MOST_ROWS:
                print_table([title, "accuracy"], [(name, f"{x:.2f}") for name, x in rows.items()])
        for run in result.get("runs", [result]):
            _print_run(
                run, f"Seed {run['seed']}: {run['accuracy']:.2f}%. " if run is not result else ""
            )
    if "trained_on" in result:
        say(f"Trained on {result['trained_on']}.")
    say(f"Selected on {result['selected_on']}.")
    for warning in result["warnings"]:
        say(f"WARNING: {warning}")


def _print_run(run: Mapping[str, Any], opening: str) -> None:
    sentences = [f"Epoch {run['epoch']}."] if "epoch" in run and run["model"] != "probe" else []
    if lead := run.get("over_probe"):
        sentences.append(f"Over the probe: {lead['points']:+.2f} points{_interval(lead)}.")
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
    if "backbone" in run:
        sentences.append(
            f"τ = {run['tau']:g}; the backbone alone gives {run['backbone']['accuracy']:.2f}%, so "
            f"the gain is {run['gain']['points']:+.2f} points{_interval(run['gain'])}."
        )
    elif "tau" in run:
        sentences.append(
            f"τ = {run['tau']:g}; τ = 0 gives {run['without_cf']['accuracy']:.2f}%. That is the "
            "two branches fused: to see any gain, train the backbone alone."
        )
    if opening or sentences:
        say(opening + " ".join(sentences))


def _interval(figures: Mapping[str, Any]) -> str:
    if "interval" not in figures:
        return ""
    low, high = figures["interval"]
    return f" (95% interval {low:.2f} to {high:.2f})"
