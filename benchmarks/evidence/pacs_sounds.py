"""From media files to scores: real sounds of ESC-10 under generated pictures that mislead.

    python -m benchmarks.evidence.pacs_sounds ESC10_FOLDER

The folder holds the sounds and labels.csv (file, label, fold). Each class has a pattern. A train
or val clip shows its own class's nine times in ten; a test clip shows any. Needs ffmpeg.
"""

import argparse
import colorsys
import csv
import itertools
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.evidence.pacs_shift import SEEDS, figures_of, print_means
from reelcache.features.common.documents import write_csv
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.training import train_model

_SPLIT_OF_FOLD = {"1": "train", "2": "train", "3": "train", "4": "val", "5": "test"}
_PICTURE_AGREES = 0.9
_MOST_PAIRS = 500  # of a split
_BOTH = {"inputs": "question,image,audio"}
MODELS: dict[str, tuple[str, dict[str, str]]] = {
    "Probe": ("probe", {}),
    "Picture only": ("late-fusion", {"inputs": "question,image"}),
    "Audio only": ("late-fusion", {"inputs": "question,audio"}),
    "Late fusion": ("late-fusion", _BOTH),
    "CF-PACR": ("cfpacr+late-fusion", _BOTH),
    "The paper's form": ("cfpacr+late-fusion", _BOTH | {"form": "paper"}),
}


def _pattern(share: float, rng: np.random.Generator) -> Image.Image:
    """Noisy stripes whose colour, angle and width follow from `share`, between 0 and 1."""
    y, x = np.mgrid[:224, :224]
    across = x * np.cos(np.pi * share) + y * np.sin(np.pi * share)
    stripes = np.sin(across / (3 + 9 * share) + rng.uniform(0, 2 * np.pi)) > 0
    pixels = 200 * stripes[..., None] * np.array(colorsys.hsv_to_rgb(share, 1, 1))
    return Image.fromarray((pixels + rng.uniform(0, 55, pixels.shape)).astype(np.uint8))


def write_clips(sounds: Path, folder: Path, classes: int = 10) -> Path:
    """Returns the CSV of questions on pairs of the clips."""
    with (sounds / "labels.csv").open(encoding="utf-8") as file:
        listed = list(csv.DictReader(file))
    labels = sorted({sound["label"] for sound in listed})[:classes]
    rng = np.random.default_rng(0)
    clips: dict[str, list[tuple[str, str]]] = {"train": [], "val": [], "test": []}
    for sound in (sound for sound in listed if sound["label"] in labels):
        split, name = _SPLIT_OF_FOLD[sound["fold"]], f"{Path(sound['file']).stem}.mp4"
        agrees = split != "test" and rng.random() < _PICTURE_AGREES
        shown = labels.index(sound["label"]) if agrees else rng.integers(len(labels))
        _pattern(shown / len(labels), rng).save(folder / "picture.png")
        picture = ["-loop", "1", "-framerate", "1", "-t", "5", "-i", str(folder / "picture.png")]
        output = ["-preset", "ultrafast", "-aac_coder", "fast", str(folder / name)]
        sound_file = ["-i", str(sounds / sound["file"])]
        subprocess.run(["ffmpeg", "-v", "error", *picture, *sound_file, *output], check=True)
        clips[split].append((name, sound["label"].replace("_", " ")))
    rows = []
    for split, named in clips.items():
        pairs = [(a, b) for a, b in itertools.combinations(named, 2) if a[1] != b[1]]
        for number in rng.permutation(len(pairs))[:_MOST_PAIRS]:
            (first, _), (second, _) = pairs[number]
            for answer, (_, label) in enumerate(pairs[number]):
                rows.append([first, second, f"Which one sounds like {label}?", answer, split])
    write_csv(folder / "pairs.csv", ["video", "video2", "question", "answer", "split"], rows)
    return folder / "pairs.csv"


def extract_clips(questions: Path, store: Path, settings: Mapping[str, Any] | None = None) -> None:
    stages = ["image", "audio", "text"]
    extract_features(questions, store, name="sounds", stages=stages, settings=settings)


def accuracies(store: Path, seed: int) -> dict[str, float]:
    """By model, without and with the shift, under default settings."""
    found = {}
    for name, (model, values) in MODELS.items():
        with tempfile.TemporaryDirectory() as out:
            settings = {**values, "seed": seed, "probe": False}
            result = train_model(model, store, "sounds", out, settings=settings, report=False)
        found |= figures_of(name, result)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        extract_clips(write_clips(parser.parse_args().sounds, Path(scratch)), store)
        print_means({"ESC-10": [accuracies(store, seed) for seed in SEEDS]})


if __name__ == "__main__":
    main()
