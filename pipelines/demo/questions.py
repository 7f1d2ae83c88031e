"""The demo's generated scenes, and two files of questions about them."""

import csv
import itertools
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from reelcache.pipelines.demo.footage import GROUNDS, MATERIALS, THINGS, Scene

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
