"""`reelcache tune-text`: a text encoder fine-tuned on a dataset's questions."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Question, Source
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.folders import new_folder
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.datasets import read_questions, task_of
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.features.weights.transformers_files import TUNING_FILE

BASE_MODEL = "google-bert/bert-base-uncased"


def tune_text(
    source: str | Path | Source,
    out: str | Path,
    *,
    model: str | Path = BASE_MODEL,
    split: str = "train",
    videos: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Tune on `split` and write a folder for `--set text.weights=`. Val is scored once, last."""
    if isinstance(source, Source):  # read already, and perhaps cut down
        found, source = source, source.videos
    else:
        found = read_questions(source, videos=videos, columns=columns)
    annotations = found.annotations
    if task_of(annotations.kind).target != "choice":
        raise UsageError(f"tune-text needs questions with written choices, and {source} has none.")
    training = _labelled(annotations, split)
    if not training:
        splits = {q.split for q in annotations.questions.values() if q.is_labelled}
        raise UsageError(
            f"{source} has no labelled {split} questions. Its labelled splits: "
            f"{some(sorted(splits)) or 'none'}. Name one with --split."
        )
    for note in found.notes:
        notify(note)
    if split != "train":
        notify(
            f"Tuning on {split} is not standard: no score on {split} is valid with this encoder."
        )

    from reelcache.train.leakage import seen_digests
    from reelcache.train.lm.tuning import RECORDED, TextTuning

    tuner = TextTuning(str(model), annotations.kind, training, settings or {})
    record = {
        "base_model": Path(model).name if Path(model).is_dir() else str(model),
        "kind": annotations.kind,
        "split": split,
        "count": len(training),
        "ids_digest": digest_json(sorted(question.id for question in training)),
        "pooling": "mean",
        "settings": tuner.settings.model_dump(include=set(RECORDED)),
        "seen": seen_digests(training, annotations),
    } | ({"earlier": tuner.earlier} if tuner.earlier else {})
    with new_folder(Path(out)) as folder:
        started = time.perf_counter()
        result = {"losses": tuner.fit(), "seconds": round(time.perf_counter() - started, 1)}
        tuner.save(folder)
        (folder / TUNING_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    val = None
    if split != "val" and (questions := _labelled(annotations, "val")):
        predictions = tuner.predict(questions)
        val = score_predictions(annotations.kind, questions, predictions)
        val["interval"] = list(bootstrap_interval(annotations.kind, questions, predictions))
    shown = {key: value for key, value in record.items() if key not in ("seen", "earlier")}
    return {"out": str(out), "tuned_on": shown, **result, "val": val}


def _labelled(annotations: Annotations, split: str) -> list[Question]:
    return [question for question in annotations.split(split) if question.is_labelled]
