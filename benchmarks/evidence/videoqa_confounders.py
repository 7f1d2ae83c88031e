"""Does MCR remove a planted confounder, or does it regularise? Generated data, with controls.

    python -m benchmarks.evidence.videoqa_confounders

A video's features are the mean of five objects: a cup, three other things and a scene. The question
asks for the cup's colour. In training a confounder mostly agrees with the answer: the scene's
colour, or a word at the end of one candidate. Each test video is there twice, the same but for the
confounder, which once agrees with the answer and once points to a wrong one.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.rows import Array, Row
from reelcache.features.common.settings import parse_assignments
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.data.batches import Batches
from reelcache.train.inference import load_run
from reelcache.train.runs.folder import Run
from reelcache.train.videoqa.backbone import ClipFeatures
from reelcache.train.videoqa.backbones.hga import HGA
from reelcache.train.videoqa.methods.common import Selection
from reelcache.train.videoqa.methods.mcr import MCR, ObjectFeatures, VisualModule, objects_of

OBJECTS = ["cup", "ball", "chair", "kite", "scene"]
CUP, THINGS, SCENE = 0, slice(1, -1), -1
COLOURS = ["red", "green", "blue", "white"]
FILLERS = ["today", "indeed", "there", "again"]
KEYWORD = "surely"
WORDS = ["what", "colour", "cup", *COLOURS, *FILLERS, KEYWORD]
NOISE = 0.5  # on each number of an object's vector, in each clip
REPORTED_SEEDS = [201, 202, 203]  # the worlds and the defaults were fixed on others
SMALL = {  # several times as quick as the defaults
    "width": 32,
    "word_width": 32,
    "block_chunks": 2,
    "block_width": 16,
    "block_rank": 4,
    "lr": 3e-3,
    "batch_size": 64,
    "epochs": 24,
}


class World(NamedTuple):
    """The three sizes are deviations, of each number of an object's vector."""

    confounder: Literal["scene", "keyword"]
    agreement: float  # how often training sets it to the answer; otherwise it is random
    shape: float = 0  # the size of what an object looks like in every video,
    colour: tuple[float, ...] = (1, 1, 1, 1, 1)  # of what its colour adds,
    variety: tuple[float, ...] = (0, 1.25, 1.25, 1.25, 0)  # and of what each video adds
    clips: int = 2
    width: int = 64
    training_videos: int = 512
    test_videos: int = 300


_FAINT = World("scene", 0.9, 1, (0.8, 0, 0, 0, 1), (0.5, 1, 1, 1, 0), clips=3, width=24)
WORLDS = {  # one seed gives a world and its free twin the same videos, but for the confounder
    "faint": _FAINT,
    "faint-free": _FAINT._replace(agreement=0),
    "clear": World("scene", 0.8),
    "clear-free": World("scene", 0),
    "keyword": World("keyword", 0.7),
}


class Mixup(HGA):
    """Drops a quarter of the clips, and mixes in up to 40% of another video."""

    def encode_video(self, clips: ClipFeatures) -> Tensor:
        frames_BCFD = clips.appearance
        if self.training:
            rows, count = frames_BCFD.shape[:2]
            mixed = frames_BCFD.lerp(
                frames_BCFD[torch.randperm(rows)], 0.4 * torch.rand(rows, 1, 1, 1)
            )
            frames_BCFD = mixed * (torch.rand(rows, count, 1, 1) > 0.25)
        return super().encode_video(ClipFeatures(frames_BCFD, clips.motion))


class Swap(HGA):
    """MCR's intervention without its indicator: 30% of the objects come from another video."""

    reads_video = "frames"  # which here are the objects

    def encode_video(self, clips: ClipFeatures) -> Tensor:
        objects_BCND = clips.appearance
        if self.training:
            kept_B1N1 = torch.rand_like(objects_BCND[:, :1, :, :1]) > 0.3
            objects_BCND = objects_BCND.where(
                kept_B1N1, objects_BCND[torch.randperm(len(kept_B1N1))]
            )
        return super().encode_video(ClipFeatures(objects_BCND, clips.motion))


def choose_the_cup(_: VisualModule, objects: ObjectFeatures, question_BD: Tensor) -> Selection:
    """In the place of MCR's indicator, one that is told the truth."""
    cup_BN = objects.categories == CUP
    return Selection(cup_BN.float(), torch.where(cup_BN, torch.inf, -torch.inf))


MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "probe": ("probe", {}),
    "hga": ("hga", {}),
    "dropout": ("hga", {"dropout_scale": 1}),
    "mixup": (f"{__file__}:Mixup", {}),
    "swap": (f"{__file__}:Swap", {}),
    "passes": ("hga", {"epochs": 7 * SMALL["epochs"]}),  # a step of MCR scores seven times
    "mcr": ("mcr+hga", {}),
    "alternating": ("mcr+hga", {"alternate": True}),
    "told": ("mcr+hga", {}),  # with `choose_the_cup`
}


def write_dataset(location: Path, world: World, seed: int) -> None:
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(len(WORDS), 32)).astype(np.float16)
    drawn = list(_draw(world, rng))
    questions = {question.id: question for question, _ in drawn}
    annotations = Annotations("choices", {id: Media(id) for id in questions}, questions)
    with DatasetWriter(Store.create(location), "planted", annotations) as writer:
        for stage in ("appearance", "motion", "objects"):
            writer.add_stage(stage, {"generated": stage}, info={"labels": OBJECTS})
        writer.add_stage("text", {"generated": "text"}, per="text")
        for question, objects_NCD in drawn:
            for stage, row in _video_rows(objects_NCD, rng).items():
                writer.add(stage, question.id, row)
            for text in question.texts:
                tokens = [WORDS.index(word) for word in text.joined.split()]
                spans = np.array([[0, 3], [3, len(tokens)]], np.int32)
                writer.add("text", text.id, {"features": vectors[tokens], "spans": spans})


