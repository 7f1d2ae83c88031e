"""`reelcache train` and `reelcache evaluate`."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.progress import notify
from reelcache.features.datasets.splitting import SPLIT_NAMES
from reelcache.features.store import Store
from reelcache.features.tasks.metrics import bootstrap_interval
from reelcache.pipelines.extraction.hashing import check_pictures
from reelcache.train.results import verdict
from reelcache.train.runs.folder import RECORD, Run, RunRecord, run_folders, seed_folder
from reelcache.train.settings import MACHINE_SETTINGS, ScoringSettings

if TYPE_CHECKING:
    from reelcache.train.experiment import Experiment

_WAY_OUT = "Give a new --out, or delete that folder."


def train_model(
    model: str,
    store: str | Path,
    dataset: str,
    out: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    seeds: int = 1,
    report: bool = True,
) -> dict[str, Any]:
    """Train into `out`, or resume there. Several seeds, from `seed` up, get a folder each."""
    if seeds < 1:
        raise UsageError(f"--seeds is a count of runs and must be at least 1, not {seeds}.")
    runs = train_runs(model, store, dataset, Path(out), settings or {}, seeds)
    if report:
        from reelcache.pipelines.pages import report as write_report

        for run in runs:
            write_report(run.folder)
    return {**(combine_runs(runs) if seeds > 1 else runs[0].result), "out": str(out)}


def combine_runs(runs: Sequence[Run]) -> dict[str, Any]:
    """The means over finished seeds, with the interval of the mean accuracy."""
    scored = [run.scored() for run in runs]
    interval = bootstrap_interval(
        runs[0].kind, scored[0].questions, [s.predictions for s in scored]
    )
    return {**_over_seeds([run.result for run in runs]), "interval": list(interval)}


def prepare(
    model: str, store: Store, dataset: str, out: Path, values: Mapping[str, Any], seeds: int = 1
) -> tuple["Experiment", list[Run]]:
    """The runs to train or resume. This raises if the call is wrong, and writes nothing."""
    earlier = Run.open_all(out) if run_folders(out) else []
    refuse_linked_folders(out)
    if not earlier:
        check_vacant(out)
    elif seeds > 1 and earlier[0].folder == out:
        raise UsageError(f"{out} holds a single run, not a folder for each seed. {_WAY_OUT}")
    data = store.dataset(dataset)  # a mistyped name need not wait for torch

    from reelcache.train.experiment import Experiment

    before = earlier[0].record if earlier else None
    experiment = Experiment(model, store, dataset, values, earlier=before)
    first = experiment.settings.seed
    record = experiment.record(first)
    by_seed = seeds > 1 or any(run.folder != out for run in earlier)
    for run in earlier:
        _check_same(run, experiment.record(run.settings["seed"]) if by_seed else record)
    if before and before.pin != record.pin:  # two copies of a row may differ slightly
        experiment = Experiment(model, store, dataset, values, before.pin, before)
    experiment.warnings += check_pictures(data, [*record.stages, *record.upstream], not earlier)
    return experiment, [
        Run(seed_folder(out, seed) if by_seed else out, experiment.record(seed))
        for seed in range(first, first + seeds)
    ]


def train_runs(
    model: str, store: str | Path, dataset: str, out: Path, values: Mapping[str, Any], seeds: int
) -> list[Run]:
    experiment, runs = prepare(model, Store.open(store), dataset, out, values, seeds)
    for warning in experiment.warnings:
        notify(f"WARNING: {warning}")
    for run in runs:
        if not run.is_finished:
            with _claimed(run):
                experiment.train(run)
    return runs


def evaluate(
    run: str | Path,
    *,
    split: str | None = None,
    store: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Score a run's best checkpoint on `split`, by default the one that the run reports."""
    settings = dict(settings or {})
    text_model = settings.pop("lm", None)
    device = ScoringSettings.parse(settings, "evaluate").device
    runs = [each.with_text_model(text_model) for each in Run.open_all(run)]
    data = runs[0].open_dataset(store)
    split = split and SPLIT_NAMES.get(split.lower(), split)

    from reelcache.train.inference import evaluate_run

    cautions = check_pictures(data, [*runs[0].stages, *runs[0].record.upstream], refuse=False)
    results = []
    for each in runs:
        folder = None if out is None else Path(out, each.folder.relative_to(run))
        results.append(evaluate_run(each, data, split, device=device, code=code, out=folder))
        results[-1]["warnings"] += cautions
    return _over_seeds(results) if len(results) > 1 else results[0]


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    deviation = round(statistics.stdev(values), 2) if len(values) > 1 else None
    return round(statistics.fmean(values), 2), deviation


