"""Generated speech with known words and times, and the word error rate. Needs espeak-ng."""

import re
import subprocess
import wave
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soxr

from reelcache.features.captions import Caption, captions_from_row

RATE = 16_000


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    """Without silence at either end."""
    command = ["espeak-ng", "--stdout", "-s", "150", "-v", voice, text]
    file = subprocess.run(command, capture_output=True, check=True).stdout
    samples = np.frombuffer(file[44:], np.int16).astype(np.float32) / 2**15
    loud = np.flatnonzero(np.abs(samples) > 0.01)
    return soxr.resample(samples[loud[0] : loud[-1]], 22_050, RATE)


def record(path: Path, script: Iterable[str | float], voice="en-us", speak=spoken) -> list[Caption]:
    """Writes sentences and pauses of so many seconds, over faint noise. Returns the true lines."""
    lines, noise = [], np.random.default_rng(0)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for part in script:
            start, is_text = file.tell() / RATE, isinstance(part, str)
            samples = speak(part, voice) if is_text else np.zeros(round(part * RATE))
            samples = 0.8 * samples + noise.normal(0, 0.002, len(samples))
            file.writeframes((samples * 2**15).astype(np.int16).tobytes())
            lines += [Caption(part, start, file.tell() / RATE)] if is_text else []
    return lines


def stored_lines(data, id: str) -> list[Caption]:
    return captions_from_row({a: data[f"transcript.{a}"][id] for a in data.arrays("transcript")})


def word_error_rate(truth: str, heard: str) -> float:
    """In percent, without case and punctuation."""
    true, found = (re.findall(r"[\w']+", text.lower()) for text in (truth, heard))
    edits = list(range(len(found) + 1))
    for count, word in enumerate(true, 1):
        before, edits = edits, [count]
        for at, other in enumerate(found):
            edits.append(min(before[at] + (word != other), before[at + 1] + 1, edits[at] + 1))
    return 100 * edits[-1] / len(true)
