"""`reelcache compare`: the probe on each stored stage, on the same folds."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Question
from reelcache.features.common.errors import Error, UsageError, some, unknown
from reelcache.features.common.progress import notify
from reelcache.features.datasets import task_of
from reelcache.features.store import Dataset, Store
from reelcache.features.tasks import metric_of
from reelcache.pipelines.pages.charts import interval_chart
from reelcache.pipelines.pages.rendering import page_path, write_page
from reelcache.pipelines.text_embedding import embed_texts
from reelcache.train import leakage
from reelcache.train.data.plan import InputPlan, dropped_warning
from reelcache.train.data.splits import OUT_OF_FOLD, by_split, counted, labelled
from reelcache.train.folds import cross_validation, fold_count, out_of_fold
from reelcache.train.model import Model
from reelcache.train.probe.model import PROBE
from reelcache.train.probe.zero_shot import ZERO_SHOT, zero_shot_rival
from reelcache.train.registry import create_model
from reelcache.train.results import baselines, leaks, near_copies_line, overlap_warnings
from reelcache.train.scored import Scored, paired_gain


def compare(
    store: str | Path,
    dataset: str,
    *,
    stages: Sequence[str] | None = None,
    folds: int | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Each stage's figure, best first, and its paired `gain` over the best. `out` is an HTML chart.

    A test split is left out, so that it can still judge the stage that is chosen.
    """
    page, data = out and page_path(out), Store.open(store).dataset(dataset)
    kind, task = data.annotations.kind, task_of(data.annotations.kind)
    probes = {name: create_model(PROBE, {"stages": [name]}, kind) for name in _stages(data, stages)}
    plans = {name: InputPlan.of(probe, data) for name, probe in probes.items()}
    rows = labelled(next(iter(probes.values())).questions(data.annotations))
    kept_back = sum(row.split == "test" for row in rows)
    rows = [row for row in rows if row.split != "test"]
    rows, warnings = _complete(rows, probes, plans, data, str(store))
    classes = task.classes(rows)
    rows = task.numbered(rows, classes)
    parts = cross_validation(rows, fold_count(rows, data) if folds is None else folds, data)

    scored, embed = {}, partial(embed_texts, device="auto")
    for name, probe in probes.items():
        notify(f"Fitting the probe on {name}")
        probe.classes, probe.embed = classes, embed
        scored[name] = out_of_fold(probe, data, plans[name], parts, "cpu")
    ranked = sorted(scored, key=lambda name: task.metric.lead(0, scored[name].accuracy()))
    best, table = scored[ranked[0]], []
    for name in ranked:
        own = scored[name]
        row = {"stage": name, task.metric.name: own.accuracy(), "interval": own.interval()}
        row["gain"] = None if own is best else paired_gain([own], [best])
        table.append(row | _zero_shot(probes[name], name, data, own, warnings))
    result: dict[str, Any] = {
        "dataset": dataset,
        "best": ranked[0],
        task.metric.name: best.accuracy(),
        "count": len(rows),
        "folds": len(parts),
        "stages": table,
        "baselines": baselines(best, parts, {}),
        "protocol": f"The probe on {counted(rows)}, each answered once in {len(parts)} folds."
        + f" The {kept_back:,} of the test split are left out." * bool(kept_back),
        "verdict": _verdict(table),
    }
    copies = leakage.near_copies({name: data.stages[name] for name in ranked}, data, parts)
    result |= leaks(best, parts, data.split_groups, copies)
    result["protocol"] += f" {near_copies_line(result) or ''}".rstrip()
    warnings += overlap_warnings(result, OUT_OF_FOLD)
    result |= {"warnings": list(dict.fromkeys(warnings)), "page": str(page) if page else None}
    if page:
        _write(page, result)
    return result


def _stages(data: Dataset, named: Sequence[str] | None) -> list[str]:
    known = leakage.vector_stages(data)
    if not known:
        raise UsageError(f"{data.name!r} has no stage of video or sound features to compare.")
    names = named.split(",") if isinstance(named, str) else named or known
    for name in names:
        if name not in known:
            raise unknown("stage of video or sound features", name, known)
    return list(dict.fromkeys(names))