def _draw(world: World, rng: np.random.Generator) -> Iterator[tuple[Question, Array]]:
    """Each question with its video's objects. A test question's type says how its hint points."""
    n, k, width = len(OBJECTS), len(COLOURS), world.width
    looks_NKD = world.shape * rng.normal(size=(n, 1, width))
    looks_NKD = looks_NKD + np.reshape(world.colour, (n, 1, 1)) * rng.normal(size=(n, k, width))
    for number in range(world.training_videos + world.test_videos):
        colours_N, order = rng.integers(k, size=n), rng.permutation(k).tolist()
        answer, fillers = colours_N[CUP], rng.choice(FILLERS, k)
        noise_NCD = NOISE * rng.normal(size=(n, world.clips, width))
        noise_NCD += np.reshape(world.variety, (n, 1, 1)) * rng.normal(size=(n, 1, width))
        if number < world.training_videos:
            random = rng.integers(k)
            split, hints = "train", {"": answer if rng.random() < world.agreement else random}
        else:
            split, hints = "val", {"agrees": answer, "reversed": (answer + rng.integers(1, k)) % k}
        for kind, hint in hints.items():
            endings = list(fillers)
            if world.confounder == "scene":
                colours_N[SCENE] = hint
            else:
                endings[hint] = KEYWORD
            id, choices = f"{number}{kind}", tuple(f"{COLOURS[c]} {endings[c]}" for c in order)
            question = Question(
                id, split, "what colour cup", (id,), choices, order.index(answer), kind
            )
            yield question, looks_NKD[np.arange(n), colours_N, None] + noise_NCD


def _video_rows(objects_NCD: Array, rng: np.random.Generator) -> dict[str, Row]:
    """Each object is one frame of its clip, so HGA and the probe read their mean. None moves."""
    objects_NCD = objects_NCD.astype(np.float16)
    n, clips, _ = objects_NCD.shape
    still_NC1 = np.ones((n, clips, 1), np.float16)
    corners = np.sort(rng.random((n, clips, 2, 2), np.float32), 2)
    return {
        "appearance": {"features": objects_NCD.swapaxes(0, 1)},
        "motion": {"features": still_NC1[0]},
        "objects": {
            "features": objects_NCD,
            "motion": still_NC1,
            "boxes": corners.reshape(n, clips, 4),
            "categories": np.arange(n),
            "mask": np.ones((n, clips), bool),
        },
    }


def indicator_figures(run: Run) -> dict[str, float]:
    """Each kind of object's probability of being causal in the test, and the last visual loss."""
    _, network, read, *_ = load_run(run)
    if not isinstance(network, MCR) or network.visual is None:
        return {}
    data = run.open_dataset()
    questions = data.annotations.split("val")
    rows = Batches(questions, read.inputs, data, read.index, torch.device("cpu"))
    [batch] = rows.in_order(len(questions))
    with torch.no_grad():
        question_BD = network.texts(batch, with_question=True).question.final[:, 0]
        causal_N = network.visual(objects_of(batch), question_BD).margin.sigmoid().mean(0)
    kinds = {"cup": CUP, "scene": SCENE, "things": THINGS}
    losses = {name: loss for epoch in run.history for name, loss in epoch["losses"].items()}
    return {f"P({name})": causal_N[kind].mean().item() for name, kind in kinds.items()} | {
        "visual loss": sum(loss for name, loss in losses.items() if name.endswith("_objects"))
    }


def trial(
    world: World, seed: int, rows: list[str], settings: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each model's figures on one seed's data.

    `shifted` is the accuracy with a random confounder, and `reliance` is 0 if that is ignored.
    """
    with tempfile.TemporaryDirectory() as name:
        store = Path(name, "store")
        write_dataset(store, world, seed)
        for row in rows:
            model, own = MODELS.get(row, (row, {}))
            out, values = Path(name, row), {"probe": False, "holdout": 0, "seed": seed}
            values |= {} if model == "probe" else {"device": "cpu", **settings, **own}
            with (
                patch.object(VisualModule, "forward", choose_the_cup)
                if row == "told"
                else nullcontext()
            ):
                result = train_model(model, store, "planted", out, settings=values, report=False)
                indicator = indicator_figures(Run.open(out))
            agrees, wrong = result["groups"]["agrees"], result["groups"]["reversed"]
            shifted = wrong + (agrees - wrong) / len(COLOURS)
            yield row, {"shifted": shifted, "reliance": agrees - wrong} | indicator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=REPORTED_SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = SMALL | parse_assignments(arguments.set)
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    for world in arguments.worlds:
        found: dict[tuple[str, str], list[float]] = defaultdict(list)
        for seed in arguments.seeds:
            for model, figures in trial(WORLDS[world], seed, arguments.models, settings):
                for name, value in figures.items():
                    found[model, name].append(value)
        for (model, name), values in found.items():
            spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
            each = " ".join(f"{value:.2f}" for value in values)
            mean = statistics.fmean(values)
            print(f"{world}, {model}, {name}: {mean:.2f}{spread} ({each})", flush=True)


if __name__ == "__main__":
    main()
