"""Timed lines of what is said: a detector finds the speech, and Whisper hears nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.extractors.captions.captioner import sentence_ends
from reelcache.extract.media.requests import SoundRequest
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.rows import Array, Row
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import locate_text_model

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime
    from reelcache.extract.extractors.captions.voice import VoiceDetector
    from reelcache.extract.extractors.captions.whisper import Whisper, Word

RATE = 16_000
_PIECE_SECONDS, _SLACK_SECONDS = 240, 15
_PAUSE_SECONDS = 0.5  # between stretches of speech, beyond their margins; it ends a line
_LONGEST_LINE_SECONDS = 12
_DETECTOR = "speech detector"  # the role of its weights


def detector_file() -> Path:
    """Silero's weights come with its package, whose import would load torch."""
    if not ((spec := find_spec("silero_vad")) and spec.origin):
        raise UsageError("A transcript needs silero-vad: pip install silero-vad.")
    return Path(spec.origin).parent / "data" / "silero_vad_16k.safetensors"


class _Models(NamedTuple):
    detector: "VoiceDetector"
    whisper: "Whisper"


class Transcriber(Pretrained):
    """A Whisper model of transformers, which writes down what is said."""

    stored_as: ClassVar = "transcript"
    reads: ClassVar = "audio"

    language: str | None = None
    """A code such as `de`. Without it, the language is detected in each half minute of speech."""

    def locate(self, library: Library) -> Weights:
        companions = [*PROCESSOR_FILES, "generation_config.json"]
        weights = locate_text_model(library, self.model, self.weights, companions)
        if weights.json("config.json").get("model_type") != "whisper":
            raise UsageError(
                f"{library.stage}: {self.model} is no Whisper model, as openai/whisper-base is."
            )
        tokens = weights.json("generation_config.json").get("lang_to_id") or ["en"]
        known = [token.strip("<|>") for token in tokens]
        if self.language is not None and self.language not in known:
            problem = unknown("language", self.language, known)
            raise UsageError(f"{library.stage}: {problem} Give a code, such as en.")
        return replace(weights, files={**weights.files, _DETECTOR: detector_file()})

    def load(self, weights: Weights, runtime: "Runtime") -> _Models:
        from reelcache.extract.extractors.captions.voice import VoiceDetector
        from reelcache.extract.extractors.captions.whisper import Whisper

        detector = VoiceDetector(weights.files[_DETECTOR])
        return _Models(detector, Whisper(weights, runtime, self.language))

    def request(self, model: _Models) -> SoundRequest:
        return SoundRequest(RATE, _PIECE_SECONDS, streamed=True, slack=_SLACK_SECONDS)

    def prepare(self, model: _Models, sample: Sample) -> list[Array]:
        longest = model.whisper.window / RATE
        return [model.detector.stretches(window, longest) for window in sample.sound.windows]

    def extract(self, model: _Models, samples: Sequence[Sample]) -> Iterator[Row]:
        speech = [self.prepared(model, sample) for sample in samples]
        windows = [window for sample in samples for window in sample.sound.windows]
        heard = iter(model.whisper.transcribe(windows, [each for own in speech for each in own]))
        for sample, own in zip(samples, speech, strict=True):
            yield captions_to_row(
                line
                for start, stretches_S2 in zip(sample.sound.times[:, 0], own, strict=True)
                for line in lines_of(next(heard), stretches_S2, start)
            )


def lines_of(words: Sequence["Word"], stretches_S2: Array, offset: float) -> Iterator[Caption]:
    """A line ends with a sentence or at a pause. Beside a pause, the detector gives its time."""
    times_S2 = stretches_S2 / RATE
    owners_W = np.searchsorted(stretches_S2[:, 0], [word.first for word in words], "right") - 1
    spans: list[tuple[Word, float, float]] = []
    for owner, group in groupby(zip(owners_W, words, strict=True), lambda pair: pair[0]):
        own, (start, end) = [word for _, word in group], times_S2[owner]
        between = [(a.last + b.first) / 2 / RATE for a, b in pairwise(own)]
        edges = np.clip([start, *between, end], start, end)
        spans += zip(own, edges[:-1], edges[1:], strict=True)

    ends = set(sentence_ends("".join(word.text for word in words)))
    text, begun, written = "", 0.0, 0
    for number, (word, start, end) in enumerate(spans, 1):
        begun = begun if text else start
        text, written = text + word.text, written + len(word.text)
        is_last = number == len(spans) or spans[number][1] - end >= _PAUSE_SECONDS
        is_sentence = written in ends or text.endswith(tuple("。！？؟।"))
        if is_last or is_sentence or end - begun >= _LONGEST_LINE_SECONDS:
            if any(map(str.isalnum, text)):
                yield Caption(text.strip(), round(offset + begun, 2), round(offset + end, 2))
            text = ""
