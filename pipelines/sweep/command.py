"""`reelcache sweep`: a grid of models, settings and seeds, trained and tabulated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.store import Store
from reelcache.pipelines.cluster.opening import open_cluster
from reelcache.pipelines.sweep.file import Trial, read_sweep
from reelcache.pipelines.sweep.table import summarise, write_tables
from reelcache.pipelines.training import check_vacant, train_runs
from reelcache.train.experiment import Experiment
from reelcache.train.loop.fitting import NonFiniteError
from reelcache.train.registry import create_model, with_files_in
from reelcache.train.runs.folder import Run, seed_folder

_RUNS = "runs"


@dataclass(frozen=True)
class _Task:
    row: Trial
    seed: int
    store: str
    folder: Path
    baseline: Path | None = None


def sweep(
    file: str | Path,
    store: str | Path,
    out: str | Path,
    *,
    dataset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    gpus: str | None = None,
    scheduler: str | None = None,
    report: bool = True,
) -> dict[str, Any]:
    """Train what `out` lacks, then write table.md and table.csv there."""
    plan = read_sweep(Path(file), dataset, settings, seeds)
    opened, out = Store.open(store), Path(out).absolute()
    if not (out / _RUNS).is_dir():
        check_vacant(out)
    rows = [
        replace(r, model=with_files_in(Path(file).absolute().parent, r.model)) for r in plan.rows
    ]
    check_rows(rows, opened, file)
    tasks = [
        _Task(row, seed, opened.location, seed_folder(out / _RUNS / row.folder, seed))
        for seed in plan.seeds
        for row in rows
    ]
    failures = {}
    with open_cluster(gpus, scheduler) as cluster:
        for done, (task, failure) in enumerate(cluster.map(_train, tasks), 1):
            notify(f"[{done}/{len(tasks)}] {task.row.name}, seed {task.seed}: {failure or 'done'}")
            if failure:
                failures[task.row.name, task.seed] = failure
        folders = {(t.row.name, t.seed): t.folder for t in tasks}
        finished = {key: folder for key, folder in folders.items() if key not in failures}
        pages = [
            replace(task, baseline=finished.get((task.row.baseline or "", task.seed)))
            for task in tasks
            if report and (task.row.name, task.seed) in finished
        ]
        list(cluster.map(_write_report, pages))
    runs = {
        row.name: [Run.open(finished[row.name, s]) for s in plan.seeds if (row.name, s) in finished]
        for row in rows
    }
    result = summarise(plan, runs)
    result["failures"] = [
        {"id": f"{name}, seed {seed}", "reason": reason}
        for (name, seed), reason in failures.items()
    ]
    return result | write_tables(result, out)


def check_rows(rows: list[Trial], store: Store, file: str | Path) -> None:
    """A mistake in the last row should not wait for the others to train."""
    kinds = {}
    for row in rows:
        try:
            if row.grid is None or row.grid not in kinds:
                values = {**row.settings, "device": "cpu"}
                kinds[row.grid] = Experiment(row.model, store, row.dataset, values).record(0).kind
            create_model(row.model, row.settings, kinds[row.grid])
        except UsageError as error:
            raise UsageError(f"{file}, row {row.name!r}: {error}") from None


def _train(task: _Task, device: str) -> str | None:
    """Why the run failed, if it did. One diverged setting does not stop a search."""
    values = {"device": device, **task.row.settings, "seed": task.seed}
    try:
        train_runs(task.row.model, task.store, task.row.dataset, task.folder, values, seeds=1)
    except NonFiniteError as error:
        return str(error)
    return None


def _write_report(task: _Task, device: str) -> None:
    from reelcache.pipelines.pages import report

    if not (task.folder / "report.html").exists():
        report(task.folder, baseline=task.baseline)
