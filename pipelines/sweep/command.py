"""`reelcache sweep`: a grid of models, settings and seeds, trained and tabulated."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import filterfalse, product
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.store import Store
from reelcache.pipelines.cluster import open_cluster
from reelcache.pipelines.cluster.local import parse_gpus
from reelcache.pipelines.sweep.file import Sweep, Trial, read_sweep
from reelcache.pipelines.sweep.table import summarise, write_tables
from reelcache.pipelines.training import check_vacant, prepare, refuse_linked_folders, train_runs
from reelcache.train.runs.folder import RESULT, Run, run_folders, seed_folder
from reelcache.train.settings import MACHINE_SETTINGS

_ONE_SPLIT = {"folds": 0}  # unless told, so that the probe reports the rows that the others do
RUNS = "runs"


@dataclass(frozen=True)
class _Job:
    row: Trial
    seed: int
    store: str
    folder: Path
    baseline: Path | None
    sibling: Path | None  # a seed of an earlier call, whose defaults may have changed since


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
    """Train what `out` lacks, then write table.md and table.csv there.

    `file` may also name one of the papers' sweeps, such as `mcr-table2`.
    """
    from reelcache.train.registry import with_files_in

    plan = read_sweep(file, dataset, settings, seeds)
    opened, out = Store.open(store), Path(out).absolute()
    if not (out / RUNS).is_dir():
        check_vacant(out)
    refuse_linked_folders(out)
    folder = plan.file.absolute().parent
    plan = replace(plan, rows=[replace(r, model=with_files_in(folder, r.model)) for r in plan.rows])
    [result] = train_sweeps([plan], opened, out, gpus, scheduler, report)
    return result | write_tables(result, out)


def train_sweeps(
    plans: Sequence[Sweep],
    store: Store,
    out: Path,
    gpus: str | None,
    scheduler: str | None,
    report: bool,
) -> list[dict[str, Any]]:
    """Each one's table. All their runs wait in one queue, and a shared run is trained once."""

    def folder_of(row: Trial, seed: int) -> Path:
        return seed_folder(out / RUNS / row.folder, seed)

    parse_gpus(gpus)
    check_rows(plans, store, out)
    jobs: dict[Path, _Job] = {}
    for plan in plans:
        rows = {row.name: row for row in plan.rows}
        for seed, row in product(plan.seeds, plan.rows):
            baseline = folder_of(rows[row.baseline], seed) if row.baseline else None
            sibling = next(iter(run_folders(out / RUNS / row.folder)), None)
            job = _Job(row, seed, store.location, folder_of(row, seed), baseline, sibling)
            jobs.setdefault(job.folder, job)
    waiting = [job for job in jobs.values() if not _is_finished(job.folder)]
    failures: dict[Path, str] = {}
    with ExitStack() as stack:
        cluster = cache(lambda: stack.enter_context(open_cluster(gpus, scheduler)))
        for done, (job, failure) in enumerate(cluster().map(_train, waiting) if waiting else (), 1):
            notify(f"[{done}/{len(waiting)}] {job.row.name}, seed {job.seed}: {failure or 'done'}")
            if failure:
                failures[job.folder] = failure
        finished = (
            replace(job, baseline=None) if job.baseline in failures else job
            for job in jobs.values()
            if report and job.folder not in failures
        )
        if pages := list(filterfalse(_is_reported, finished)):
            list(cluster().map(_write_report, pages))

    def tabulate(plan: Sweep) -> dict[str, Any]:
        runs: dict[str, list[Run]] = {row.name: [] for row in plan.rows}
        failed = []
        for seed, row in product(plan.seeds, plan.rows):
            if reason := failures.get(folder_of(row, seed)):
                failed.append({"id": f"{row.name}, seed {seed}", "reason": reason})
            else:
                runs[row.name].append(Run.open(folder_of(row, seed)))
        return summarise(plan, runs) | {"failures": failed}

    return list(map(tabulate, plans))


def check_rows(plans: Sequence[Sweep], store: Store, out: Path) -> None:
    """A mistake in the last row should not wait for the others to train."""
    from reelcache.train.registry import create_model

    kinds: dict[object, str] = {}
    pin_of = cache(lambda dataset: store.dataset(dataset).pin())
    distinct = {row.folder: (plan, row) for plan in plans for row in plan.rows}
    for plan, row in distinct.values():
        # The combinations of a grid read the same rows, unless they name other stages.
        words = (value for value in row.settings.values() if isinstance(value, str))
        alike = plan.file, row.grid or row.name, *words
        folder, values = out / RUNS / row.folder, {**_ONE_SPLIT, **row.settings, "device": "cpu"}
        try:
            earlier = Run.open_all(folder) if run_folders(folder) else []
            if earlier and all(_stands(run, row, pin_of(row.dataset)) for run in earlier):
                continue
            if alike not in kinds or earlier:
                kinds[alike] = prepare(row.model, store, row.dataset, folder, values)[1][0].kind
            create_model(row.model, row.settings, kinds[alike])
        except UsageError as error:
            raise UsageError(f"{plan.file}, row {row.name!r}: {error}") from None


def _stands(run: Run, row: Trial, pin: Mapping[str, Any]) -> bool:
    """Whether it is plainly the row's run on these very data, so that no question need be read."""
    from reelcache.train.registry import create_model

    record, values = run.record, {**_ONE_SPLIT, **row.settings}
    is_same = (record.model, record.dataset, record.pin) == (row.model, row.dataset, pin)
    named = values.keys() - MACHINE_SETTINGS
    if record.code or not is_same or set(record.named or ()) - MACHINE_SETTINGS != {*named, "seed"}:
        return False
    wanted = create_model(row.model, values, record.kind).settings.model_dump(mode="json")
    return all(wanted[key] == record.settings.get(key) for key in named)


def _is_finished(folder: Path) -> bool:
    return (folder / RESULT).exists()


def _train(job: _Job, device: str) -> str | None:
    """Why the run failed, if it did. One diverged setting does not stop a search."""
    from reelcache.train.loop.fitting import NonFiniteError

    row, store = job.row, Store.open(job.store)
    values = {"device": device, **_ONE_SPLIT, **row.settings, "seed": job.seed}
    like = Run.open(job.sibling).record if job.sibling else None
    try:
        train_runs(*prepare(row.model, store, row.dataset, job.folder, values, like=like))
    except NonFiniteError as error:
        return str(error)
    return None


def _report_mark(job: _Job) -> Path:
    baseline = job.baseline and [job.baseline.parent.name, Run.open(job.baseline).result]
    return job.folder / f".reported-beside-{digest_json(baseline)[:12]}"


def _is_reported(job: _Job) -> bool:
    return (job.folder / "report.html").exists() and _report_mark(job).exists()


def _write_report(job: _Job, device: str) -> None:
    from reelcache.pipelines.pages import report

    for old in job.folder.glob(".reported-beside-*"):
        old.unlink()
    report(job.folder, baseline=job.baseline)
    Run.open(job.folder).write_bytes(_report_mark(job).name, b"")
