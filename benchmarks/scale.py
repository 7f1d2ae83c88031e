"""Whole commands on 27,000 cached videos."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Comparison, command, measure
from benchmarks.support.large_store import extract_many


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":  # none of this touches a GPU
        return
    videos = 500 if quick else 27_000
    with tempfile.TemporaryDirectory() as name:
        for texts in (0, videos * 5):
            folder = Path(name, str(texts))
            yield from _commands(folder, videos, texts)


def _commands(folder: Path, videos: int, texts: int) -> Iterator[Comparison]:
    source, store, recipe = extract_many(folder, videos, texts)
    size = f"{videos:,} videos" + (f" and {texts:,} texts" if texts else "")

    def rerun() -> None:
        options = ["--store", store, "--recipe", recipe, "--name", "clips", "--json"]
        result = json.loads(command("extract", source, *options))
        assert not any(stage["computed"] for stage in result["stages"].values())

    rerun()  # the first remembers the digests
    yield measure(f"`reelcache extract`, {size}, all cached", rerun, repeats=3)
    yield measure(f"`reelcache ls`, {size}", lambda: command("ls", store), repeats=3)
    yield measure(f"`reelcache verify`, {size}, tiny rows", lambda: command("verify", store))
    page = ["--dataset", "clips", "--out", folder / "page.html"]
    yield measure(f"`reelcache show`, {size}", lambda: command("show", store, *page))
