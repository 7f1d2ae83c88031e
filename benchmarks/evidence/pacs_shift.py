"""Does CF-PACR undo a misleading visual cue? PACS's real 18-way rows, with generated features.

    python -m benchmarks.evidence.pacs_shift PACS_FOLDER

Picture and sound each show an object's materials through noise. The picture also carries a cue,
which is the first-listed material 95% of the time in train and val, and random in test.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.annotations import Annotations
from reelcache.features.common.rows import Array
from reelcache.features.datasets import read_questions
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.pacs.tasks import MATERIALS, material_class

SEEDS = range(100, 105)  # development used seeds below 10
_NOISE = 0.4
_CUE_AGREES = 0.95
_EVALUATION_DRAWS = 5
_SETTINGS: dict[str, Any] = {
    "task": "material",
    "inputs": "image,audio",
    "width": 64,
    "lr": 3e-3,
    "batch_size": 128,
    "epochs": 10,
    "probe": False,
}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Late fusion": ("late-fusion", {}),
    "Probe": ("probe", {}),
    "Audio only": ("late-fusion", {"inputs": "audio"}),
    "CF-PACR": ("cfpacr+late-fusion", {}),
    "The paper's form": ("cfpacr+late-fusion", {"form": "paper"}),
}
# How loud the cue is, and how loud the sound.
WORLDS = {"Strong cue": (3.0, 1.0), "Faint cue": (1.0, 1.0), "No cue, faint sound": (0.0, 0.3)}


def multi_hot(materials: Sequence[str]) -> Array:
    vector_K = np.zeros(len(MATERIALS), np.float16)
    vector_K[[material_class(material) for material in materials]] = 1
    return vector_K


def _one_object_a_row(pacs: Annotations) -> Annotations:
    """Each row gets a copy of its object, so that each has noise of its own."""
    media, questions = {}, {}
    for row in pacs.questions.values():
        if row.type == "material" and row.answer is not None:
            for draw in range(1 if row.split == "train" else _EVALUATION_DRAWS):
                id = f"{row.id}#{draw}"
                media[id] = pacs.media[row.media[row.answer]]._replace(id=id)
                questions[id] = row._replace(id=id, media=(id, id), answer=0)
    return Annotations("pacs", media, questions)


def _write(store: Path, pacs: Annotations, seed: int, amplitude: float, loudness: float) -> None:
    rows, rng = _one_object_a_row(pacs), np.random.default_rng(seed)
    with DatasetWriter(Store.create(store), "cued", rows) as writer:
        for stage in ("image", "audio"):
            writer.add_stage(stage, {"generated": stage})
        for id, question in rows.questions.items():
            materials = rows.media[id].labels
            truth_K = multi_hot(materials) / multi_hot(materials).sum()
            noise_2K = rng.normal(0, _NOISE, (2, len(MATERIALS)))
            seen_K, heard_K = truth_K + noise_2K[0], loudness * truth_K + noise_2K[1]
            agrees = rng.random() < _CUE_AGREES and question.split != "test"
            random_cue = rng.integers(len(MATERIALS))
            cue_K = np.eye(len(MATERIALS))[material_class(materials[0]) if agrees else random_cue]
            image_D = np.concatenate([seen_K, amplitude * cue_K])
            writer.add("image", id, {"features": image_D.astype(np.float16)})
            writer.add("audio", id, {"features": heard_K.astype(np.float16)})


def accuracies(
    pacs: Annotations, world: str, seed: int, models: Sequence[str] = tuple(_MODELS)
) -> dict[str, float]:
    """By model, without and with the shift. Training rows alone choose the epoch and τ."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        _write(store, pacs, seed, *WORLDS[world])
        for name in models:
            model, changes = _MODELS[name]
            settings = {"task": "material"} if model == "probe" else _SETTINGS | changes
            settings = settings | {"seed": seed}
            out = Path(scratch, name)
            result = train_model(model, store, "cued", out, settings=settings, report=False)
            found |= figures_of(name, result)
    return found


def figures_of(name: str, result: dict[str, Any]) -> dict[str, float]:
    figures = {name: result["accuracy"], f"{name}, shifted": result["splits"]["test"]["accuracy"]}
    return figures | ({f"{name}, τ": result["tau"]} if "tau" in result else {})


def print_means(columns: dict[str, list[dict[str, float]]]) -> None:
    """A Markdown table of mean ± deviation; each column is one dict of figures a seed."""
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in next(iter(columns.values()))[0]:
        found = ([seed[name] for seed in seeds] for seeds in columns.values())
        means = ((np.mean(x), len(x) > 1 and np.std(x, ddof=1)) for x in found)
        print(f"| {name} | {' | '.join(f'{mean:.2f} ± {sd or 0:.2f}' for mean, sd in means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="PACS's annotations; no media is needed")
    pacs = read_questions(parser.parse_args().pacs).annotations
    print_means({name: [accuracies(pacs, name, seed) for seed in SEEDS] for name in WORLDS})


if __name__ == "__main__":
    main()
