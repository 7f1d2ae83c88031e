"""A sweep's results as figures, as Markdown and as CSV."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.tasks import TASKS, metric_of
from reelcache.pipelines.sweep.file import Sweep, Trial
from reelcache.train.results import BASELINES, Evaluation, doubt, over_seeds
from reelcache.train.runs.folder import Run, title
from reelcache.train.scored import paired_gain

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~$]")
_CSV_COLUMNS = (
    *("name", "model", "dataset", "split", "count", "seeds", "accuracy", "deviation"),
    *("interval_low", "interval_high", "without_cf", "baseline", "gain", "gain_low", "gain_high"),
    *("selection_accuracy", "chosen", "paper", "chance", "majority", "probe", "alone", "title"),
    *("zero-shot", "median", "map", "mae"),
)


def summarise(plan: Sweep, runs: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    rows = [_figures(row, runs) for row in plan.rows]
    # A search picks its setting on the rows that chose the epoch, never on the reported ones.
    unchosen = False
    for grid in {row.grid for row in plan.rows} - {None}:
        entrants = [
            figures
            for row, figures in zip(plan.rows, rows, strict=True)
            if row.grid == grid and figures.get("selection_accuracy") is not None
        ]
        if entrants:
            max(entrants, key=lambda figures: figures["selection_accuracy"])["chosen"] = True
        unchosen |= not entrants
    for figures in rows:
        if figures.get("selection_accuracy"):  # an MAE was negated, so that the highest wins
            figures["selection_accuracy"] = abs(figures["selection_accuracy"])
    warnings = dict.fromkeys(line for figures in rows for line in figures.get("warnings", ()))
    if unchosen:
        way_out = "Give --set holdout=0.2, without folds."
        warnings[f"No rows were held out to choose within a grid. {way_out}"] = None
    known = {group for figures in rows for group in figures.get("groups", ())}
    warnings |= {
        str(unknown("group", name, known)): None for name in plan.groups if name not in known
    }
    about = {"title": plan.title, "note": plan.note, "seeds": plan.seeds, "groups": plan.groups}
    if plan.caveats:
        about |= {"title": f"{plan.title} (LIMITED RUN)", "caveats": list(plan.caveats)}
    return {**about, "rows": rows, "warnings": list(warnings)}


def _figures(row: Trial, runs: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    own = runs[row.name]
    named = {"name": row.name, "model": row.model, "dataset": row.dataset, "seeds": len(own)}
    named |= {"baseline": row.baseline, "paper": row.paper}
    mark = f" (stand-in for {row.stands_in_for})" if row.stands_in_for else ""
    if not own:
        return {**named, "title": row.name + mark, "accuracy": None}
    seeds = list(map(Evaluation.of, own))
    combined = over_seeds(seeds)
    results = combined.pop("runs")
    figures: dict[str, Any] = {**combined, **named}
    if not mark and any(line.startswith("Stand-in:") for line in combined["warnings"]):
        mark = " (stand-in)"
    figures |= {"title": title(combined, row.name) + mark, "doubt": doubt(combined, row.name)}
    for part in {"without_cf", "alone"} & figures.keys():
        figures[part] = figures[part]["accuracy"]
    best = [run.history[r["epoch"] - 1]["accuracy"] for run, r in zip(own, results, strict=True)]
    figures["selection_accuracy"] = (
        None
        if best[0] is None or "folds" in combined  # the probe's own folds are of reported rows
        else metric_of(combined).rounded(statistics.fmean(x or 0 for x in best))
    )
    if theirs := runs.get(row.baseline or ""):
        try:
            figures["gain"] = paired_gain([s.scored for s in seeds], [r.scored() for r in theirs])
        except UsageError as error:
            figures["warnings"].append(f"{row.name} and {row.baseline}: {error}")
    return figures


def table_cells(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for people to read, without the columns that are empty."""
    searching = any("chosen" in row for row in result["rows"])
    cells = [
        _cells(row, result["groups"], searching, len(result["seeds"])) for row in result["rows"]
    ]
    header = [title for title in cells[0] if any(row[title] for row in cells)]
    return header, [[row[title] for title in header] for row in cells]


