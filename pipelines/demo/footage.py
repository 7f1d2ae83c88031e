"""Generated videos: one photograph slides past another, over a ground, to the sound of knocks."""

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


def write_video(scene: Scene, path: Path) -> None:
    """An H.264 and AAC file, which appears whole or not at all."""
    random = np.random.default_rng(scene.seed)
    unfinished = path.with_name(f".{path.name}")
    with av.open(unfinished.absolute(), "w") as container:
        picture = container.add_stream(
            "libx264", _FRAME_RATE, {"preset": "veryfast"}, width=_WIDTH, height=_HEIGHT
        )
        sound = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        for image in _draw(scene, random):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.asarray(image))))
        container.mux(picture.encode())
        samples = av.AudioFrame.from_ndarray(_knocks(scene.material, random)[None], "fltp", "mono")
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
