"""Whole commands at Causal-VidQA's size, and opening a dataset that has grown daily."""

import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import reelcache
from benchmarks.harness import Comparison, command, compare, measure
from benchmarks.support.large_store import extend_daily, extract_many
from reelcache.extract.media.pool import usable_cores
from reelcache.features.annotations import Annotations, Media
from reelcache.features.store import DatasetWriter, Store


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":  # none of this touches a GPU
        return
    videos = 500 if quick else 27_000
    with tempfile.TemporaryDirectory() as name:
        for texts in (0, videos * 5 if quick else 807_000):
            folder = Path(name, str(texts))
            yield from _commands(folder, videos, texts)
        yield _search(Path(name, "search"), videos)
        yield from _moments(Path(name, "moments"), 10 if quick else 1000)
        yield _daily(Path(name, "daily"), 30 if quick else 365)


def _search(store: Path, videos: int) -> Comparison:
    """Generated rows of the shape of `light`'s appearance."""
    random, ids = np.random.default_rng(0), [f"{number}.mp4" for number in range(videos)]
    pool = random.normal(size=(4096, 16, 512)).astype(np.float16)
    annotations = Annotations("media", {id: Media(id) for id in ids})
    with DatasetWriter(Store.create(store), "clips", annotations) as writer:
        writer.add_stage("appearance", {})
        for id in ids:
            writer.add("appearance", id, {"features": pool[random.integers(len(pool), size=8)]})
    words = ["search", store, "--dataset", "clips", "--like", ids[0]]
    return measure(
        f"`reelcache search --like`, {videos:,} rows of 128 KB", lambda: command(*words), 3
    )


def _moments(store: Path, hours: int) -> Iterator[Comparison]:
    """Generated rows, 768 wide, at one frame a second. Recordings last 50 to 70 minutes.

    Reading is what any use of a store's rows takes: copying them from the page cache into a
    buffer that is used again, and checking their checksums.
    """
    random, ids = np.random.default_rng(0), [f"{number}.mp4" for number in range(hours)]
    pool = random.normal(size=(2**15, 1, 768)).astype(np.float16)
    annotations = Annotations("media", {id: Media(id) for id in ids})
    with DatasetWriter(Store.create(store), "hours", annotations) as writer:
        writer.add_stage("appearance", {})
        for id, seconds in zip(ids, random.integers(3000, 4201, hours).tolist(), strict=True):
            features = pool[random.integers(len(pool), size=seconds)]
            writer.add("appearance", id, {"features": features, "times": np.c_[0.5:seconds]})

    def read(threads: int) -> int:
        rows = reelcache.open(store).dataset("hours")["appearance"]
        with ThreadPoolExecutor(threads) as readers:
            return sum(readers.map(lambda id: len(rows[id]) > 0, rows))

    def copy() -> int:
        buffer = bytearray(2**18)
        for path in store.glob("appearance/*/*/features/c.*"):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return hours

    def search() -> int:
        like = f"{ids[0]}#t=10,20"
        return int(reelcache.search(store, "hours", like=like, moments=True)["searched"])

    for name, rival in {
        "reading those rows in a loop": partial(read, 1),
        "reading them on every core": partial(read, usable_cores()),
        "copying their files' bytes on one core, unchecked": copy,
    }.items():
        work = f"`search --moments`, {hours:,} hours"
        yield compare(work, name, rival, search, np.testing.assert_equal)


def _daily(folder: Path, days: int) -> Comparison:
    store = extend_daily(folder, days)

    def open_and_read() -> None:
        data = reelcache.open(store).dataset("clips")
        assert len(data.annotations.questions) == len(data.ids) * 5 == days * 10
        data["tiny-motion"][data.ids[-1]]

    return measure(f"Opening a dataset that was extended {days:,} times", open_and_read, 3)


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
