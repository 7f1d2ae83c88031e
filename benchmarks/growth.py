"""Whole commands on one's own data, at a usual size and at ten times that. Inputs are generated."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas

import reelcache
from benchmarks.harness import CHECKOUT, Comparison, command
from benchmarks.support.inputs import write_pattern
from benchmarks.support.seeded import resnet_file
from reelcache.features.annotations import Annotations, Media
from reelcache.features.store import DatasetWriter, Store

# A child's peak memory starts at its parent's, so a small process stands in between.
_MEASURED = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)"""
_READ = """import sys
from reelcache.features.datasets import read_annotations
print(len(read_annotations(sys.argv[1]).annotations.questions))"""
_SEARCH_TEXT = """import sys, numpy, reelcache
from reelcache.pipelines import text_embedding
text_embedding.embed_texts = lambda *_: numpy.eye(1, 768, dtype="f4")
print(reelcache.search(sys.argv[1], "d", text="dog", stage="appearance")["searched"])"""


class Use(NamedTuple):
    result: Any  # what it printed
    seconds: float
    note: str


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":
        return
    for scale in (0.2,) if quick else (1, 10):
        with TemporaryDirectory() as name:
            yield from _tables(Path(name), int(16_000 * scale))
            yield from _stored(Path(name), int(2_700 * scale))
            yield from _extracted(Path(name), int(30 * scale), int(60 * scale))


def _python(*words: object) -> Use:
    launch = [sys.executable, "-c", _MEASURED, sys.executable, *map(str, words)]
    start = time.perf_counter()
    output = subprocess.run(launch, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE).stdout
    seconds = time.perf_counter() - start
    *printed, cpu, peak_kb = output.rsplit(maxsplit=2)
    note = f"{float(cpu):.1f} s of CPU, largest process {int(peak_kb) / 1e3:,.0f} MB"
    return Use(json.loads(printed[0]), seconds, note)


def _ours(*words: object) -> Use:
    return _python("-m", "reelcache", *words, "--json")


def _plain(*words: object) -> Use:
    return _python("-m", "benchmarks.support.plain_scripts", *words)


def _row(work: str, ours: Use, name: str = "", rival: Use | None = None) -> Comparison:
    if rival is None:
        return Comparison(work, ours.seconds, note=ours.note)
    return Comparison(work, ours.seconds, name, rival.seconds, f"{ours.note}; {name} {rival.note}")


def _tables(root: Path, count: int) -> Iterator[Comparison]:
    rows = pandas.DataFrame(
        {
            "video": f"{n // 10}.mp4",
            "start": n // 5 % 7,
            "end": n // 5 % 7 + 5.5,
            "question": f"why did the child pick up toy {n}",
            "choices": ["to play with it", "to give it away", f"to tidy room {n}", "by accident"],
            "answer": n % 4,
        }
        for n in range(count)
    )
    rows.to_csv(root / "table.csv")
    rows.to_json(root / "table.json", orient="records")
    rows.to_parquet(root / "table.parquet")
    for name in ("CSV", "JSON", "Parquet"):
        file = root / f"table.{name.lower()}"
        ours, rival = _python("-c", _READ, file), None
        if name == "Parquet":
            rival = _plain("table", file)
        assert ours.result == count == (rival or ours).result
        yield _row(f"Read and check {count:,} questions, {name}", ours, "pandas, unchecked", rival)


def _stored(root: Path, count: int) -> Iterator[Comparison]:
    random, store, ids = np.random.default_rng(0), root / "rows", [f"{n}.mp4" for n in range(count)]
    pool_KD = random.normal(size=(2**15, 768)).astype(np.float16)
    rows_NMD = np.lib.format.open_memmap(root / "rows.npy", "w+", np.float16, (count, 16, 768))
    annotations = Annotations("media", {id: Media(id) for id in ids})
    with DatasetWriter(Store.create(store), "d", annotations) as writer:
        writer.add_stage("appearance", {})
        for id, row_MD in zip(ids, rows_NMD, strict=True):
            row_MD[:] = pool_KD[random.integers(len(pool_KD), size=16)]
            writer.add("appearance", id, {"features": np.array(row_MD)})
    rows_NMD.flush()
    size = f"{count:,} rows of 24 KB"
    ours = _ours("search", store, "--dataset", "d", "--like", ids[0])
    rival = _plain("search", root / "rows.npy")
    np.testing.assert_allclose([m["score"] for m in ours.result["matches"]], rival.result, 1e-4)
    yield _row(f"`search --like`, {size}", ours, "NumPy on a memory map", rival)
    yield _row(f"`search --text` but for its model, {size}", _python("-c", _SEARCH_TEXT, store))
    for layout in ("zarr", "npy"):
        ours = _ours("export", store, "--dataset", "d", "--layout", layout, "--out", root / "out")
        shutil.rmtree(root / "out")
        yield _row(f"`export` {layout}, {size}", ours)


def _extracted(root: Path, segments: int, clips: int) -> Iterator[Comparison]:
    weights, store = resnet_file(root, "resnet18"), root / "store"
    settings = ["model=timm/resnet18", f"weights={weights}", "clips=4", "frames=1", "size=112"]
    options = ["--store", store, "--stages=appearance", "--gpus=none"]
    options += [f"--set=appearance.{setting}" for setting in settings]

    def check(store: Path, rival: Use) -> None:
        opened = reelcache.open(store)
        feature = opened.dataset(min(opened.datasets))["appearance"]
        mean_D = feature[feature.ids[-1]].astype(np.float32).mean((0, 1))
        np.testing.assert_allclose(mean_D, rival.result, atol=0.02 * mean_D.max())

    write_pattern(root / "long.mp4", 2 * segments, (240, 320), "ultrafast")
    lines = (f"long.mp4,{2 * n},{2 * n + 2}\n" for n in range(segments))
    (table := root / "segments.csv").write_text("video,start,end\n" + "".join(lines))
    ours, rival = _ours("extract", table, *options), _plain("segments", weights, table)
    check(store, rival)
    yield _row(f"`extract`, {segments} segments of one file", ours, "decord script", rival)

    write_pattern(root / "clip.mp4", 1, (240, 320), "ultrafast")
    for n in range(clips):  # each with other bytes, or it would count as cached
        (folder := root / "clips" / str(n % 2)).mkdir(parents=True, exist_ok=True)
        ending = b"\0\0\0\x0cfree" + n.to_bytes(4)
        (folder / f"{n}.mp4").write_bytes((root / "clip.mp4").read_bytes() + ending)
    ours = _ours("extract", root / "clips", *options)
    yield _row(f"`extract`, {clips} clips in folders of classes", ours)
    command("train", "probe", "--store", store, "--dataset", "clips", "--out", root / "run")
    words = [root / "run", root / "clips", "--out", root / "said.csv", "--store", root / "new"]
    ours, rival = (
        _ours("predict", *words, "--gpus=none"),
        _plain("predict", weights, root / "clips"),
    )
    check(root / "new", rival)
    yield _row(f"`predict`, {clips} new clips", ours, "decord script", rival)