def _cells(
    row: Mapping[str, Any], groups: Sequence[str], searching: bool, seeds: int
) -> dict[str, str]:
    metric = metric_of(row)

    def number(value: float | None) -> str:
        return "" if value is None else metric.text(value)

    accuracy = number(row[metric.name]) or "failed"
    if row.get("deviation") is not None:
        accuracy += f" ± {number(row['deviation'])}"
    if 0 < row["seeds"] < seeds:
        accuracy += f" ({row['seeds']} of {seeds} seeds)"
    gain = ""
    if "gain" in row:
        points, low, high = map(metric.signed, (row["gain"]["points"], *row["gain"]["interval"]))
        gain = f"{points} ({low} to {high}) over {row['baseline']}"
    return {
        "Model": row["title"],
        **{group: number(row.get("groups", {}).get(group)) for group in groups},
        **{t.metric.heading: accuracy * (t.metric.name == metric.name) for t in TASKS.values()},
        "95% interval": " to ".join(map(number, row.get("interval", ()))),
        "Network alone": number(row.get("alone")),
        "τ = 0": number(row.get("without_cf")),
        "Paired gain": gain,
        "Selection": (number(row.get("selection_accuracy")) + " chosen" * ("chosen" in row))
        * searching,
        **{name.title(): number(row.get("baselines", {}).get(name)) for name in BASELINES},
        "Paper": row["paper"] if isinstance(row["paper"], str) else number(row["paper"]),
    }


def protocol_lines(result: Mapping[str, Any]) -> list[str]:
    def reported(row: Mapping[str, Any]) -> str:
        return f"all rows, in {row['folds']} folds" if "folds" in row else str(row["split"])

    protocols = dict.fromkeys(
        f"{row['dataset']}: reported on {reported(row)} ({row['count']:,} questions), selected on "
        f"{row['selected_on']}."
        for row in result["rows"]
        if row["seeds"]
    )
    seeds = ", ".join(map(str, result["seeds"]))
    metrics = [metric_of(row) for row in result["rows"] if row["seeds"]]
    units = dict.fromkeys(m.heading + " in percent" * bool(m.unit) for m in metrics) or ["Failed"]
    return [
        *filter(None, [_caveat(result)]),
        f"{' and '.join(units)}; mean ± deviation over seeds {seeds}. "
        "Intervals are by bootstrap over videos, groups or object pairs.",
        *protocols,
        *filter(None, (row.get("doubt") for row in result["rows"])),
        *filter(None, [result["note"].strip()]),
        *(f"WARNING: {warning}" for warning in result["warnings"]),
    ]


def _caveat(result: Mapping[str, Any]) -> str:
    reasons = " ".join(result.get("caveats", ()))
    return reasons and f"LIMITED RUN, which does not compare with the paper. {reasons}"


def _markdown(result: Mapping[str, Any]) -> str:
    header, rows = table_cells(result)
    table = [
        f"| {' | '.join(map(_plain, row))} |" for row in (header, ["---"] * len(header), *rows)
    ]
    blocks = [
        f"# {_plain(result['title'])}",
        "\n".join(table),
        *map(_plain, protocol_lines(result)),
    ]
    return "\n\n".join(blocks) + "\n"


def write_tables(result: Mapping[str, Any], folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("table.md", "table.csv"):  # a link in its place must not be followed
        (folder / name).unlink(missing_ok=True)
    (folder / "table.md").write_text(_markdown(result), encoding="utf-8")
    caveat = {"caveat": text} if (text := _caveat(result)) else {}
    lines = ([*_csv_line(row, result["groups"]), *caveat.values()] for row in result["rows"])
    write_csv(folder / "table.csv", [*_CSV_COLUMNS, *result["groups"], *caveat], lines)
    return {"markdown": str(folder / "table.md"), "csv": str(folder / "table.csv")}


def _csv_line(row: Mapping[str, Any], groups: Sequence[str]) -> list[object]:
    flat, gain = {**row, **row.get("baselines", {})}, row.get("gain", {})
    flat["interval_low"], flat["interval_high"] = row.get("interval", (None, None))
    flat["gain_low"], flat["gain_high"] = gain.get("interval", (None, None))
    flat["gain"] = gain.get("points")
    return [*map(flat.get, _CSV_COLUMNS), *map(row.get("groups", {}).get, groups)]


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(text.split()))
