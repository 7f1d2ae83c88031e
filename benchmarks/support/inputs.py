"""Videos and questions: NExT-QA's where the third-party data is at hand, and else generated."""

import csv
import os
import shutil
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

from benchmarks.harness import CHECKOUT

DATA = Path(os.environ.get("REELCACHE_TEST_DATA") or CHECKOUT.parent / "shared" / "data")
KIND = "NExT-QA's" if DATA.is_dir() else "generated"

_COLUMNS = ["question", "a0", "a1", "a2", "a3", "a4"]


def write_videos(folder: Path, count: int) -> list[Path]:
    """Copies of 30 s of H.264 at 640×480, each with other bytes, or it would count as cached."""
    folder.mkdir()
    paths = [folder / f"{number}.mp4" for number in range(count)]
    if DATA.is_dir():
        shutil.copyfile(DATA / "videos" / "6037747123.mp4", paths[0])
    else:
        write_pattern(paths[0], 30, (480, 640), "veryfast")
    for number, path in enumerate(paths[1:]):
        path.write_bytes(paths[0].read_bytes() + b"\0\0\0\x0cfree" + number.to_bytes(4))
    return paths


def write_pattern(path: Path, seconds: int, size: tuple[int, int], preset: str) -> None:
    with (
        av.open(f"testsrc2=s={size[1]}x{size[0]}:d={seconds}:r=30", format="lavfi") as source,
        av.open(path, "w") as file,
    ):
        stream = file.add_stream("libx264", 30, {"preset": preset}, height=size[0], width=size[1])
        for frame in source.decode(video=0):
            frame.pict_type = av.video.frame.PictureType.NONE  # or all would be keyframes
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_questions(path: Path, count: int) -> None:
    """Past the published val and test questions they repeat, with a number added."""
    if DATA.is_dir():
        rows = []
        for split in ("val", "test"):
            with (DATA / "nextqa" / f"{split}.csv").open() as file:
                rows += [[row[column] for column in _COLUMNS] for row in csv.DictReader(file)]
    else:  # about as long
        random, words = np.random.default_rng(0), [f"word{number}" for number in range(500)]
        lengths = ([random.integers(6, 18), *random.integers(1, 6, 5)] for _ in range(count))
        rows = [[" ".join(random.choice(words, n)) for n in row] for row in lengths]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", *_COLUMNS, "answer", "split"])
        for number, (question, *choices) in enumerate(islice(cycle(rows), count)):
            repeat = f" {number // len(rows)}" * (number >= len(rows))
            writer.writerow(["none.mp4", question + repeat, *choices, number % 5, "train"])
