"""`predict`: a run applied to a folder or a table of new items."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from reelcache.features.annotations import Annotations, Question
from reelcache.features.captions import STAGE as CAPTIONS
from reelcache.features.common.digests import cache_folder
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Failure
from reelcache.features.datasets import read_source, task_of
from reelcache.features.exchange.captions import read as read_captions
from reelcache.features.exchange.incoming import Incoming
from reelcache.features.gaps import ids_read
from reelcache.features.store import DatasetWriter, Store
from reelcache.features.tables.table import read_table
from reelcache.pipelines.asking import rebuild_stages, run_warnings
from reelcache.pipelines.cluster.local import local_devices
from reelcache.pipelines.extraction.command import extract_source
from reelcache.train.inference import input_plan, load_run, score_stored
from reelcache.train.model import Model
from reelcache.train.runs.folder import Run
from reelcache.train.scored import BEST_KEPT, MOST_KEPT, Scored


def predict(
    run: str | Path,
    source: str | Path,
    out: str | Path | None = None,
    *,
    store: str | Path | None = None,
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    captions: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] = (),
    gpus: str | None = None,
) -> dict[str, Any]:
    """Answer for each item of `source`, and write that to `out`, a .csv, .json or .jsonl file.

    Features are kept in `store`, by default one in the cache folder. An item that fails is
    returned under "failures", and does not stop the others. A run that was trained on imported
    captions takes the new items' from the table `captions`.
    """
    settings = dict(settings or {})
    opened = Run.open(run).with_text_model(settings.pop("lm", None))
    file = _checked(user_path(out)) if out else None
    device = settings.pop("device", None) or local_devices(gpus)[0]
    found = read_source(source, videos, None, columns, needs_answers=False)
    model, network = load_run(opened, code)
    questions = _questions(opened, model, found.annotations, source)
    captioned = _captions(opened, captions, columns, found.annotations)
    computed = [name for name in opened.scoring_stages if not (captioned and name == CAPTIONS)]
    stages = rebuild_stages(opened, computed, settings, code)

    store = store or cache_folder() / "predictions"
    origin = [str(user_path(source).resolve()), [stage.fingerprint for stage in stages.values()]]
    name = f"predicted-{digest_json(origin)[:12]}"
    annotations = Annotations(opened.kind, found.annotations.media, {q.id: q for q in questions})
    asked = replace(found, annotations=annotations)
    extracted = extract_source(asked, stages, store, name, source=source, replace=True, gpus=gpus)
    if captioned:
        plan = captioned.stages[CAPTIONS]
        with DatasetWriter(Store.open(store), name, annotations, replace=True) as writer:
            writer.add_stage(CAPTIONS, plan.identity, plan.per, {"imported": True})
            for stage, id, row in captioned.arrivals:
                if not isinstance(row, Failure):
                    writer.add(stage, id, row)

    data, read = Store.open(store).dataset(name), input_plan(opened, model)
    whole, gaps = read.gaps(questions, read.scoring, data)
    scored = score_stored(opened, model, network, whole, data, device) if whole else None
    rows = _rows(scored) if scored else []
    if file and scored:
        _write(file, rows, scored)
    failures = {
        question.id: f"{id} has no {stage}: {reasons[id]}"
        for stage, reasons in gaps.items()
        for question in questions
        for id in ids_read(question, read.stages[stage].per)
        if id in reasons
    }
    partial = [
        f"{counts['absent']:,} items have no {stage}, and are judged without it."
        for stage, counts in extracted["stages"].items()
        if counts["absent"] and stage in read.stages and stage not in gaps
    ]
    return {
        "predictions": rows,
        "out": str(file) if file and scored else None,
        "stages": extracted["stages"],
        "failures": [{"id": id, "reason": reason} for id, reason in failures.items()],
        "warnings": run_warnings(opened) + partial,
    }


def _checked(out: Path) -> Path:
    """Only earlier predictions are replaced, so that a slip cannot cost a table of labels."""
    if out.suffix.lower() not in (".csv", ".json", ".jsonl"):
        raise UsageError(f"--out must end in .csv, .json or .jsonl, and {out} does not.")
    out = out.parent.resolve() / out.name if ".." in out.parts else out  # new/.. is not there yet
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Give a file.")
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            start = file.read(2**16)
        if not (b"prediction" in start and b"probability" in start):
            raise UsageError(f"{out} exists and holds no predictions. Give another --out.")
    return out


def _captions(
    run: Run, table: str | Path | None, columns: Mapping[str, str] | None, found: Annotations
) -> Incoming | None:
    is_needed = CAPTIONS in run.scoring_stages and not run.stages[CAPTIONS].recipe
    if is_needed != bool(table):
        raise UsageError(
            "This run reads imported captions. Give a table of the new items' with --captions."
            if is_needed
            else "This run reads no imported captions, so --captions has no use."
        )
    if not table:
        return None
    incoming = read_captions([read_table(user_path(table), columns)], found)
    if lacking := found.media.keys() - set(incoming.stages[CAPTIONS].ids):
        notify(f"{table} has no captions for {len(lacking):,} items: {some(sorted(lacking), 3)}.")
    return incoming


def _questions(run: Run, model: Model, found: Annotations, source: object) -> list[Question]:
    """The source's rows as the run takes them, without any answers."""
    task, reads_text = task_of(run.kind), any(s.per == "text" for s in run.stages.values())
    given = model.questions(found) if found.kind == run.kind else list(found.questions.values())
    if not task_of(found.kind).has_text:
        given = [*given, *found.unlisted()]
    questions = []
    for question in given:
        choices = question.choices if task.target == "choice" else ()
        posed = model.pose(question._replace(split="test", choices=choices, answer=None, label=""))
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


def _rows(scored: Scored) -> list[dict[str, Any]]:
    rows = []
    for question, scores_K in zip(scored.questions, scored.scores, strict=True):
        names, shares_K = scored.candidates(question), softmax(scores_K.astype(float))
        best_first = np.argsort(-shares_K, kind="stable").tolist()
        shown = range(len(names)) if len(names) <= MOST_KEPT else best_first[:BEST_KEPT]
        rows.append(
            {
                "id": question.id,
                **dict(zip(("video", "video2"), question.media, strict=False)),
                **({"question": question.text} if question.text else {}),
                "prediction": names[best_first[0]],
                "probability": round(float(shares_K[best_first[0]]), 6),
                "choices": [names[place] for place in shown],
                "probabilities": shares_K[list(shown)].round(6).tolist(),
            }
        )
    return rows


def _write(out: Path, rows: Sequence[Mapping[str, Any]], scored: Scored) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    out.unlink(missing_ok=True)
    if out.suffix.lower() != ".csv":
        lines = [json.dumps(row) for row in rows]
        text = (
            "\n".join(lines)
            if out.suffix.lower() == ".jsonl"
            else "[\n" + ",\n".join(lines) + "\n]"
        )
        out.write_text(text + "\n", encoding="utf-8")
        return
    first = [key for key in rows[0] if key not in ("choices", "probabilities")]
    width = scored.scores.shape[1] if len(scored.classes) <= MOST_KEPT else 0
    header = [*first, *(f"p_{name}" for name in (scored.classes or range(width))[:width])]
    cells = (
        [*map(row.get, first), *[*row["probabilities"], *[""] * width][:width]] for row in rows
    )
    write_csv(out, header, cells)
