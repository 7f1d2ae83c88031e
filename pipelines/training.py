"""`reelcache train` and `reelcache evaluate`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.progress import notify
from reelcache.features.datasets.splitting import SPLIT_NAMES
from reelcache.features.store import Store
from reelcache.pipelines.text_embedding import embed_texts
from reelcache.train.results import Evaluation, over_seeds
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
    folds: int | None = None,
    report: bool = True,
) -> dict[str, Any]:
    """Train into `out`, or resume there. Several seeds, from `seed` up, get a folder each.

    With `folds`, every labelled row is reported once, by a model that was fitted without it.
    """
    settings = {**(settings or {}), **({} if folds is None else {"folds": folds})}
    if seeds < 1:
        raise UsageError(f"--seeds is a count of runs and must be at least 1, not {seeds}.")
    runs = train_runs(*prepare(model, Store.open(store), dataset, Path(out), settings, seeds))
    if report:
        from reelcache.pipelines.pages import report as write_report

        for run in runs:
            write_report(run.folder)
    result = over_seeds(list(map(Evaluation.of, runs))) if seeds > 1 else runs[0].result
    return {**result, "out": str(out)}


def prepare(
    model: str,
    store: Store,
    dataset: str,
    out: Path,
    values: Mapping[str, Any],
    seeds: int = 1,
    like: RunRecord | None = None,
) -> tuple["Experiment", list[Run]]:
    """The runs to train or resume. This raises if the call is wrong, and writes nothing.

    A new run takes the settings that no one named from `like`, which is another seed of it.
    """
    earlier = Run.open_all(out) if run_folders(out) else []
    refuse_linked_folders(out)
    if not earlier:
        check_vacant(out)
    elif seeds > 1 and earlier[0].folder == out:
        raise UsageError(f"{out} holds a single run, not a folder for each seed. {_WAY_OUT}")
    store.dataset(dataset)  # a mistyped name need not wait for torch

    from reelcache.train.experiment import Experiment

    embed = partial(embed_texts, device=str(values.get("device", "auto")))
    before = earlier[0].record if earlier else like
    experiment = Experiment(model, store, dataset, values, None, before, embed)
    first = experiment.settings.seed
    record = experiment.record(first)
    by_seed = seeds > 1 or any(run.folder != out for run in earlier)
    for run in earlier:
        _check_same(run, experiment.record(run.settings["seed"]) if by_seed else record)
    if before and before.pin != record.pin:  # two copies of a row may differ slightly
        experiment = Experiment(model, store, dataset, values, before.pin, before, embed)
    return experiment, [
        Run(seed_folder(out, seed) if by_seed else out, experiment.record(seed))
        for seed in range(first, first + seeds)
    ]


def train_runs(experiment: "Experiment", runs: list[Run]) -> list[Run]:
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

    from reelcache.train.evaluation import evaluate_run

    seeds, embed = [], partial(embed_texts, device=device)
    for each in runs:
        folder = None if out is None else Path(out, each.folder.relative_to(run))
        seeds.append(
            evaluate_run(each, data, split, device=device, code=code, out=folder, embed=embed)
        )
    return dict(over_seeds(seeds) if len(seeds) > 1 else seeds[0].result)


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
