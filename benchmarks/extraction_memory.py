"""The peak memory of `extract`, decoders included, as videos get more numerous and longer."""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import psutil

from benchmarks.harness import CHECKOUT, Comparison

_OPTIONS = [
    *("--stages=appearance", "--set=appearance.model=timm/resnet18", "--gpus=none"),
    *("--set=appearance.weights=random", "--set=clips=4", "--set=appearance.frames=1"),
]


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu":
        return
    for videos, seconds in [(2, 1)] if quick else [(20, 10), (400, 10), (20, 600)]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write_videos(folder / "videos", videos, seconds)
            started = time.perf_counter()
            peak = _peak_bytes("extract", folder / "videos", "--store", folder / "store", *_OPTIONS)
            work = f"`extract`, {videos} videos of {seconds} s, ResNet-18 on 4 frames"
            yield Comparison(work, time.perf_counter() - started, note=f"peak {peak / 1e9:.2f} GB")


def _write_videos(folder: Path, count: int, seconds: int) -> None:
    folder.mkdir()
    with (
        av.open(f"testsrc2=s=320x240:d={seconds}", format="lavfi") as source,
        av.open(folder / "0.mkv", "w") as file,
    ):
        stream = file.add_stream("libx264", 25, {"preset": "ultrafast"}, width=320, height=240)
        for frame in source.decode(video=0):
            frame.pict_type = av.video.frame.PictureType.NONE  # or all would be keyframes
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    for number in range(1, count):  # each with other bytes, or it would count as cached
        with Path(shutil.copy(folder / "0.mkv", folder / f"{number}.mkv")).open("ab") as copy:
            copy.write(b"\xec\x84" + number.to_bytes(4))  # a Matroska element that means nothing


def _peak_bytes(*arguments: object) -> int:
    words = [sys.executable, "-m", "reelcache", *map(str, arguments)]
    process, peak = psutil.Popen(words, cwd=CHECKOUT, stdout=sys.stderr), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    assert process.returncode == 0
    return peak
