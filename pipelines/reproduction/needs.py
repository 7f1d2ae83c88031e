"""All that a reproduction lacks, found before any work and without torch or the network."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.filesize import decimal

from reelcache.extract.registry import build_extractor
from reelcache.extract.stages import resolve_stages
from reelcache.features.common.digests import cache_folder
from reelcache.features.common.errors import UsageError, some
from reelcache.features.datasets import dataset_kind
from reelcache.features.store import Store
from reelcache.features.store.storage import LocalStorage
from reelcache.features.weights.library import DownloadNeeded, Library
from reelcache.pipelines.diagnosis import check_store, nearest_folder
from reelcache.pipelines.extraction.plan import stage_records
from reelcache.pipelines.reproduction.plan import BENCHMARKS, Plan
from reelcache.pipelines.sweep.command import RUNS
from reelcache.pipelines.training import check_vacant, refuse_linked_folders

# Bytes at the published widths. A long test in tests/pipelines/test_reproduce.py measures them.
_VIDEO_BYTES = {
    "mcr": {"appearance": 527_000, "motion": 35_000, "detections": 10_000, "objects": 660_000},
    "pacs": {"image": 2_000, "motion": 33_000, "audio": 4_000, "audioclip": 5_000}
    | {"clip_image": 2_000, "clip_frames": 9_000},
}
_CHARACTER_BYTES = {  # of a question with one of its choices
    "mcr": {"text": 450, "glove": 170, "parses": 5},
    "pacs": {"text": 530, "clip_text": 33},
}
_TAG_BYTES = 20_000  # for a video, if it has five tags
_ENCODER_BYTES = 440_000_000  # BERT's own size
_RUN_BYTES = {"nextqa": 52_000_000, "causal-vidqa": 33_000_000, "pacs": 5_000_000}  # on average
_SCORED_BYTES = 600  # in a run, for each question that it answers
_ROLES = {"train_split": "train", "select_split": "train", "report_split": "val"}  # by default


def check(plan: Plan, store: Store, out: Path, checks_disk: bool, unread: str = "") -> list[str]:
    """Raises one error that names all that is missing. Returns the models to be downloaded."""
    weights, downloads = _missing_weights(plan)
    places = list(_unusable_places(store, out))
    missing = [*filter(None, [unread]), *_missing_inputs(plan), *weights, *places]
    if checks_disk and not places:
        missing += _missing_space(plan, store, out, has_weights=not (weights or downloads))
    if missing:
        later = f"\nThese then download by themselves: {', '.join(downloads)}." * bool(downloads)
        listed = "".join(f"\n- {line}" for line in missing)
        raise UsageError(f"Nothing was started, since this is missing:{listed}{later}")
    return downloads


def _missing_inputs(plan: Plan) -> Iterator[str]:
    """Splits, videos and tags."""
    if plan.source is None:
        return
    annotations, benchmark = plan.source.annotations, BENCHMARKS[plan.kind]
    has_sets = bool(dataset_kind(plan.kind).question_sets)
    have = {(q.split, q.type * has_sets) for q in annotations.questions.values() if q.is_labelled}
    needed = {
        (row.settings.get(role) or split, str(row.settings.get("task", "qa")) * has_sets)
        for row, _ in plan.runs
        for role, split in _ROLES.items()
    }
    needed = {(str(split), task.removeprefix("binary-")) for split, task in needed}
    if lacking := [" ".join(each).strip() for each in sorted(needed - have)]:
        cut = " Or --items and skip_missing leave too few videos." * plan.is_cut
        yield f"Questions with answers in {some(lacking, 9)}. Get them from {benchmark.home}.{cut}"
    if plan.lacking:
        yield (
            f"{len(plan.lacking):,} of {len(annotations.media):,} videos, in {plan.source.videos}: "
            f"{some(plan.lacking, 3)}. The README of {benchmark.home} links them. --videos names "
            "their folder, and --set skip_missing=true leaves their questions out."
        )
    if plan.tags and not plan.tags.is_file():
        yield (
            f"{plan.tags}, the vectors of tags such as [person_1]. It is among the visual features "
            f"that the README of {benchmark.home} links."
        )


def _missing_weights(plan: Plan) -> tuple[list[str], list[str]]:
    """What the user has to get, and the models that download by themselves."""
    problems, downloads = list[str](), list[str]()
    for features in plan.features.values():
        for stage, spec in features.specs.items():
            library = Library(features.name_of(stage), {}, may_download=False)
            try:
                build_extractor(stage, spec)[1].locate(library)
            except DownloadNeeded:
                downloads.append(str(spec.get("model", stage)))
            except UsageError as error:
                problems.append(str(error))
    return list(dict.fromkeys(problems)), list(dict.fromkeys(downloads))


def _unusable_places(store: Store, out: Path) -> Iterator[str]:
    if (found := check_store(store.location)).status == "problem" or "read-only" in found.detail:
        yield f"A store to write to: {found.detail}"
    try:
        if out.resolve().is_relative_to(Path(store.location).resolve()):
            raise UsageError(f"{out} lies in the store. Give --out a folder of its own.")
        if not (out / RUNS).is_dir():
            check_vacant(out)
        refuse_linked_folders(out)
        if not os.access(nearest_folder(out), os.W_OK):
            raise UsageError(f"you cannot write to {nearest_folder(out)}.")
    except UsageError as error:
        yield f"A folder for the results: {error}"


def disk_bytes(plan: Plan, out: Path, store: Store | None = None) -> dict[str, int]:
    """What the job adds to the store and to --out. Rows in `store` are taken to be the job's."""
    if plan.source is None:
        return {"store": 0, "out": 0}
    annotations = plan.source.annotations
    questions, videos = annotations.questions.values(), len(annotations.media)
    asked = {(q.text, q.choices or ("",)) for q in questions}
    texts = sum(len(choices) for _, choices in asked)
    characters = sum(len(text) + len(choice) for text, choices in asked for choice in choices)
    has_tags = store and any(stage == "tags" for stage, _ in store.fingerprints())
    sizes = {"tags": _TAG_BYTES * videos if plan.tags and not has_tags else 0}
    for features in plan.features.values():
        records = stage_records(resolve_stages(features.specs)) if store else {}
        by_video, by_character = _VIDEO_BYTES[features.recipe], _CHARACTER_BYTES[features.recipe]
        for stage in features.stages:
            name = features.name_of(stage)
            size = by_video.get(name, 0) * videos + by_character.get(name, 0) * characters
            if store and not (stage == "text" and plan.tuning):
                stored = len(store.rows_of(stage, records[stage]).numbers)
                size = round(size * max(0, 1 - stored / (videos if name in by_video else texts)))
            sizes[name] = size
    scored = sum(question.split != "train" for question in questions)
    runs = len(plan.runs) * (_RUN_BYTES[plan.kind] + _SCORED_BYTES * scored)
    if store:
        runs = max(0, runs - sum(file.stat().st_size for file in (out / RUNS).rglob("*")))
    return {"store": sum(sizes.values()), "out": runs + _ENCODER_BYTES * bool(plan.tuning)}


def _missing_space(plan: Plan, store: Store, out: Path, has_weights: bool) -> list[str]:
    """Training keeps a copy of an object store's rows in the cache."""
    is_local = isinstance(store.storage, LocalStorage)
    places = {"store": Path(store.location) if is_local else cache_folder(), "out": out}

    def shortages(sizes: Mapping[str, int]) -> list[str]:
        disks = defaultdict(list)
        for name, place in places.items():
            disks[nearest_folder(place).stat().st_dev].append(name)
        lines = []
        for names in disks.values():
            free = shutil.disk_usage(nearest_folder(places[names[0]])).free
            if free < (size := sum(sizes[name] for name in names)):
                lines.append(
                    f"Disk space: about {decimal(size)} for "
                    f"{' and '.join(str(places[name]) for name in names)}, and {decimal(free)} is "
                    "free. This is an estimate, and --ignore-disk starts all the same."
                )
        return lines

    lines = shortages(disk_bytes(plan, out))
    # Only then is it worth the time to count what an earlier call has written.
    is_begun = lines and has_weights and store.exists()
    return shortages(disk_bytes(plan, out, store)) if is_begun else lines
