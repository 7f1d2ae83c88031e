"""`reelcache reproduce`: check, tune the text encoder, extract, train and tabulate.

It keeps no state of its own. Each encoder, dataset and run is named after what decides it, so a
step finds its earlier work, and a call with other limits or settings never meets it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Kind, Source
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError
from reelcache.features.common.folders import replacing, user_path
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.heap import collector_paused
from reelcache.features.common.progress import notify
from reelcache.features.datasets import dataset_kind, read_annotations, with_files
from reelcache.features.store import Store
from reelcache.features.weights.transformers_files import TUNING_FILE
from reelcache.pipelines.cluster.local import local_devices, parse_gpus
from reelcache.pipelines.reproduction import needs
from reelcache.pipelines.reproduction.plan import (
    BENCHMARKS,
    Features,
    Plan,
    kinds_of,
    make_plan,
    tables_of,
    with_questions,
)
from reelcache.pipelines.sweep.command import RUNS, train_sweeps
from reelcache.pipelines.sweep.table import write_tables

_SOURCE_NAME = "reproduce"  # so that the source may move


def reproduce(
    paper: str,
    source: str | Path,
    store: str | Path,
    out: str | Path,
    *,
    tables: str | Sequence[str] = (),
    seeds: int | None = None,
    items: int | None = None,
    videos: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    ignore_disk: bool = False,
    gpus: str | None = None,
    scheduler: str | None = None,
    report: bool = True,
) -> dict[str, Any]:
    """Write those tables of `paper` that `source` gives into `out`, and all of them as tables.md.

    Whatever is missing is named in one error, before any work. Items that cannot be extracted are
    returned under "failures", and then nothing is trained unless `skip_missing` is set.
    """
    for option, count in (("seeds", seeds), ("items", items)):
        if count is not None and count < 1:
            raise UsageError(f"--{option} is a count and must be at least 1, not {count}.")
    parse_gpus(gpus)
    path, target, out = user_path(source).absolute(), Store(store), user_path(out).absolute()
    asked = [str(name) for name in ([tables] if isinstance(tables, str | int) else tables)]
    found, unread = _read(paper, path, videos)
    kind = found.annotations.kind if found else _likeliest_kind(paper, asked)
    plan = make_plan(kind, path, asked, seeds, settings or {})
    plan = with_questions(plan, found, items) if found else plan
    if plan.tuning and (plan.encoder(out) / TUNING_FILE).exists():
        plan = plan.with_encoder(plan.encoder(out))
    downloads = needs.check(plan, target, out, not ignore_disk, unread)
    _check_settings(plan, gpus, scheduler)
    used = plan.source
    assert used  # or the check has named it
    about = {"paper": paper, "kind": kind, **_announce(plan, used, out, downloads)}
    if dry_run:
        return {**about, "dry_run": True, "failures": []}

    _download(plan)
    Store.create(target.location)
    (out / RUNS).mkdir(parents=True, exist_ok=True)
    if plan.tuning:
        _tune(used, plan.encoder(out), plan.tuning, gpus)
        plan = plan.with_encoder(plan.encoder(out))
    names, failures = {}, dict[str, Any]()
    for label, features in plan.features.items():
        names[label], failed = _extract(used, features, plan.tags, target, gpus, scheduler)
        failures |= {failure["id"]: failure for failure in failed}
    about |= {"datasets": list(names.values()), "failures": list(failures.values())}
    if failures and not plan.skips_missing:
        return {**about, "tables": {}, "markdown": None}

    lost = [f"Extraction failed for {len(failures):,} of its videos and texts."] * bool(failures)
    sweeps = [replace(sweep, caveats=(*sweep.caveats, *lost)) for sweep in plan.on_datasets(names)]
    results = train_sweeps(sweeps, target, out, gpus, scheduler, report)
    for sweep, result in zip(sweeps, results, strict=True):
        result |= write_tables(result, out / sweep.file.stem)
    with replacing(out / "tables.md") as file:  # with those of earlier calls
        file.write_bytes(b"\n".join(map(Path.read_bytes, sorted(out.glob("*/table.md")))))
    return about | {
        "tables": dict(zip(plan.sweeps, results, strict=True)),
        "markdown": str(out / "tables.md"),
        "failures": [failure for result in results for failure in result["failures"]],
    }


@collector_paused()
def _read(paper: str, path: Path, videos: str | Path | None) -> tuple[Source | None, str]:
    """The source, or else what to get."""
    kinds = kinds_of(paper)
    try:
        source = read_annotations(path)
    except UsageError as error:
        problem = str(error)
    else:
        if (kind := source.annotations.kind) in kinds:
            return with_files(source, videos), ""
        if kind in BENCHMARKS:
            raise UsageError(
                f"{path} is {dataset_kind(kind).title}, which is for "
                f"`reelcache reproduce {BENCHMARKS[kind].paper}`."
            )
        problem = f"{path} holds something else."
    wanted = ", or ".join(
        f"{dataset_kind(k).title}'s {BENCHMARKS[k].layout} from {BENCHMARKS[k].home}" for k in kinds
    )
    return None, f"A folder with {wanted}, and the videos that its README links. {problem}"


def _likeliest_kind(paper: str, tables: Sequence[str]) -> Kind:
    """Without annotations, so that the rest of what is missing can be named."""
    *others, last = kinds_of(paper)
    for kind in others:
        with suppress(UsageError):
            tables_of(kind, tables)
            return kind
    return last


def _check_settings(plan: Plan, gpus: str | None, scheduler: str | None) -> None:
    """A mistyped setting of training should not wait for the extraction."""
    from reelcache.train.lm.tuning import named_settings
    from reelcache.train.registry import create_model

    if not scheduler:
        local_devices(gpus)
    if values := dict(plan.tuning or {}):
        named_settings(values.pop("model"), plan.kind, values)
    for row in {row.folder: row for row, _ in plan.runs}.values():
        create_model(row.model, row.settings, plan.kind)


def _announce(plan: Plan, source: Source, out: Path, downloads: Sequence[str]) -> dict[str, Any]:
    videos, questions = len(source.annotations.media), len(source.annotations.questions)
    sizes = needs.disk_bytes(plan, out)
    notify(
        f"{dataset_kind(plan.kind).title}: {questions:,} questions on {videos:,} videos, and "
        f"{len(plan.runs):,} runs for table {', '.join(plan.sweeps)}. In all, that takes about "
        f"{decimal(sizes['store'])} in the store and {decimal(sizes['out'])} in {out}."
    )
    if downloads:
        notify(f"To be downloaded: {', '.join(downloads)}.")
    counts = {"videos": videos, "questions": questions, "runs": len(plan.runs)}
    return {**counts, "bytes": sizes, "downloads": list(downloads)}


def _download(plan: Plan) -> None:
    """All weights come first, so that a download cannot fail hours into the job."""
    for features in plan.features.values():
        stages = resolve_stages(features.specs)
        settings_by_stage(split_settings(features.settings)[1], stages)


def _tune(source: Source, folder: Path, settings: Mapping[str, Any], gpus: str | None) -> None:
    import torch

    from reelcache.pipelines.tuning import tune_text

    notify(f"Tuning the text encoder into {folder}.")
    values = {"device": local_devices(gpus)[0], **settings}
    tune_text(source, folder, model=values.pop("model"), settings=values)
    torch.cuda.empty_cache()  # a worker takes that GPU next


def _extract(
    source: Source,
    features: Features,
    tags: Path | None,
    store: Store,
    gpus: str | None,
    scheduler: str | None,
) -> tuple[str, list[dict[str, Any]]]:
    """The dataset's name, and the items that failed."""
    from reelcache.pipelines.extraction.command import extract_features

    fingerprints = {name: s.fingerprint for name, s in resolve_stages(features.specs).items()}
    identity = [list(source.annotations.questions), fingerprints, tags and remembered_digest(tags)]
    name = f"{features.label}-{digest_json(identity)[:8]}"
    notify(f"Extracting {', '.join(features.stages)} as the dataset {name}.")
    failures = extract_features(
        source,
        store.location,
        recipe=features.recipe,
        name=name,
        source_name=_SOURCE_NAME,
        stages=features.stages,
        settings=features.settings,
        gpus=gpus,
        scheduler=scheduler,
    )["failures"]
    if tags and not _has_tags(store, name):
        from reelcache.pipelines.exchange import import_features

        failures += import_features(source, tags, store.location, name, source_name=_SOURCE_NAME)[
            "failures"
        ]
    return name, failures


def _has_tags(store: Store, name: str) -> bool:
    data = store.dataset(name)
    return "tags" in data and data.keys("tags").keys() >= data.catalog.media.keys()
