"""`predict`: a run, or zero-shot, applied to a folder or a table of new items."""

import csv
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Kind, Question, Source
from reelcache.features.captions import STAGE as CAPTIONS
from reelcache.features.captions import TRANSCRIPT
from reelcache.features.common.digests import cache_folder
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import StoreError, UsageError, some
from reelcache.features.common.folders import replacing, user_path
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.datasets import read_source, task_of
from reelcache.features.exchange.captions import read as read_captions
from reelcache.features.exchange.subtitles import find as find_subtitles
from reelcache.features.gaps import ids_read
from reelcache.features.store import Feature, Store
from reelcache.features.store.layout import DamageError
from reelcache.features.store.verification import repair_parts
from reelcache.features.tables.table import read_table
from reelcache.pipelines.exchange import read_subtitles
from reelcache.pipelines.extraction.reading import check_times
from reelcache.pipelines.extraction.rows import Extracted
from reelcache.pipelines.new_items import Answerer, Trained, ZeroShot, is_zero_shot
from reelcache.pipelines.pages.moments import Recording, write_timeline
from reelcache.pipelines.pages.rendering import page_path
from reelcache.pipelines.timelines import (
    SharedRows,
    Timeline,
    checked_windows,
    main_file,
    merge_events,
    zero_shot_fps,
)
from reelcache.train.data.batches import GivenArray, Stored, stage_of
from reelcache.train.scored import Scored

# What a row of a prediction file may have, and what all have. Tables spread the lists over p_*.
_COLUMNS = ("id", "video", "video2", "question", "start", "end", "prediction", "probability")
_NEEDED = {"id", "video", "prediction"}
_LISTS = ("choices", "probabilities")


def predict(
    run: str | Path,
    source: str | Path,
    out: str | Path | None = None,
    *,
    classes: str | Sequence[str] = (),
    window: float | None = None,
    hop: float | None = None,
    events: bool = False,
    page: str | Path | None = None,
    store: str | Path | None = None,
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    header: str | Sequence[str] | None = None,
    captions: str | Path | Sequence[str | Path] | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] = (),
    gpus: str | None = None,
) -> dict[str, Any]:
    """Answer for each item of `source`, and write that to `out`, a .csv, .json or .jsonl file.

    `run` is a run's folder, or "zero-shot", which chooses among `classes` or the source's own.
    With `window`, each stretch of so many seconds, one every `hop`, gets an answer. `events` writes
    runs of one answer in their place, and `page` draws both.

    Rows are cached in `store`, by default one in the cache folder. An item that fails is returned
    under "failures", and does not stop the others. A run that was trained on imported words
    takes the new items' from `captions`: tables, and subtitles' files or folders. `settings` may
    give `batch_size`, `precision` and `device`, and where `lm` or an extractor's weights lie if
    they have moved.
    """
    file = _checked(user_path(out)) if out else None
    if window is None and (hop is not None or events or page):
        raise UsageError("--hop, --events and --page need --window SECONDS.")
    windows = None if window is None else checked_windows(window, hop)
    drawing = page_path(page) if page else None
    found = read_source(source, videos, None, columns, needs_answers=False, header=header or ())
    for note in found.notes:
        notify(note)
    check_times(found)
    answerer: Answerer
    if is_zero_shot(run):
        kind, names = _zero_shot_task(found.annotations, classes, source)
        answerer = ZeroShot(
            kind, names, found, settings or {}, gpus, zero_shot_fps(windows) if windows else None
        )
    elif classes:
        raise UsageError("A run knows its classes. --classes is for `predict zero-shot`.")
    else:
        answerer = Trained(run, settings or {}, code, gpus)
    questions = _questions(answerer, found.annotations, source)
    words = [captions] if isinstance(captions, str | Path) else captions or ()
    captioned = _captions(answerer, list(map(user_path, words)), columns, found)
    extraction = answerer.extraction([n for n in answerer.stages if n not in captioned])
    annotations = Annotations(answerer.kind, found.annotations.media, {q.id: q for q in questions})
    asked, timeline = replace(found, annotations=annotations), None
    if windows:
        _check_timeline(answerer, events, captions)
        timeline = Timeline(asked, windows)
        questions = list(timeline.source.annotations.questions.values())
    cache = Store.create(store) if store else _own_cache()
    shared = timeline.shared_stages(extraction.stages) if timeline else {}

    def extract() -> tuple[dict[str, Extracted], dict[str, Extracted]]:
        """The rows of the items or windows, and those of whole recordings."""
        if not timeline:
            return extraction.run(asked, cache), {}
        whole = extraction.run(timeline.recordings, cache, shared)
        others = {name: stage for name, stage in extraction.stages.items() if name not in shared}
        own = extraction.run(timeline.source, cache, others)
        for name, stage in whole.items():  # so that damage costs only the windows that it is in
            lacking = {id for id, key in stage.keys.items() if key not in stage.rows.numbers}
            again = timeline.windows_of(lacking | stage.failures.keys())
            own |= extraction.run(again, cache, {name: extraction.stages[name]})
        return own, whole

    def feature(name: str) -> Stored:
        own, stage = _feature(name, extracted, captioned), shared.get(stage_of(name))
        if not (timeline and stage):
            return own
        return SharedRows(timeline, stage, _feature(name, whole, {}), own)

    extracted, whole = extract()
    try:
        scored, gaps = answerer.score(questions, feature, extraction.device)
    except DamageError:
        notify(f"Some rows in {cache.location} are damaged, and are computed again.")
        for stage in (*extracted.values(), *whole.values()):
            repair_parts(cache, stage.rows.parts, set(stage.keys.values()))
        extracted, whole = extract()
        scored, gaps = answerer.score(questions, feature, extraction.device)

    rows = _rows(scored, timeline) if scored else []
    recordings = _recordings(timeline, rows) if timeline else []
    merged = [event for recording in recordings for event in recording.events]
    if file and scored:
        with replacing(_checked(file)) as scratch:  # again, since extraction may have taken hours
            _write(scratch, file.suffix.lower(), merged if events else rows, scored)
    failures = {
        question.id: f"{id} has no {stage}: {reasons[id]}"
        for stage, reasons in gaps.items()
        for question in questions
        for id in ids_read(question, answerer.stages[stage].per)
        if id in reasons
    }
    failures = timeline.with_failures(failures) if timeline else failures
    counts = {name: _counts(stage, whole.get(name)) for name, stage in extracted.items()}
    partial = [
        f"{count['absent']:,} items have no {stage}, and are judged without it."
        for stage, count in counts.items()
        if count["absent"] and stage in answerer.stages and stage not in gaps
    ]
    if drawing and recordings:
        write_timeline(drawing, answerer.name, recordings, answerer.warnings + partial)
    return {
        "predictions": rows,
        **({"events": merged, "page": str(page) if page and rows else None} if timeline else {}),
        "out": str(file) if file and scored else None,
        "stages": counts,
        "failures": [{"id": id, "reason": reason} for id, reason in failures.items()],
        "warnings": answerer.warnings + partial,
    }


