"""`demo`: the whole job on generated videos, with the `light` recipe's pretrained models."""

from pathlib import Path
from typing import Any

from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.progress import notify, progress
from reelcache.pipelines.demo.scenes import (
    invent_scenes,
    write_choice_questions,
    write_pair_questions,
    write_video,
)
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.pages import report, show
from reelcache.pipelines.training import train_model

_SEED = 0
# Fewer frames and a smaller detector input than the recipe's, so that two cores suffice.
_EXTRACTION = {"clips": 3, "frames": 2, "detections.size": 256}
_MODELS = {"choices": ("hga", "mcr+hga"), "pairs": ("late-fusion", "cfpacr+late-fusion")}
_NOTE = (
    "The videos and questions are generated. The figures show that the job runs from end to end, "
    "not which method is better."
)


def demo(folder: str | Path = "reelcache-demo") -> dict[str, Any]:
    """Generate, extract, train and report in `folder`. A second run finds the work done."""
    folder = Path(folder)
    store, runs, counts = folder / "store", [], {"computed": 0, "cached": 0}
    for task, source in _generate(folder / "generated").items():
        extracted = extract_features(source, store, name=task, settings=_EXTRACTION)
        for failure in extracted["failures"]:
            raise MediaError(f"{failure['id']} in {source.parent}: {failure['reason']}")
        for count in counts:
            counts[count] += sum(stage[count] for stage in extracted["stages"].values())
        baseline = None
        for model in _MODELS[task]:
            notify(f"Training {model}")
            out = folder / "runs" / model
            result = train_model(model, store, task, out, report=False)
            report(out, baseline=baseline)
            baseline = baseline or out
            scores = {key: result[key] for key in ("accuracy", "count")}
            runs.append({"task": task, "model": model, **scores, **result["baselines"]})
    page = folder / "dataset.html"
    show(store, dataset="choices", out=page)
    return {"runs": runs, **counts, "page": str(page), "note": _NOTE}


def _generate(folder: Path) -> dict[str, Path]:
    """Write the videos that are not there yet, and return each task's file of questions."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}. Name another folder.") from None
    scenes = invent_scenes(_SEED)
    by_path = {folder / name: scene for split in scenes.values() for name, scene in split.items()}
    missing = [path for path in by_path if not path.exists()]
    with progress("Generating", len(missing), "videos") as advance:
        for path in missing:
            write_video(by_path[path], path)
            advance()
    sources = {"choices": folder / "choices.csv", "pairs": folder / "pairs.csv"}
    write_choice_questions(scenes, sources["choices"], _SEED)
    write_pair_questions(scenes, sources["pairs"], _SEED)
    return sources
