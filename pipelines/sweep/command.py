"""`reelcache sweep`: a grid of models, settings and seeds, trained and tabulated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.store import Store
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.sweep.file import Trial, read_sweep
from reelcache.pipelines.sweep.table import summarise, write_tables
from reelcache.pipelines.training import check_vacant, prepare, refuse_linked_folders, train_runs
from reelcache.train.loop.fitting import NonFiniteError
from reelcache.train.registry import create_model, with_files_in
from reelcache.train.runs.folder import Run, run_folders, seed_folder

_ONE_SPLIT = {"folds": 0}  # unless told, so that the probe reports the rows that the others do
_RUNS = "runs"


@dataclass(frozen=True)
class _Job:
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
    refuse_linked_folders(out)
    jobs = [
        _Job(row, seed, opened.location, seed_folder(out / _RUNS / row.folder, seed))
        for seed in plan.seeds
        for row in rows
    ]
    check_rows(rows, opened, file, out)
    failures = {}
    with open_cluster(gpus, scheduler) as cluster:
        for done, (job, failure) in enumerate(cluster.map(_train, jobs), 1):
            notify(f"[{done}/{len(jobs)}] {job.row.name}, seed {job.seed}: {failure or 'done'}")
            if failure:
                failures[job.row.name, job.seed] = failure
        folders = {(job.row.name, job.seed): job.folder for job in jobs}
        finished = {key: folder for key, folder in folders.items() if key not in failures}
        pages = [
            replace(job, baseline=finished.get((job.row.baseline or "", job.seed)))
            for job in jobs
            if report and (job.row.name, job.seed) in finished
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


def check_rows(rows: list[Trial], store: Store, file: str | Path, out: Path) -> None:
    """A mistake in the last row should not wait for the others to train."""
    kinds: dict[object, str] = {}
    for row in rows:
        # The combinations of a grid read the same rows, unless they name other stages.
        alike = row.grid or row.name, *(v for v in row.settings.values() if isinstance(v, str))
        folder, values = out / _RUNS / row.folder, {**_ONE_SPLIT, **row.settings, "device": "cpu"}
        try:
            if alike not in kinds or run_folders(folder):
                kinds[alike] = prepare(row.model, store, row.dataset, folder, values)[1][0].kind
            create_model(row.model, row.settings, kinds[alike])
        except UsageError as error:
            raise UsageError(f"{file}, row {row.name!r}: {error}") from None


def _train(job: _Job, device: str) -> str | None:
    """Why the run failed, if it did. One diverged setting does not stop a search."""
    values = {"device": device, **_ONE_SPLIT, **job.row.settings, "seed": job.seed}
    try:
        train_runs(job.row.model, job.store, job.row.dataset, job.folder, values, seeds=1)
    except NonFiniteError as error:
        return str(error)
    return None


def _write_report(job: _Job, device: str) -> None:
    from reelcache.pipelines.pages import report

    run = Run.open(job.folder)
    baseline = job.baseline and [job.baseline.parent.name, Run.open(job.baseline).result]
    mark = f".reported-beside-{digest_json(baseline)[:12]}"
    if not all((run.folder / name).exists() for name in ("report.html", mark)):
        for old in run.folder.glob(".reported-beside-*"):
            old.unlink()
        report(run.folder, baseline=job.baseline)
        run.write_bytes(mark, b"")