def _zero_shot_task(
    found: Annotations, classes: str | Sequence[str], source: object
) -> tuple[Kind, Sequence[str]]:
    task = task_of(found.kind)
    given = classes.split(",") if isinstance(classes, str) else classes
    names = list(dict.fromkeys(filter(None, map(str.strip, given))))
    if task.target in ("choice", "video"):
        if names:
            raise UsageError(f"{source} holds {task.description}, so --classes has no use.")
        return found.kind, ()
    has_classes = task.target == "class" and task.has_names
    if has_classes and not names:
        names = list(task.classes(found.questions.values()))
    if len(names) < 2:
        raise UsageError("Name two or more classes to choose among, as in --classes dog,cat.")
    return found.kind if has_classes else "classification", names


def _check_timeline(answerer: Answerer, events: bool, captions: object) -> None:
    task = task_of(answerer.kind)
    if task.videos > 1 or captions:
        raise UsageError("--window takes neither pairs of videos nor --captions.")
    if events and not task.has_names:
        raise UsageError("This run predicts a number, which makes no events. Leave out --events.")


def _recordings(timeline: Timeline, rows: Sequence[Mapping[str, Any]]) -> list[Recording]:
    by_id, recordings = {row["id"]: row for row in rows}, []
    for ids in timeline.by_recording.values():
        if own := [by_id[id] for id in ids if id in by_id]:
            [segment] = timeline.source.annotations.questions[ids[0]].media
            events = merge_events(own) if "choices" in own[0] else []
            recordings.append(Recording(main_file(timeline.source.files[segment]), own, events))
    return recordings


def _own_cache() -> Store:
    """It holds nothing that cannot be computed again, so one that does not open is begun anew."""
    folder = cache_folder() / "predictions"
    with suppress(StoreError, UsageError):
        return Store.create(folder)
    shutil.rmtree(folder, ignore_errors=True)
    return Store.create(folder)


def _feature(
    name: str,
    extracted: Mapping[str, Extracted],
    captions: Mapping[str, Mapping[str, Row | Absent | Failure]],
) -> Stored:
    stage, _, array = name.partition(".")
    if stage not in extracted:
        return GivenArray(captions.get(stage, {}), array)
    rows, keys, failures, _ = extracted[stage]
    return Feature(stage, array or (rows.schema[0][0] if rows.schema else ""), rows, keys, failures)


def _counts(stage: Extracted, whole: Extracted | None) -> dict[str, int]:
    """A recording whose windows share one row counts once."""
    absent = sum(key not in stage.rows.numbers for key in stage.keys.values())
    stored, computed = len(stage.keys) - absent, stage.computed
    if whole:
        stored += sum(key in whole.rows.numbers for key in whole.keys.values())
        computed += whole.computed
    return {
        "computed": computed,
        "cached": stored - computed,
        "absent": absent,
        "failed": len(stage.failures),
    }


def _checked(out: Path) -> Path:
    """Only earlier predictions are replaced, so that a slip cannot cost a table of labels."""
    if out.suffix.lower() not in (".csv", ".json", ".jsonl"):
        raise UsageError(f"--out must end in .csv, .json or .jsonl, and {out} does not.")
    out = out.parent.resolve() / out.name if ".." in out.parts else out  # new/.. is not there yet
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Give a file.")
    if out.exists() and out.stat().st_size and not _is_prediction_file(out):
        raise UsageError(f"{out} exists, and is not as `predict` writes it. Give another --out.")
    return out


