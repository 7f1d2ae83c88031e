"""The `transcript` stage on generated speech that is half silence. Downloads the model.

The rivals are transformers' pipeline, and faster-whisper if it is installed.
"""

import csv
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.extraction import extraction
from benchmarks.harness import Comparison, compare
from benchmarks.support.inputs import DATA
from benchmarks.support.speech import RATE, record, spoken, stored_lines, word_error_rate
from reelcache.extract.media.audio import read_sound
from reelcache.features.common.processor import has_bfloat16_units

MODEL = "openai/whisper-base"
_SENTENCES = 40


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device == "cpu" and DATA.is_dir() and shutil.which("espeak-ng") and not quick:
        with tempfile.TemporaryDirectory() as folder:
            yield from comparisons(Path(folder), rivals(Path(folder)))


def comparisons(folder: Path, rivals: dict[str, Callable], speak=spoken) -> Iterator[Comparison]:
    """Each side loads its model and reads the file."""
    (path := folder / "sounds" / "talk.wav").parent.mkdir()
    with (DATA / "nextqa-captions" / "captions.csv").open() as file:
        texts = [f"{row['caption'].capitalize()}." for row in csv.DictReader(file)][:_SENTENCES]
    # Pauses between 0 and 8 s, about as long as the sentences.
    pauses = np.random.default_rng(0).uniform(0, 8, len(texts)).tolist()
    truth = record(path, [x for pair in zip(pauses, texts, strict=True) for x in pair], speak=speak)
    share = sum(line.end - line.start for line in truth) / truth[-1].end
    work = f"`transcript`, {truth[-1].end:.0f} s of which {share:.0%} are speech"
    ours, notes = extraction(path.parent, "cpu", recipe="modern", stages=["transcript"]), []

    def agree(expected: str, data) -> None:
        lines = stored_lines(data, path.name)
        heard = " ".join(line.text for line in lines)
        rates = [word_error_rate(" ".join(texts), each) for each in (heard, expected)]
        gaps_TL2 = np.abs(np.array([t[1:] for t in truth])[:, None] - [n[1:] for n in lines])
        notes.append(
            f"word error rate {rates[0]:.1f}% against {rates[1]:.1f}%; "
            f"{len(lines)} lines for {len(truth)} sentences, "
            f"each edge within {gaps_TL2.min(0).max():.2f} s of a sentence's"
        )

    for name, rival in rivals.items():
        yield replace(compare(work, name, partial(rival, path), ours, agree, 1), note=notes[-1])


def rivals(folder: Path) -> dict[str, Callable[[Path], str]]:
    transformers.pipeline("automatic-speech-recognition", MODEL)  # imports, for all sides
    found = {}
    for dtype in ["float32", *["bfloat16"] * has_bfloat16_units()]:
        found[f"pipeline, sequential, {dtype}"] = partial(_pipeline, dtype=dtype)
        chunks = {"chunk_length_s": 30, "batch_size": 8}
        found[f"pipeline, in chunks, {dtype}"] = partial(_pipeline, dtype=dtype, **chunks)
    if has_bfloat16_units():  # where torch's fused attention is slow for a single query
        eager = {"dtype": "bfloat16", "model_kwargs": {"attn_implementation": "eager"}}
        found["pipeline, sequential, bfloat16, plain attention"] = partial(_pipeline, **eager)
    if find_spec("faster_whisper"):
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(MODEL, copy_files=["tokenizer.json"])
        converted = converter.convert(str(folder / "converted"), quantization="int8")
        found["faster-whisper, batched, int8"] = partial(_faster_whisper, converted)
    return found


def _pipeline(path: Path, **options) -> str:
    """Greedy, as the stage is. The library's default of five beams is slower."""
    pipeline = transformers.pipeline("automatic-speech-recognition", MODEL, device="cpu", **options)
    sound = read_sound(path, RATE).windows[0]
    return pipeline(sound, return_timestamps=True, generate_kwargs={"num_beams": 1})["text"]


def _faster_whisper(model: str, path: Path) -> str:
    """With its own detector, and with the times that it needs to give a line for each sentence."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    loaded = WhisperModel(model, "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())
    sound, pipeline = read_sound(path, RATE).windows[0], BatchedInferencePipeline(loaded)
    lines, _ = pipeline.transcribe(sound, beam_size=1, without_timestamps=False)
    return " ".join(line.text for line in lines)
