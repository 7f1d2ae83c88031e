"""`ask`: one question on videos that are in no store."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any, cast

import numpy as np

from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import settings_by_stage, split_settings
from reelcache.extract.extractors.captions.captioner import Captioner
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Frames
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import (
    Annotations,
    Box,
    Kind,
    Media,
    MediaFiles,
    Question,
    Source,
)
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.media_files import frame_files
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.datasets import task_of
from reelcache.features.datasets.boxes import fit_boxes, parse_box
from reelcache.pipelines.new_items import Answerer, Trained, ZeroShot, is_zero_shot
from reelcache.pipelines.pages import write_answer
from reelcache.pipelines.pages.rendering import page_path
from reelcache.pipelines.recipes import check_settings, with_settings
from reelcache.train.inference import prediction_of
from reelcache.train.loop.machine import find_device, on_device
from reelcache.train.probe.zero_shot import ZERO_SHOT
from reelcache.train.runs.folder import Run

_VLM = "vlm"  # the name of its settings
_VLM_SPEC = {"extractor": "captions", "count": 1, "stills": 4, "sentences": 3, "most_tokens": 96}


def ask(
    run: str | Path,
    video: str | Path,
    video2: str | Path | None = None,
    *,
    question: str = "",
    choices: Sequence[str] = (),
    box: str | Box | None = None,
    box2: str | Box | None = None,
    vlm: str | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Answer with a run, or with "zero-shot". `out` is an HTML page that shows how.

    Zero-shot puts the question to the vision-language model `vlm`, if one is named. That also
    answers without choices. `settings` are those of `predict`.
    """
    page = page_path(out) if out else None
    paths = [Path(path) for path in (video, video2) if path is not None]
    # One file may show both objects.
    ids = [f"{paths[0]} (1)", f"{paths[0]} (2)"] if video == video2 else map(str, paths)
    videos = dict(zip(ids, paths, strict=True))
    asked = Question(
        "question", "", question.strip(), tuple(videos), tuple(map(str.strip, choices))
    )
    _check_files(videos, box2)
    media, files = _boxed(videos, [box, box2]), {id: MediaFiles(p) for id, p in videos.items()}
    settings = dict(settings or {})
    device = settings["device"] = str(find_device(settings.get("device", "auto")))  # one is enough
    rows: dict[str, dict[str, Row | Absent]] = {}
    warnings: list[str] = []
    shown: Run | str
    if vlm is not None:
        if not is_zero_shot(run):
            raise UsageError("A run answers by itself. --vlm is for `ask zero-shot`.")
        if video2 or box or not asked.text or (page and not choices):
            raise UsageError(
                "--vlm takes one video without --box, and a --question. --out also needs --choice."
            )
        kind, shown = "choices", vlm
        if choices:
            _check_question(vlm, kind, (), asked, reads_text=True)
        prediction = _by_vlm(vlm, asked, paths[0], settings)
        if not choices:
            return {**prediction, "warnings": warnings}
    else:
        found = Source(Annotations("media", media), files, Path())
        answerer, asked, shown = _answerer(run, asked, found, settings, code)
        kind, warnings = answerer.kind, answerer.warnings
        names = list(shown.stages if page and isinstance(shown, Run) else answerer.stages)
        found = replace(found, annotations=Annotations(kind, media, {asked.id: asked}))
        rows = answerer.extraction(names).rows(found)
        prediction = answerer.predict(asked, rows, device)
    if page:
        boxes = {id: item.box for id, item in media.items()}
        write_answer(page, shown, asked, prediction, videos, rows, boxes)
    return {**_worded(kind, prediction), "warnings": warnings}