def _is_prediction_file(path: Path) -> bool:
    """Not so one with a further column, which may be someone's corrections."""
    suffix = path.suffix.lower()
    with (
        suppress(ValueError, AttributeError, TypeError, RecursionError, csv.Error),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        if suffix == ".csv":
            lines = csv.reader(file)
            header = next(lines, [])
            names = {name for name in header if not name.startswith("p_")}
            return _NEEDED <= names <= {*_COLUMNS} and all(len(n) <= len(header) for n in lines)
        rows = json.load(file) if suffix == ".json" else list(map(json.loads, file))
        return isinstance(rows, list) and all(
            _NEEDED <= row.keys() <= {*_COLUMNS, *_LISTS} for row in rows
        )
    return False


def _captions(
    answerer: Answerer, paths: Sequence[Path], columns: Mapping[str, str] | None, found: Source
) -> dict[str, Mapping[str, Row | Absent | Failure]]:
    """The new items' rows of the imported stages of words that the run reads."""
    imported = {name for name, record in answerer.stages.items() if record.origin == "imported"}
    spoken = [path for path in paths if find_subtitles([path])]
    given = {CAPTIONS: [path for path in paths if path not in spoken], TRANSCRIPT: spoken}
    if len(read := imported & given.keys()) == 1:  # its reader says what is wrong with a file
        given = {read.pop(): list(paths)}
    words: dict[str, Mapping[str, Row | Absent | Failure]] = {}
    for stage, own in given.items():
        if own and stage not in imported:
            raise UsageError(
                f"{answerer.name} reads no imported captions, so --captions has no use."
            )
        if stage not in imported:
            continue
        if not own:
            what = "captions. Give a table of" if stage == CAPTIONS else "subtitles. Give"
            raise UsageError(f"This run reads imported {what} the new items' with --captions.")
        if stage == CAPTIONS:
            incoming = read_captions([read_table(p, columns) for p in own], found.annotations)
        else:
            incoming = read_subtitles(own, found, None)
        words[stage] = rows = {id: row for _, id, row in incoming.arrivals}
        if lacking := sorted(id for id, row in rows.items() if isinstance(row, Absent)):
            notify(f"{own[0]} has no captions for {len(lacking):,} items: {some(lacking, 3)}.")
    return words


def _questions(answerer: Answerer, found: Annotations, source: object) -> list[Question]:
    """The source's rows as the answerer takes them, without any answers."""
    task = task_of(answerer.kind)
    reads_text = any(stage.per == "text" for stage in answerer.stages.values())
    is_alike = found.kind == answerer.kind
    given = answerer.questions(found) if is_alike else list(found.questions.values())
    if not task_of(found.kind).has_text:
        given = [*given, *found.unlisted()]
    questions = []
    for question in given:
        choices = question.choices if task.target == "choice" else ()
        posed = answerer.pose(
            Question(
                question.id, "test", question.text, question.media, choices, None, question.type
            )
        )
        lacks_words = not posed.text and (reads_text or (task.has_text and task.videos == 1))
        if (
            lacks_words
            or len(posed.media) != task.videos
            or (task.target == "choice" and not choices)
        ):
            raise UsageError(
                f"This run was trained on {task.description}, and {source} holds "
                f"{task_of(found.kind).description}. Give a table with the columns that it was "
                "trained on; the answers may be left out."
            )
        questions.append(posed)
    return questions


def _rows(scored: Scored, timeline: Timeline | None) -> list[dict[str, Any]]:
    rows = []
    for question, answer in zip(scored.questions, scored.answers(), strict=True):
        row: dict[str, Any] = {"id": question.id}
        row |= zip(("video", "video2"), question.media, strict=False)
        row |= {"question": question.text} if question.text else {}
        if timeline:
            recording, start, end = timeline.windows[question.media[0]]
            row |= {"video": recording.id, "start": start, "end": end}
        rows.append({**row, **answer})
    return rows


def _write(out: Path, suffix: str, rows: Sequence[Mapping[str, Any]], scored: Scored) -> None:
    if suffix != ".csv":
        lines = [json.dumps(row) for row in rows]
        text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
        out.write_text(text + "\n", encoding="utf-8")
        return
    first = [name for name in _COLUMNS if name in _NEEDED or any(name in row for row in rows)]
    is_spread = rows and "probabilities" in rows[0] and scored.task.lists_all(len(scored.classes))
    width = scored.scores.shape[1] if is_spread else 0
    header = [*first, *(f"p_{name}" for name in (scored.classes or range(width))[:width])]

    def cells(row: Mapping[str, Any]) -> list[Any]:
        if isinstance(row["prediction"], list):
            row = {**row, "prediction": scored.task.text(row["prediction"])}
        return [*map(row.get, first), *[*row.get("probabilities", ()), *[""] * width][:width]]

    write_csv(out, header, map(cells, rows))