def _complete(
    rows: list[Question],
    probes: Mapping[str, Model],
    plans: Mapping[str, InputPlan],
    data: Dataset,
    store: str,
) -> tuple[list[Question], list[str]]:
    """The rows that every stage has, and what a reader must know of those stages."""
    warnings = []
    for name, plan in plans.items():
        plan.check(PROBE, data, store)
        for split in by_split(rows):
            leakage.refuse_tuned_split(plan.stages, data.annotations, split)
        warnings += data.check_rows(plan.stages)
        warnings += leakage.feature_warnings(
            plan.stages, data.annotations, probes[name].settings, OUT_OF_FOLD
        )
        complete, gaps = plan.gaps(rows, plan.inputs, data)
        if gaps:
            warnings.append(dropped_warning({"labelled": len(rows) - len(complete)}, gaps))
        rows = complete
    if not rows:
        raise UsageError(
            f"No labelled row outside the test split has all of {some(list(plans))}. "
            "Name fewer with --stages, or extract them."
        )
    return rows, warnings


def _zero_shot(
    probe: Model, stage: str, data: Dataset, own: Scored, warnings: list[str]
) -> dict[str, float]:
    if not (probe.embed and own.task.has_names):
        return {}
    stages = {stage: data.stages[stage]}
    try:
        scored = zero_shot_rival(probe.embed, stages, data, own.kind, own.questions, own.classes)
    except Error as error:
        warnings.append(f"{stage} has no zero-shot beside it: {error}")
        return {}
    return {ZERO_SHOT: scored.accuracy()} if scored else {}


def _verdict(table: Sequence[Mapping[str, Any]]) -> str:
    best, *others = table
    if not others:
        return f"{best['stage']} is the only stage."
    close = [row["stage"] for row in others if row["gain"]["interval"][1] >= 0]
    if equal := [row["stage"] for row in others if not row["gain"]["points"]]:
        return f"{best['stage']} is level with {some(equal)}."
    if close:
        return f"{best['stage']} is ahead, but its lead over {some(close)} may be luck."
    return f"{best['stage']} beats every other stage."


def table_cells(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for people to read."""
    metric, cells = metric_of(result), []
    for row in result["stages"]:
        gain, value = row["gain"], row[metric.name]
        cells.append(
            [row["stage"], metric.text(value), " to ".join(map(metric.text, row["interval"]))]
        )
        cells[-1] += [
            "{} ({} to {})".format(*map(metric.signed, [gain["points"], *gain["interval"]]))
            if gain
            else "",
            metric.text(row[ZERO_SHOT]) if ZERO_SHOT in row else "",
        ]
    cells += [[f"({name})", metric.text(x), "", "", ""] for name, x in result["baselines"].items()]
    header = [
        "Stage",
        metric.heading,
        "95% interval",
        f"Paired gain over {result['best']}",
        "Zero-shot",
    ]
    shown = [at for at in range(len(header)) if any(line[at] for line in cells)]
    return [header[at] for at in shown], [[line[at] for at in shown] for line in cells]


def _write(page: Path, result: Mapping[str, Any]) -> None:
    metric, rows = metric_of(result), result["stages"]
    hardest = max(result["baselines"].items(), key=lambda rival: metric.lead(rival[1], 0))
    values = {row["stage"]: (row[metric.name], row["interval"]) for row in rows}
    gains = {row["stage"]: (row["gain"]["points"], row["gain"]["interval"]) for row in rows[1:]}
    label = metric.heading + (", %" if metric.unit else "; lower is better")
    charts = {"Each stage, with its 95% interval": interval_chart(values, label, dict([hardest]))}
    if gains:
        charts["Gain over the best, on the same rows"] = interval_chart(
            {result["best"]: (0, (0, 0)), **gains}, f"Gain in {metric.title}", {"as good": 0}
        )
    header, cells = table_cells(result)
    write_page(
        page,
        "comparison.html",
        result=result,
        charts=charts,
        header=header,
        cells=cells,
        notices=result["warnings"],
    )
