"""`demo`: the whole job on generated videos, with the `light` recipe's pretrained models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.progress import notify, progress
from reelcache.pipelines.demo.scenes import (
    Scene,
    invent_scenes,
    tutorial_videos,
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


def demo(folder: str | Path = "reelcache-demo", *, samples: bool = False) -> dict[str, Any]:
    """Generate, extract, train and report in `folder`. A second run finds the work done.

    With `samples` it only writes the videos that the tutorial uses.
    """
    folder = Path(folder)
    if samples:
        _write_videos(folder, videos := tutorial_videos(_SEED))
        return {"videos": [str(folder / name) for name in videos]}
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
    scenes = invent_scenes(_SEED)
    _write_videos(folder, {n: [scene] for split in scenes.values() for n, scene in split.items()})
    sources = {"choices": folder / "choices.csv", "pairs": folder / "pairs.csv"}
    write_choice_questions(scenes, sources["choices"], _SEED)
    write_pair_questions(scenes, sources["pairs"], _SEED)
    return sources


def _write_videos(folder: Path, videos: Mapping[str, Sequence[Scene]]) -> None:
    missing = {folder / n: scenes for n, scenes in videos.items() if not (folder / n).exists()}
    with progress("Generating", len(missing), "videos") as advance:
        for path, (first, *then) in missing.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                problem = f"Cannot make {path.parent}: {error.strerror}."
                raise UsageError(f"{problem} Name another folder.") from None
            write_video(first, path, then)
            advance()