def _over_seeds(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The means, with each seed's own result under "runs"."""
    first = results[0]
    shared = ("model", "split", "count", "selected_on", "trained_on", "dropped")
    combined: dict[str, Any] = {key: first[key] for key in shared}
    combined |= {"accuracy": None, "deviation": None}
    if first["accuracy"] is not None:
        accuracies = [result["accuracy"] for result in results]
        combined["accuracy"], combined["deviation"] = mean_and_deviation(accuracies)
    for key in {"groups", "classes"} & first.keys():
        combined[key] = {
            name: mean_and_deviation([result[key][name] for result in results])[0]
            for name in first[key]
        }
    if rivals := first.get("baselines"):
        combined["baselines"] = rivals
        combined["verdict"] = verdict(first["model"], combined["accuracy"], rivals)
    warnings = dict.fromkeys(warning for result in results for warning in result["warnings"])
    return {**combined, "warnings": list(warnings), "runs": list(results)}


def check_vacant(out: Path) -> None:
    if out.is_file():
        raise UsageError(f"--out {out} is a file. Give a folder.")
    files = (path for path in out.rglob("*") if path.is_file() and not path.name.startswith("."))
    if other := next(files, None):
        raise UsageError(
            f"{out} holds other files, such as {other.relative_to(out)}. "
            "Give a new or empty folder for --out."
        )


def refuse_linked_folders(out: Path) -> None:
    """Someone else's folder may hold links. Linked files are replaced, and so are harmless."""
    for folder, names, _ in os.walk(out):
        for link in filter(Path.is_symlink, (Path(folder, name) for name in names)):
            raise UsageError(
                f"{link} is a link, and nothing is written through one. Put a copy there."
            )


def _check_same(run: Run, wanted: RunRecord) -> None:
    """A folder is only ever continued, never overwritten."""
    found = run.record
    if found.model != wanted.model:
        raise UsageError(f"{run.folder} holds a run of {found.model}. {_WAY_OUT}")
    changed = [
        f"{key}={found.settings.get(key, 'unset')} there and {value} here"
        for key, value in wanted.settings.items()
        if key not in MACHINE_SETTINGS and value != found.settings.get(key)
        if key in found.settings or key in (wanted.named or ())
    ]
    if changed:
        raise UsageError(
            f"{run.folder} holds a run with other settings: {some(changed)}. {_WAY_OUT}"
        )
    if [digest for _, digest in found.code] != [digest for _, digest in wanted.code]:
        raise UsageError(f"{run.folder} was trained before {found.model} was edited. {_WAY_OUT}")
    if (found.dataset, found.data_digest) != (wanted.dataset, wanted.data_digest):
        raise UsageError(
            f"{run.folder} holds a run on other data: {found.dataset!r} as it was then, "
            f"with other questions or features. {_WAY_OUT}"
        )


@contextmanager
def _claimed(run: Run) -> Iterator[None]:
    """Holds the folder against a second `train`, and starts it if it is new."""
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        if (run.folder / ".lock").is_symlink():
            (run.folder / ".lock").unlink()
        lock = FileLock(run.folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another process is training into {run.folder}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to --out {run.folder}: {error.strerror}.") from None
    with lock:
        if (run.folder / RECORD).exists():
            _check_same(Run.open(run.folder), run.record)
        else:
            run.write(RECORD, run.record.model_dump(mode="json"))
        yield
