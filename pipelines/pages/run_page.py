"""A run's report: how it learned, how well it does beside its baseline, and where it errs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelcache.extract.items import span_of
from reelcache.extract.media.pool import DecoderPool
from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Absent
from reelcache.features.tasks import metric_of
from reelcache.pipelines.pages.cases import Case, ShownVideo, make_case
from reelcache.pipelines.pages.charts import line_chart
from reelcache.pipelines.pages.rendering import page_path, well_formed, write_page
from reelcache.pipelines.pages.stills import VideoFolder, stored_rows
from reelcache.train.results import doubt, near_copies_line
from reelcache.train.runs.folder import Epoch, Result, Run, headline, title
from reelcache.train.scored import Scored, paired_gain

_MISTAKES, _SUCCESSES = 6, 4
_MOST_CLASSES = 30


class Estimate(NamedTuple):
    value: float
    interval: Sequence[float]


class Group(NamedTuple):
    name: str | None  # None for all questions
    size: int
    accuracy: Estimate
    baseline: Estimate | None
    gain: Estimate | None


def report(
    run: str | Path,
    *,
    baseline: str | Path | None = None,
    store: str | Path | None = None,
    videos: str | Path | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Write report.html into the run's folder, or each seed's. `out` takes the first seed's."""
    runs = Run.open_all(run) if out is None else [Run.open(run)]
    baselines = [] if baseline is None else Run.open_all(baseline)
    pages = [each.folder / "report.html" if out is None else page_path(out) for each in runs]
    with DecoderPool() as pool:
        for each, page in zip(runs, pages, strict=True):
            seed = each.settings.get("seed")
            partner = max(baselines, key=lambda b: b.settings.get("seed") == seed, default=None)
            with well_formed(each.folder):
                _write_report(page, each, partner, _Clips(each, store, videos), pool)
    return {"pages": [str(page) for page in pages]}


class _Clips:
    """The run's videos and rows. A report can do without both."""

    def __init__(self, run: Run, store: str | Path | None, videos: str | Path | None) -> None:
        try:
            self._data = run.open_dataset(store)
        except Error:
            if store is not None:
                raise
            self._folder = None
        else:
            self._folder = VideoFolder(self._data, videos)

    def __getitem__(self, id: str) -> ShownVideo:
        if self._folder is None:
            return ShownVideo(Absent("the run's store is not at hand; name it with --store"), {})
        media = self._data.annotations.media[id]
        return ShownVideo(
            self._folder.find(id), stored_rows(self._data, id), media.box, span_of(media)
        )


def _write_report(
    page: Path, run: Run, baseline: Run | None, clips: _Clips, pool: DecoderPool
) -> None:
    result, scored = run.result, run.scored()
    sections = {
        heading: [_case(pool, run, scored, row, clips) for row in rows]
        for heading, rows in _chosen_rows(run, scored).items()
    }
    notices, paired = list(result["warnings"]), None
    notices += filter(None, [doubt(result)])
    if "blend" in result:
        notices.append("The figures are a blend's. Curves and explanations are its network's.")
    if baseline:
        notices += [f"Baseline: {w}" for w in baseline.result["warnings"] if w not in notices]
        paired = baseline.scored()
        if set(paired.questions) != set(scored.questions):
            paired = None
            notices.append("The baseline was scored on other questions, so no gain is given.")
    groups = _groups(run, scored, baseline, paired) if scored.is_labelled else []
    ends = [e.interval[1] for group in groups for e in (group.accuracy, group.baseline) if e]
    write_page(
        page,
        "report.html",
        run=run,
        model=title(result),
        baseline_model=baseline and title(baseline.result),
        result=result,
        baseline=baseline,
        notices=notices,
        groups=groups,
        metric=scored.task.metric,
        value=headline(result),
        top=100 if scored.task.metric.unit else max(ends, default=0) or 1,
        cell=scored.task.text,
        near_copies=near_copies_line(result),
        curves=_learning_curves(run, baseline) if any(e["lr"] for e in run.history) else {},
        tau_chart=_tau_chart(run),
        sections=sections,
        confusion=_confusion(result),
    )


