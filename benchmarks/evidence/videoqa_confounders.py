"""Does MCR resist a planted confounder? Generated data, through the product's own trainer.

    python -m benchmarks.evidence.videoqa_confounders

Each video holds a cup, three other things and a scene, each in one of four colours, and its
features are their mean. The question asks for the cup's colour. In training, and in the unshifted
test, a confounder mostly agrees with the answer: the scene's colour, or a word at the end of one
candidate. In the shifted test it agrees by chance alone.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.rows import Array, Row
from reelcache.features.common.settings import parse_assignments
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.data.batches import Batches
from reelcache.train.inference import load_run
from reelcache.train.runs.folder import Run
from reelcache.train.videoqa.methods.mcr import MCR, objects_of

THINGS = ["cup", "ball", "chair", "kite"]
COLOURS = ["red", "green", "blue", "white"]
FILLERS = ["today", "indeed", "there", "again"]
KEYWORD = "surely"
WORDS = ["what", "colour", *THINGS, *COLOURS, *FILLERS, KEYWORD]
CLIPS, WIDTH = 2, 32
NOISE = 0.5  # on each number of an object's vector, whose signal has variance 1
SMALL = {  # several times as quick as the defaults
    "width": 32,
    "word_width": 32,
    "block_chunks": 2,
    "block_width": 16,
    "block_rank": 4,
    "lr": 3e-3,
    "batch_size": 64,
    "epochs": 24,
    "decay_after": [20],
    "warmup": 0,
    "anneal": False,
    "dropout_scale": 0.3,
    "clip_norm": 1,
    "standardise": False,
}
REPORTED_SEEDS = [201, 202, 203, 204, 205]  # the worlds and the defaults were fixed on others
MODELS = {
    "probe": ("probe", {}),
    "hga": ("hga", {}),
    "mcr+hga": ("mcr+hga", {}),
    "alternating": ("mcr+hga", {"alternate": True}),
}


@dataclass(frozen=True)
class World:
    confounder: Literal["object", "keyword"]
    agreement: float  # how often it is set to the answer; otherwise it is random
    cup: float = 1  # the strength of the cup's signal, beside the other objects' 1
    clutter: float = 1.25  # how much each other thing differs from video to video
    training_videos: int = 512
    test_videos: int = 400  # in each test


WORLDS = {
    "object": World("object", 0.8),
    "keyword": World("keyword", 0.7),
    "faint-cup": World("object", 0.9, cup=0.4, clutter=0),
}


def write_dataset(location: Path, world: World, seed: int) -> None:
    """The unshifted test is the split "val", and the shifted one is "test"."""
    rng = np.random.default_rng(seed)
    looks = rng.normal(size=(len(THINGS) + 1, len(COLOURS), 2 * WIDTH))
    looks[0] *= world.cup
    vectors = rng.normal(size=(len(WORDS), WIDTH)).astype(np.float16)
    sizes = {"train": world.training_videos, "val": world.test_videos, "test": world.test_videos}
    drawn = [
        _draw(f"{split}{number}", split, world, rng)
        for split, count in sizes.items()
        for number in range(count)
    ]
    questions = {question.id: question for question, _ in drawn}
    annotations = Annotations("choices", {id: Media(id) for id in questions}, questions)
    with DatasetWriter(Store.create(location), "planted", annotations) as writer:
        for stage in ("appearance", "motion", "objects"):
            writer.add_stage(stage, {"generated": stage}, info={"labels": [*THINGS, "scene"]})
        writer.add_stage("text", {"generated": "text"}, per="text")
        for question, colours in drawn:
            for stage, row in _video_rows(looks, colours, world, rng).items():
                writer.add(stage, question.id, row)
            for text in question.texts:
                tokens = [WORDS.index(word) for word in text.joined.split()]
                spans = np.array([[0, 3], [3, len(tokens)]], np.int32)
                writer.add("text", text.id, {"features": vectors[tokens], "spans": spans})


def _draw(id: str, split: str, world: World, rng: np.random.Generator) -> tuple[Question, Array]:
    """A question, and the colour of each of its video's objects."""
    colours = rng.integers(len(COLOURS), size=len(THINGS) + 1)
    agrees = split != "test" and rng.random() < world.agreement
    hinted = colours[0] if agrees else rng.integers(len(COLOURS))
    endings = list(rng.choice(FILLERS, len(COLOURS)))
    if world.confounder == "object":
        colours[-1] = hinted
    else:
        endings[hinted] = KEYWORD
    order = rng.permutation(len(COLOURS)).tolist()
    choices = tuple(f"{COLOURS[colour]} {endings[colour]}" for colour in order)
    text, answer = f"what colour {THINGS[0]}", order.index(colours[0])
    return Question(id, split, text, (id,), choices, answer), colours


