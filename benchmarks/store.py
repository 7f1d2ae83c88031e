"""Shuffled reads against h5py, and the upkeep commands against their plain equivalents."""

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

import reelcache
from benchmarks.harness import Comparison, compare, measure
from reelcache.features.annotations import Annotations, Media
from reelcache.features.store import DatasetWriter, Store

BATCH = 64


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    for items, shape in ((5120, (8, 2048)), (1024, (8, 16, 2048))):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write(folder, items // 8 if quick else items, shape)
            yield _shuffled_reads(folder)
            if len(shape) == 3:
                yield from _upkeep(folder)


def _write(folder: Path, items: int, shape: tuple[int, ...]) -> None:
    random, ids = np.random.default_rng(0), [str(number) for number in range(items)]
    annotations = Annotations("media", {id: Media(id) for id in ids})
    with (
        DatasetWriter(Store.create(folder / "store"), "clips", annotations) as writer,
        h5py.File(folder / "features.h5", "w") as file,
    ):
        writer.add_stage("appearance", {})
        published = file.create_dataset("features", (items, *shape), np.float16)
        for number, id in enumerate(ids):
            published[number] = row = random.random(shape, np.float32).astype(np.float16)
            writer.add("appearance", id, {"features": row})


def _shuffled_reads(folder: Path) -> Comparison:
    feature = reelcache.open(folder / "store").dataset("clips")["appearance"]
    batches = np.random.default_rng(1).permutation(len(feature)).reshape(-1, BATCH).tolist()
    with h5py.File(folder / "features.h5") as file:
        published = file["features"]
        buffer = np.empty((BATCH, *published.shape[1:]), np.float16)

        def read_directly(batch: list[int]) -> np.ndarray:
            for place, number in enumerate(batch):
                published.read_direct(buffer, np.s_[number], np.s_[place])
            return buffer

        return compare(
            f"{len(feature):,} shuffled items of {feature['0'].nbytes // 1024} KB, {BATCH} a batch",
            "h5py, float16, `read_direct` into one buffer, no checksums",
            lambda: [read_directly(batch)[..., ::512].copy() for batch in batches],
            lambda: [feature.batch(map(str, batch))[..., ::512].copy() for batch in batches],
            np.testing.assert_array_equal,
            repeats=5,
        )


def _upkeep(folder: Path) -> Iterator[Comparison]:
    store, target = folder / "store", folder / "copy"
    files = _files(store)
    size = f"{sum(path.stat().st_size for path in files) / 1e6:.0f} MB"

    def digests(paths: list[Path]) -> list[str]:
        return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)

    def is_sound(_: object, result: dict) -> None:
        assert result["ok"]

    yield compare(
        f"`verify`, {size}",
        "`sha256sum` of each file",
        lambda: subprocess.check_output(["sha256sum", *files]),
        lambda: reelcache.verify(store),
        is_sound,
    )

    def plain_copy() -> None:
        subprocess.run(["cp", "-r", store, target], check=True)
        subprocess.run(["sync", *_files(target)], check=True)
        subprocess.check_output(["sha256sum", *_files(target)])

    def seconds(copy: Callable[[], object]) -> float:
        """Each copy goes before the next is made. A virtual machine gives memory that lies idle
        back to its host, and only the second of two copies would pay for fetching it again."""
        taken = measure("", copy).seconds
        assert digests(_files(target)) == expected
        shutil.rmtree(target)
        return taken

    expected = digests(files)
    rounds = [
        (seconds(plain_copy), seconds(lambda: reelcache.copy(store, target))) for _ in range(5)
    ]
    theirs, ours = np.median(rounds, axis=0).tolist()
    yield Comparison(f"`copy`, {size}", ours, "`cp -r`, `sync`, `sha256sum`", theirs)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