def _chosen_rows(run: Run, scored: Scored) -> dict[str, list[int]]:
    row_of = {question.id: row for row, question in enumerate(scored.questions)}
    changed = [row_of[id] for id in run.analysis.get("cases", ())]
    explained = [row_of[id] for id in run.explanations if id in row_of]
    successes = [
        row for row in explained or row_of.values() if scored.correct[row] and row not in changed
    ]
    suspects = [row_of[mistake["id"]] for mistake in run.result.get("likely_wrong_labels", ())]
    return {
        "Answers that debiasing changed": changed,
        "Worst mistakes": suspects[:_MISTAKES] or scored.worst_mistakes(_MISTAKES),
        "Some right answers": successes[:_SUCCESSES],
    }


def _case(pool: DecoderPool, run: Run, scored: Scored, row: int, clips: _Clips) -> Case:
    question = scored.questions[row]
    scores = scored.scores[row, : len(scored.candidates(question))].tolist()
    explanation = run.explanations.get(question.id, {})
    shown = {id: clips[id] for id in question.media}
    return make_case(pool, question, scores, explanation, shown, scored.task, scored.classes)


def _groups(run: Run, scored: Scored, baseline: Run | None, paired: Scored | None) -> list[Group]:
    result, groups = run.result, []
    for name in [None, *result["groups"]]:
        ours, theirs, gain = _accuracy(result, name), None, None
        if baseline and (name is None or name in baseline.result["groups"]):
            theirs = _accuracy(baseline.result, name) if baseline.result["count"] else None
        if paired and theirs:
            lead = paired_gain([scored], [paired], name)
            gain = Estimate(lead["points"], lead["interval"])
        size = result["count"] if name is None else result["counts"][name]
        groups.append(Group(name, size, ours, theirs, gain))
    return groups


def _accuracy(result: Result, group: str | None) -> Estimate:
    if group is None:
        return Estimate(headline(result) or 0, result["interval"])
    return Estimate(result["groups"][group], result["group_intervals"][group])


def _learning_curves(run: Run, baseline: Run | None) -> dict[str, str]:
    history, chosen = run.history, int(run.result["epoch"])
    losses = {"total": [(epoch["epoch"], epoch["loss"]) for epoch in history]}
    parts: dict[str, list[tuple[int, float]]] = {}
    for epoch in history:
        for name, loss in epoch["losses"].items():
            parts.setdefault(name, []).append((epoch["epoch"], loss))
    histories = {"this run": history, "baseline": baseline.history if baseline else []}
    accuracies = {name: points for name, h in histories.items() if (points := _accuracies(h))}
    metric = metric_of(run.result)
    unit = metric.unit and f", {metric.unit}"
    charts = {
        "Training loss": losses | parts if len(parts) > 1 else losses,
        f"{metric.heading} on the rows that choose the epoch{unit}": accuracies,
    }
    return {name: line_chart(lines, "epoch", chosen) for name, lines in charts.items() if lines}


def _accuracies(history: Sequence[Epoch]) -> list[tuple[int, float]]:
    return [(e["epoch"], abs(e["accuracy"])) for e in history if e["accuracy"] is not None]


def _confusion(result: Result) -> dict[str, Any] | None:
    """The matrix over the classes with most mistakes, as many as a page can show."""
    if "confusion" not in result:
        return None
    labels, counts_KK = result["confusion"]["labels"], np.array(result["confusion"]["counts"])
    mistakes_K = counts_KK.sum(0) + counts_KK.sum(1) - 2 * counts_KK.diagonal()
    shown = np.sort(np.argsort(-mistakes_K, kind="stable")[:_MOST_CLASSES])
    rows = [(labels[k], max(1, counts_KK[k].sum()), counts_KK[k, shown].tolist()) for k in shown]
    return {"rows": rows, "hidden": len(labels) - len(shown)}


def _tau_chart(run: Run) -> str | None:
    if not (curve := run.analysis.get("tau_curve")):
        return None
    names = {"report": "reported rows", "select": "rows that choose τ"}
    lines = {
        name: list(zip(curve["tau"], curve[key], strict=True))
        for key, name in names.items()
        if curve[key]
    }
    return line_chart(lines, "τ", float(run.analysis["tau"]))
