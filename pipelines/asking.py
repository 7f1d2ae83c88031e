"""`ask`: one question on videos that are in no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.stages import Job, MediaItem, Stage, resolve_stages
from reelcache.features.annotations import Box, Media, MediaFiles, Question
from reelcache.features.captions import STAGE as CAPTIONS
from reelcache.features.common.errors import MediaError, UsageError, some, unknown
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.common.user_code import trusted_files
from reelcache.features.corrections import check_rows
from reelcache.features.datasets import task_of
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.datasets.files import frame_files
from reelcache.features.store import StageRecord
from reelcache.features.store.commits import changed_settings
from reelcache.pipelines.extraction.plan import recorded_revisions, stage_records
from reelcache.pipelines.pages import write_answer
from reelcache.pipelines.pages.rendering import page_path
from reelcache.train.inference import predict
from reelcache.train.loop.machine import find_device
from reelcache.train.runs.folder import Run


def ask(
    run: str | Path,
    video: str | Path,
    video2: str | Path | None = None,
    *,
    question: str = "",
    choices: Sequence[str] = (),
    box: str | Box | None = None,
    box2: str | Box | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Answer with a trained run. `out` is an HTML page that shows how.

    `settings` may name the `device`, and where `lm` or an extractor's weights lie if they moved.
    """
    settings = dict(settings or {})
    opened = Run.open(run).with_text_model(settings.pop("lm", None))
    page = page_path(out) if out else None
    paths = [Path(path) for path in (video, video2) if path is not None]
    # One file may show both objects.
    ids = [f"{paths[0]} (1)", f"{paths[0]} (2)"] if video == video2 else map(str, paths)
    videos = dict(zip(ids, paths, strict=True))
    asked = Question(
        "question", "", question.strip(), tuple(videos), tuple(map(str.strip, choices))
    )
    _check(opened, asked, videos, box2)
    items = _media_items(videos, [box, box2])
    names = opened.stages if page else opened.scoring_stages
    device = str(find_device(settings.pop("device", "auto")))
    rows = _extract(rebuild_stages(opened, list(names), settings, code), items, asked, device)
    prediction = predict(opened, asked, rows, code)
    if page:
        boxes = {item.id: item.box for item in items}
        write_answer(page, opened, asked, prediction, videos, rows, boxes)
    best = max(range(len(prediction["scores"])), key=prediction["scores"].__getitem__)
    answer = prediction["choices"][best]
    return {"answer": answer, "prediction": best, **prediction, "warnings": run_warnings(opened)}


def run_warnings(run: Run) -> list[str]:
    return list(run.result["warnings"]) if run.is_finished else ["The run is unfinished."]


def _check(run: Run, asked: Question, videos: Mapping[str, Path], box2: object) -> None:
    for path in videos.values():
        if not (path.is_file() or frame_files(path)):
            raise UsageError(
                f"{path} is a folder, and not one of frames. `reelcache predict` takes it."
                if path.is_dir()
                else f"There is no file {path}."
            )
    if task_of(run.kind).videos == 2:
        if asked.choices:
            raise UsageError(f"{run.model} chooses between two videos, so it takes no --choice.")
    elif run.record.classes:
        if asked.choices or len(videos) > 1:
            raise UsageError(f"{run.model} takes one video and no --choice: it knows its answers.")
        if bool(asked.text) != task_of(run.kind).has_text:
            raise UsageError(
                "This run labels a video, and takes no --question."
                if asked.text
                else "Give the question with --question."
            )
    elif len(videos) > 1 or len(asked.choices) < 2 or not all(asked.choices):
        raise UsageError(f"{run.model} takes one video and at least two --choice options.")
    if box2 and len(videos) < 2:
        raise UsageError("--box2 marks the object in a second video, and there is none.")
    if not asked.text and any(run.stages[name].per == "text" for name in run.scoring_stages):
        raise UsageError("Give the question with --question.")


def _media_items(videos: Mapping[str, Path], boxes: Sequence[str | Box | None]) -> list[MediaItem]:
    media = {}
    for id, given in zip(videos, boxes, strict=False):
        written = given if isinstance(given, str) else ",".join(map(str, given or ()))
        box = parse_box(written) if written else None
        if written and not box:
            raise UsageError(
                f"{written!r} is not a box. Give left, top, right and bottom as fractions of the "
                "frame, such as 0.25,0.1,0.75,0.9."
            )
        media[id] = Media(id, box=box)
    fitted, notes = fit_boxes(media)
    for note in notes:
        notify(note)
    return [MediaItem(id, MediaFiles(path), {}, fitted[id].box) for id, path in videos.items()]


def rebuild_stages(
    run: Run, names: Sequence[str], settings: Mapping[str, Any], code: Sequence[str | Path]
) -> dict[str, Stage]:
    """The stages that made the run's features. Equal fingerprints prove that they are the same."""
    known = run.stages | run.record.upstream
    check_rows(run.dataset, known, names)
    records: dict[str, StageRecord] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in known or not known[name].recipe:
            raise UsageError(
                f"The run's {name} features were imported, so they cannot be computed for a new "
                "video. "
                + (
                    "`reelcache predict --captions FILE` takes a table of them."
                    if name == CAPTIONS
                    else "Train on a dataset made by `reelcache extract`."
                )
            )
        records[name] = known[name]
        pending += known[name].inputs.keys() - records.keys()
    specs = {name: _trusted_spec(record, code) for name, record in records.items()}
    for assignment, value in settings.items():
        stage, _, key = assignment.rpartition(".")
        if stage not in known:
            raise unknown("stage", stage, known)
        if stage in specs:
            specs[stage][key] = str(value)
    own_files = [spec["extractor"] for spec in specs.values() if ":" in spec["extractor"]]
    stages = resolve_stages(specs, recorded_revisions(records.values()), own_code=bool(own_files))
    for name, record in stage_records(stages).items():
        if record.fingerprint != records[name].fingerprint:
            raise UsageError(
                f"{name} here is not the one that the run was trained on: "
                f"{some(changed_settings(records[name], record), 3)}. Name the original weights "
                f"with --set {name}.weights=PATH."
            )
    return stages


def _trusted_spec(record: StageRecord, code: Sequence[str | Path]) -> dict[str, Any]:
    """A run may come from anyone, so an extractor of its own runs only from a file in `code`."""
    file, is_own, name = str(record.recipe.get("extractor")).rpartition(":")
    if is_own:
        [trusted] = trusted_files([(file, str(record.identity.get("source")))], code)
        name = f"{trusted}:{name}"
    return {**record.recipe, "extractor": name}


def _extract(
    stages: Mapping[str, Stage], items: Sequence[MediaItem], asked: Question, device: str
) -> dict[str, dict[str, Row | Absent | Failure]]:
    jobs = []
    for per, group in (("media", items), ("text", asked.texts)):
        if wanted := frozenset(name for name, stage in stages.items() if stage.per == per):
            jobs += [Job(item, wanted) for item in group]
    rows: dict[str, dict[str, Row | Absent | Failure]] = {name: {} for name in stages}
    with Engine(stages, device, decoders=len(items)) as engine:
        for item, stage, result in engine.run(jobs):
            if isinstance(result, Failure):
                raise MediaError(f"Cannot compute {stage} of {item.id}: {result.reason}")
            rows[stage][item.id] = result
    return rows
