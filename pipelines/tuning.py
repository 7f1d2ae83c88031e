"""`reelcache tune-text`: a text encoder fine-tuned on a dataset's questions."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.documents import read_json
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.folders import new_folder
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.datasets import read_questions
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions

_RECORD = "tuning.json"  # the text stage copies it into the store


def tune_text(
    source: str | Path,
    out: str | Path,
    *,
    model: str | Path = "google-bert/bert-base-uncased",
    split: str = "train",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Tune on `split` and write a folder for `--set text.weights=`. Val is scored once, last."""
    found = read_questions(source)
    annotations = found.annotations
    if annotations.task != "choices":
        raise UsageError(f"tune-text needs questions with written choices, and {source} has none.")
    training = _labelled(annotations, split)
    if not training:
        splits = {q.split for q in annotations.questions.values() if q.answer is not None}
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

    from reelcache.train.text_tuning import TextTuner, TuningSettings

    parsed = TuningSettings.parse(settings or {}, "tune-text")
    base_record = Path(model) / _RECORD
    earlier = {"earlier": read_json(base_record)} if base_record.is_file() else {}
    with new_folder(Path(out)) as folder:
        tuner = TextTuner(str(model), parsed)
        started = time.perf_counter()
        losses = tuner.fit(training)
        result = {"losses": losses, "seconds": round(time.perf_counter() - started, 1)}
        record = {
            "base_model": Path(model).name if Path(model).is_dir() else str(model),
            "kind": annotations.kind,
            "split": split,
            "count": len(training),
            "ids_digest": digest_json(sorted(question.id for question in training)),
            "pooling": "mean",
            "settings": parsed.model_dump(exclude={"device", "precision"}) | {"lr": tuner.lr},
            **earlier,
        }
        tuner.save(folder)
        (folder / _RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    val = None
    if split != "val" and (questions := _labelled(annotations, "val")):
        predictions = tuner.predict(questions)
        val = score_predictions(annotations.kind, questions, predictions)
        val["interval"] = list(bootstrap_interval(annotations.kind, questions, predictions))
    return {"out": str(out), "tuned_on": record, **result, "val": val}


def _labelled(annotations: Annotations, split: str) -> list[Question]:
    return [question for question in annotations.split(split) if question.answer is not None]