def _answerer(
    run: str | Path,
    asked: Question,
    found: Source,
    settings: Mapping[str, Any],
    code: Sequence[str | Path],
) -> tuple[Answerer, Question, Run | str]:
    """With the question as it takes it, and what a page is headed with."""
    if not is_zero_shot(run):
        trained = Trained(run, settings, code)
        reads_text = any(stage.per == "text" for stage in trained.stages.values())
        _check_question(trained.name, trained.kind, trained.classes, asked, reads_text)
        return trained, asked, trained.run
    kind = "pairs" if len(asked.media) > 1 else "choices"
    _check_question(ZERO_SHOT, kind, (), asked, reads_text=kind == "pairs")
    if asked.text:
        return ZeroShot(kind, (), found, settings), asked, ZERO_SHOT
    labeller = ZeroShot("classification", asked.choices, found, settings)
    return labeller, asked._replace(choices=()), ZERO_SHOT


def _by_vlm(model: str, asked: Question, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The captioner, with the question as its prompt. Choices are scored by their letters."""
    if len(asked.choices) > len(ascii_uppercase):
        raise UsageError(f"--vlm takes at most {len(ascii_uppercase)} choices.")
    letters = ascii_uppercase[: len(asked.choices)]
    options = [f"{letter}. {text}" for letter, text in zip(letters, asked.choices, strict=True)]
    prompt = "\n".join([asked.text, *options, *["Answer with the letter."] * bool(options)])
    given, engine_settings = split_settings(settings)
    device = find_device(given.pop("device"))
    specs = with_settings({_VLM: {**_VLM_SPEC, "model": model}}, given)
    check_settings(given, specs)
    stages = resolve_stages({_VLM: specs[_VLM] | {"count": 1, "prompt": prompt}})
    runtime = Runtime(_VLM, device, settings_by_stage(engine_settings, stages)[_VLM])
    captioner = cast(Captioner, stages[_VLM].extractor())
    with on_device(device), closing(runtime), DecoderPool(1) as pool:
        writer = captioner.load(stages[_VLM].weights, runtime)
        if not writer.takes_prompts:
            raise UsageError(f"{model} has no chat template, so it cannot be asked a question.")
        [frames] = pool.submit(path, [captioner.request(writer)]).result().values()
        if isinstance(frames, Absent | Failure):
            raise MediaError(f"Cannot read the frames of {path}: {frames.reason}")
        assert isinstance(frames, Frames)
        stills_1SHW3 = frames.pixels[frames.positions.T]
        if letters:
            scores_1K = writer.score_letters(stills_1SHW3, letters)
            return prediction_of("choices", asked.choices, scores_1K)
        [[text]] = writer.write([stills_1SHW3], captioner.is_complete)
    return {"answer": captioner.shortened(text)}


def _worded(kind: Kind, prediction: Mapping[str, Any]) -> dict[str, Any]:
    task, scores_K = task_of(kind), np.array(prediction["scores"])
    answer = task.answer(scores_K, prediction["choices"])
    if "probabilities" not in answer:  # a number
        return {"answer": answer["prediction"]}
    place = {"prediction": int(scores_K.argmax())} if task.is_exclusive else {}
    return {"answer": answer["prediction"], **place, **prediction}


def _check_files(videos: Mapping[str, Path], box2: object) -> None:
    for path in videos.values():
        if not (path.is_file() or frame_files(path)):
            raise UsageError(
                f"{path} is a folder, and not one of frames. `reelcache predict` takes it."
                if path.is_dir()
                else f"There is no file {path}."
            )
    if box2 and len(videos) < 2:
        raise UsageError("--box2 marks the object in a second video, and there is none.")


def _check_question(
    name: str, kind: Kind, classes: Sequence[str], asked: Question, reads_text: bool
) -> None:
    if task_of(kind).videos == 2:
        if asked.choices:
            raise UsageError(f"{name} chooses between two videos, so it takes no --choice.")
    elif classes:
        if asked.choices or len(asked.media) > 1:
            raise UsageError(f"{name} takes one video and no --choice: it knows its answers.")
        if bool(asked.text) != task_of(kind).has_text:
            raise UsageError(
                "This run labels a video, and takes no --question."
                if asked.text
                else "Give the question with --question."
            )
    elif len(asked.media) > 1 or len(asked.choices) < 2 or not all(asked.choices):
        raise UsageError(f"{name} takes one video and at least two --choice options.")
    if reads_text and not asked.text:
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