def _video_rows(
    looks: Array, colours: Array, world: World, rng: np.random.Generator
) -> dict[str, Row]:
    categories_N = rng.permutation(len(colours))
    clean_N1D = looks[categories_N, colours[categories_N]][:, None]
    is_other_N11 = ((categories_N > 0) & (categories_N < len(THINGS)))[:, None, None]
    clean_N1D = clean_N1D + world.clutter * is_other_N11 * rng.normal(size=clean_N1D.shape)
    objects_NCD = clean_N1D + NOISE * rng.normal(size=(len(colours), CLIPS, 2 * WIDTH))
    appearance_NCD, motion_NCD = np.split(objects_NCD.astype(np.float16), 2, -1)
    corners = np.sort(rng.random((len(colours), CLIPS, 2, 2), np.float32), 2)
    return {
        "appearance": {"features": appearance_NCD.mean(0)[:, None]},
        "motion": {"features": motion_NCD.mean(0)},
        "objects": {
            "features": appearance_NCD,
            "motion": motion_NCD,
            "boxes": corners.reshape(-1, CLIPS, 4),
            "categories": categories_N,
            "mask": np.ones((len(colours), CLIPS), bool),
        },
    }


def indicator_figures(run: Run) -> dict[str, float]:
    """On the shifted test, in percent: how the visual indicator treats each kind of object."""
    _, network, read, *_ = load_run(run)
    if not isinstance(network, MCR) or network.visual is None:
        return {}
    data = run.open_dataset()
    questions = data.annotations.split("test")
    rows = Batches(questions, read.inputs, data, read.index, torch.device("cpu"))
    [batch] = rows.in_order(len(questions))
    objects = objects_of(batch)
    with torch.no_grad():
        question_BD = network.texts(batch, with_question=True).question.final[:, 0]
        chosen_BN, margin_BN = network.visual(objects, question_BD)
    deciding_BN, scene_BN = objects.categories == 0, objects.categories == len(THINGS)
    shares = {
        "deciding object ranked first": deciding_BN.gather(1, margin_BN.argmax(1, keepdim=True)),
        "deciding object chosen": chosen_BN[deciding_BN],
        "scene chosen": chosen_BN[scene_BN],
        "other things chosen": chosen_BN[~deciding_BN & ~scene_BN],
    }
    return {name: 100 * share.float().mean().item() for name, share in shares.items()}


def trial(
    world: World, seed: int, rows: list[str], settings: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each model's figures on one seed's data."""
    with tempfile.TemporaryDirectory() as name:
        store = Path(name, "store")
        write_dataset(store, world, seed)
        for row in rows:
            model, own = MODELS.get(row, (row, {}))
            out, values = Path(name, row), {"probe": False, "holdout": 0, "seed": seed}
            values |= {} if model == "probe" else {**own, **settings}
            result = train_model(model, store, "planted", out, settings=values, report=False)
            shifted = result["splits"]["test"]["accuracy"]
            figures, run = {"unshifted": result["accuracy"], "shifted": shifted}, Run.open(out)
            if settings.get("precision") == "bfloat16":
                figures["in bfloat16"] = 100 * all(epoch["bfloat16"] for epoch in run.history)
            yield row, figures | indicator_figures(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=REPORTED_SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--defaults", action="store_true", help="in the place of a small model")
    arguments = parser.parse_args()
    settings = ({} if arguments.defaults else SMALL) | parse_assignments(arguments.set)
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    for world in map(WORLDS.__getitem__, arguments.worlds):
        found: dict[str, list[dict[str, float]]] = {model: [] for model in arguments.models}
        for seed in arguments.seeds:
            for model, figures in trial(world, seed, list(found), settings):
                found[model].append(figures)
        print(f"\n{world}")
        for model, seeds in found.items():
            for name in seeds[0]:
                values = [figures[name] for figures in seeds]
                spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
                each = " ".join(f"{value:.1f}" for value in values)
                print(
                    f"{model}, {name}: {statistics.fmean(values):.1f}{spread} ({each})", flush=True
                )


if __name__ == "__main__":
    main()
