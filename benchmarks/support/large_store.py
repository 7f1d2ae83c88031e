"""A store with very many items and tiny rows, made by `extract` from files of a few bytes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

import reelcache

CHOICES = 5
_MEDIA_STAGES = ("appearance", "motion", "detections", "objects")


class Tiny(reelcache.Extractor):
    def extract(self, model: None, samples: Sequence[Any]) -> Iterator[dict[str, Any]]:
        return ({"features": np.full(4, len(sample.item.id), np.float16)} for sample in samples)


class TinyText(Tiny):
    reads: ClassVar = "text"


def extract_many(folder: Path, videos: int, texts: int) -> tuple[Path, Path, Path]:
    """The source, the store, whose dataset is "clips", and the recipe."""
    source, store, recipe = folder / "videos", folder / "store", folder / "tiny.yaml"
    names = [f"{number // 1000}/{number}.mp4" for number in range(videos)]
    for number, name in enumerate(names):
        if number % 1000 == 0:
            (source / name).parent.mkdir(parents=True)
        (source / name).write_text(name)
    if texts:
        source /= "questions.csv"
        lines = (
            f"{names[number % videos]},why did the child pick up toy {number},"
            "to play with it,to give it away,to tidy the room,by accident,to show it,0,train\n"
            for number in range(texts // CHOICES)
        )
        source.write_text("video,question,a0,a1,a2,a3,a4,answer,split\n" + "".join(lines))
    _write_recipe(recipe)
    reelcache.extract_features(source, store, recipe=recipe, name="clips", gpus="none")
    return source, store, recipe


def extend_daily(folder: Path, days: int) -> Path:
    """A store whose dataset, "clips", got two videos and ten questions by each extraction."""
    source, store, recipe = folder / "questions.csv", folder / "store", folder / "tiny.yaml"
    folder.mkdir(parents=True)
    _write_recipe(recipe)
    source.write_text("video,question,a0,a1,answer,split\n")
    for day in range(days):
        for name in (f"{day}-a.mp4", f"{day}-b.mp4"):
            (folder / name).write_text(name)
            with source.open("a") as file:
                file.writelines(f"{name},why {name} {n},yes,no,yes,train\n" for n in range(5))
        options: dict[str, Any] = {"stages": ["tiny-motion"], "name": "clips", "gpus": "none"}
        reelcache.extract_features(source, store, recipe=recipe, **options)
    return store


def _write_recipe(path: Path) -> None:
    stages = {f"tiny-{name}": {"extractor": f"{__file__}:Tiny"} for name in _MEDIA_STAGES}
    stages["tiny-text"] = {"extractor": f"{__file__}:TinyText"}
    path.write_text(yaml.safe_dump({"stages": stages}))
