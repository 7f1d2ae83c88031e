"""Whole commands as a user types them, on the demo's videos. Downloads `light`'s weights."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import reelcache
from benchmarks.harness import Comparison, command, measure

_SWEEP = """
dataset: pairs
seeds: 3
settings: {epochs: 5}
rows: [{model: late-fusion}, {model: cfpacr+late-fusion, baseline: late-fusion}]
"""


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":  # a GPU check has no network
        return
    yield measure("`reelcache --help`", partial(command, "--help"), repeats=3)
    if quick:
        return
    reelcache.fetch_weights("light")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store, runs = folder / "store", folder / "runs"
        videos = [folder / "generated" / f"val-0{number}.mp4" for number in range(2)]
        (folder / "sweep.yaml").write_text(_SWEEP)

        def rerun() -> None:
            assert not json.loads(command("demo", folder, "--json"))["computed"]

        yield measure("`reelcache demo`, after the downloads", partial(command, "demo", folder))
        yield measure("`reelcache demo` again", rerun)
        choices = ["--question", "what slides", "--choice", "the cat", "--choice", "the cup"]
        for work, arguments in {
            "`ask`, `mcr+hga`": ["ask", runs / "mcr+hga", videos[0], *choices],
            "`ask`, a pair": ["ask", runs / "late-fusion", *videos, "--question", "Which burns?"],
            "`evaluate`, `mcr+hga`": ["evaluate", runs / "mcr+hga"],
            "`report`, `mcr+hga`": ["report", runs / "mcr+hga"],
            "`show`, 64 videos": ["show", store, "--dataset=choices", "--out", folder / "a.html"],
            "`sweep`, 6 small runs": [
                *("sweep", folder / "sweep.yaml", "--store", store, "--out", folder / "sweep")
            ],
            "`doctor`": ["doctor", store],
        }.items():
            yield measure(work, partial(command, *arguments))
