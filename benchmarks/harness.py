"""Times a baseline and reelcache in turn, and checks that their outputs agree."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

CHECKOUT = Path(__file__).parent.parent

Baseline = TypeVar("Baseline")
Ours = TypeVar("Ours")


@dataclass(frozen=True)
class Comparison:
    work: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    note: str = ""


def compare(
    work: str,
    baseline_name: str,
    baseline: Callable[[], Baseline],
    ours: Callable[[], Ours],
    agree: Callable[[Baseline, Ours], object],
    repeats: int = 3,
) -> Comparison:
    """Median times. The two alternate, so that a slow spell of the machine hits both."""
    baseline_times, our_times = [], []
    for _ in range(repeats):
        expected, baseline_seconds = _timed(baseline)
        found, seconds = _timed(ours)
        agree(expected, found)
        baseline_times.append(baseline_seconds)
        our_times.append(seconds)
    return Comparison(
        work, statistics.median(our_times), baseline_name, statistics.median(baseline_times)
    )


def measure(work: str, ours: Callable[[], object], repeats: int = 1) -> Comparison:
    return Comparison(work, statistics.median(_timed(ours)[1] for _ in range(repeats)))


def command(*arguments: object) -> str:
    """Run `reelcache` in a process of its own, so that its start-up counts. Returns its output."""
    words = [sys.executable, "-m", "reelcache", *map(str, arguments)]
    return subprocess.run(words, cwd=CHECKOUT, check=True, capture_output=True, text=True).stdout


def _timed(call: Callable[[], Ours]) -> tuple[Ours, float]:
    _finish_gpu_work()
    start = time.perf_counter()
    result = call()
    _finish_gpu_work()
    return result, time.perf_counter() - start


def _finish_gpu_work() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
