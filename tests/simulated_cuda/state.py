"""The simulated machine, and what has been seen on it."""

import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

MAX_DEVICES = 8


@dataclass
class Machine:
    """A test may change these; the next test has them as they were."""

    devices: int = int(os.environ.get("SIMULATED_CUDA_DEVICES", "1"))
    memory: int = int(float(os.environ.get("SIMULATED_CUDA_GB", "80")) * 2**30)  # bytes, of each
    capability: tuple[int, ...] = tuple(
        map(int, os.environ.get("SIMULATED_CUDA_CAPABILITY", "9.0").split("."))
    )


machine = Machine()
waits: Counter[str] = Counter()  # by cause and call site
hazards: Counter[str] = Counter()
totals: Counter[str] = Counter()
# The shapes that cuDNN was given. It builds a plan for each new one.
shapes: dict[str, set[Any]] = {"attention": set(), "convolution": set()}
contexts: set[int] = set()  # the devices that were made current, which takes memory on each

_PASSED_OVER = ("/torch/", "contextlib", "<", "/simulated_cuda/")
_REPORTED_SITES = 20


def call_site() -> str:
    """The innermost caller outside torch, and if that is a library, the one outside those."""
    frame: FrameType | None = sys._getframe(1)
    inner = ""
    while frame:
        file = frame.f_code.co_filename
        if not any(s in file for s in _PASSED_OVER):
            place = f"{'/'.join(Path(file).parts[-2:])}:{frame.f_lineno}"
            if "/lib/python" not in file:
                return f"{place} > {inner}" if inner else place
            inner = inner or place
        frame = frame.f_back
    return inner


def note_hazard(what: str) -> None:
    hazards[f"{what}, at {call_site()}"] += 1


def report() -> str:
    counts = {"waits": waits.total(), **totals}
    counts |= {f"{kind} shapes": len(seen) for kind, seen in shapes.items() if seen}
    lines = ["Simulated CUDA: " + ", ".join(f"{n:,} {what}" for what, n in counts.items())]
    if machine.devices > 1:
        lines.append(f"Devices made current: {sorted(contexts)}")
    lines += [f"{n:8,}  {site}" for site, n in waits.most_common(_REPORTED_SITES)]
    return "\n".join(lines + [f"HAZARD ({n:,} times): {what}" for what, n in hazards.items()])


def reset() -> None:
    """Starts the report afresh."""
    for counter in (waits, hazards, totals):
        counter.clear()
    for seen in (contexts, *shapes.values()):
        seen.clear()
