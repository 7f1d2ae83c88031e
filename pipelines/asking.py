"""`ask`: one question on videos that are in no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reelcache.features.annotations import Annotations, Box, Media, MediaFiles, Question, Source
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.media_files import frame_files
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Absent, Row
from reelcache.features.datasets import task_of
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.features.store import Store
from reelcache.pipelines.new_items import Extraction, run_warnings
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

    `settings` are those of `predict`.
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
    media = _boxed(videos, [box, box2])
    files = {id: MediaFiles(path) for id, path in videos.items()}
    found = Source(Annotations(opened.kind, media, {asked.id: asked}), files, Path())
    names = list(opened.stages if page else opened.scoring_stages)
    settings["device"] = str(find_device(settings.get("device", "auto")))  # one is enough
    rows = _rows(Extraction.of_run(opened, names, settings, code), found)
    prediction = predict(opened, asked, rows, code)
    if page:
        boxes = {id: item.box for id, item in media.items()}
        write_answer(page, opened, asked, prediction, videos, rows, boxes)
    best = max(range(len(prediction["scores"])), key=prediction["scores"].__getitem__)
    answer = prediction["choices"][best]
    return {"answer": answer, "prediction": best, **prediction, "warnings": run_warnings(opened)}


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


def _boxed(videos: Mapping[str, Path], boxes: Sequence[str | Box | None]) -> dict[str, Media]:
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
    return fitted


def _rows(extraction: Extraction, found: Source) -> dict[str, dict[str, Row | Absent]]:
    """By stage and id. Nothing is kept on disk."""
    rows = {}
    with TemporaryDirectory() as folder:
        for stage, extracted in extraction.run(found, Store.create(folder)).items():
            for id, reason in extracted.failures.items():
                raise MediaError(f"Cannot compute {stage} of {id}: {reason}")
            rows[stage] = {id: extracted.rows.read(key) for id, key in extracted.keys.items()}
    return rows
