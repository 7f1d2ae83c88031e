"""The demo's generated videos, in which one photograph slides past another, and its questions."""

import csv
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import av
import numpy as np
from PIL import Image

from reelcache.features.common.rows import Array

# Photographs that scikit-image ships, so that the detector has real objects to find.
THINGS = {
    "the astronaut": "astronaut.png",
    "the cat": "chelsea.png",
    "the cup": "coffee.png",
    "the motorcycle": "motorcycle_left.png",
}
GROUNDS = {"bricks": "brick.png", "grass": "grass.png", "gravel": "gravel.png"}
# A knock's pitch in hertz, and the seconds in which it dies away.
MATERIALS = {
    "glass": (2600, 0.25),
    "metal": (1100, 0.6),
    "wood": (420, 0.04),
    "rubber": (110, 0.07),
}

_WIDTH, _HEIGHT, _PHOTO_HEIGHT = 384, 288, 136
_SECONDS, _FRAME_RATE, _SAMPLE_RATE = 2, 12, 16_000


@dataclass(frozen=True)
class Scene:
    moving: str
    still: str
    ground: str
    material: str
    seed: int


def write_video(scene: Scene, path: Path, then: Sequence[Scene] = ()) -> None:
    """An H.264 and AAC file of a scene and `then` others, which appears whole or not at all."""
    random, scenes = np.random.default_rng(scene.seed), [scene, *then]
    unfinished = path.with_name(f".{path.name}")
    with av.open(unfinished.absolute(), "w") as container:
        picture = container.add_stream(
            "libx264", _FRAME_RATE, {"preset": "veryfast"}, width=_WIDTH, height=_HEIGHT
        )
        sound = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        for image in itertools.chain.from_iterable(_draw(each, random) for each in scenes):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.asarray(image))))
        container.mux(picture.encode())
        knocks = np.concatenate([_knocks(each.material, random) for each in scenes])
        samples = av.AudioFrame.from_ndarray(knocks[None], "fltp", "mono")
        samples.sample_rate, samples.pts = _SAMPLE_RATE, 0
        container.mux(sound.encode(samples) + sound.encode())
    unfinished.replace(path)


def _draw(scene: Scene, random: np.random.Generator) -> list[Image.Image]:
    ground = _photograph(GROUNDS[scene.ground], 512)
    left, top = (int(random.integers(room)) for room in (512 - _WIDTH, 512 - _HEIGHT))
    background = ground.crop((left, top, left + _WIDTH, top + _HEIGHT))
    moving, still = (_photograph(THINGS[t], _PHOTO_HEIGHT) for t in (scene.moving, scene.still))
    moving_top, still_top = random.permutation([4, _HEIGHT - _PHOTO_HEIGHT - 4]).tolist()
    background.paste(still, (int(random.integers(_WIDTH - still.width)), still_top))
    start, end = random.permutation([0, _WIDTH - moving.width])
    frames = []
    for x in np.linspace(start, end, _SECONDS * _FRAME_RATE):
        frames.append(background.copy())
        frames[-1].paste(moving, (int(x), moving_top))
    return frames


@cache
def _photograph(name: str, height: int) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        image = Image.open(file).convert("RGB")
    return image.resize((image.width * height // image.height, height))


def _knocks(material: str, random: np.random.Generator) -> Array:
    usual_pitch, decay_seconds = MATERIALS[material]
    pitch = usual_pitch * random.uniform(0.85, 1.15)
    seconds = np.arange(_SECONDS * _SAMPLE_RATE) / _SAMPLE_RATE
    sound = random.normal(0, 0.003, len(seconds))
    for start in random.uniform(0, _SECONDS - 0.4, 3):
        since = np.maximum(seconds - start, 0)
        overtones = sum(np.sin(2 * np.pi * pitch * k * since) / k for k in (1, 2.3))
        sound += 0.2 * overtones * np.exp(-since / decay_seconds)
    return sound.astype(np.float32)


CHOICES = 3
_SCENES = {"train": 48, "val": 16}
_PARTNERS = 8  # that each object is compared with
_PAIR_QUESTIONS = {
    "Which object would shatter if it were dropped?": "glass",
    "Which object would a magnet pick up?": "metal",
    "Which object would burn in a fireplace?": "wood",
    "Which object would bounce off the floor?": "rubber",
}

Scenes = Mapping[str, Mapping[str, Scene]]  # by split, then by file name


def invent_scenes(seed: int) -> Scenes:
    chance = random.Random(seed)
    scenes: dict[str, dict[str, Scene]] = {}
    for split, count in _SCENES.items():
        things = itertools.cycle(itertools.permutations(THINGS, 2))
        materials = chance.sample(list(MATERIALS) * (count // len(MATERIALS)), count)
        scenes[split] = {
            f"{split}-{number:02}.mp4": Scene(
                *next(things), chance.choice(list(GROUNDS)), material, chance.getrandbits(32)
            )
            for number, material in enumerate(materials)
        }
    return scenes


def tutorial_videos(seed: int) -> dict[str, list[Scene]]:
    """By path: a folder for each class, clips without labels, and a recording of several shots."""
    chance = random.Random(seed)

    def showing(name: str) -> Scene:
        ground, material = chance.choice(list(GROUNDS)), chance.choice(list(MATERIALS))
        return Scene(f"the {name}", f"the {name}", ground, material, chance.getrandbits(32))

    classes, shots = ("cat", "cup", "motorcycle"), ("cup", "cat", "motorcycle", "cat")
    return {
        **{f"videos/{name}/{n}.mp4": [showing(name)] for name in classes for n in range(1, 5)},
        "new/a.mp4": [showing("cup")],
        "new/b.mp4": [showing("cat")],
        "recordings/day.mp4": [showing(name) for name in shots for _ in range(4)],
    }


def write_choice_questions(scenes: Scenes, path: Path, seed: int) -> None:
    chance, rows = random.Random(seed), []
    for split, by_name in scenes.items():
        for name, scene in by_name.items():
            for kind, question, answer, possible in (
                ("moving", "what slides across the picture", scene.moving, THINGS),
                ("still", "what stays where it is", scene.still, THINGS),
                ("ground", "what is in the background", scene.ground, GROUNDS),
            ):
                wrong = chance.sample([other for other in possible if other != answer], CHOICES - 1)
                choices = chance.sample([answer, *wrong], CHOICES)
                rows.append([name, question, *choices, answer, split, kind])
    candidates = [f"a{index}" for index in range(CHOICES)]
    _write(path, ["video", "question", *candidates, "answer", "split", "type"], rows)


def write_pair_questions(scenes: Scenes, path: Path, seed: int) -> None:
    """Only the sound tells an object's material."""
    chance, rows = random.Random(seed), []
    for split, by_name in scenes.items():
        for name, scene in by_name.items():
            question = next(q for q, fits in _PAIR_QUESTIONS.items() if fits == scene.material)
            others = [other for other, s in by_name.items() if s.material != scene.material]
            for other in chance.sample(others, _PARTNERS):
                pair = chance.sample([name, other], 2)
                rows.append([*pair, question, str(pair.index(name)), split, scene.material])
    _write(path, ["video", "video2", "question", "answer", "split", "type"], rows)


def _write(path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
