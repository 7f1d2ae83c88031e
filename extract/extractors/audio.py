"""Any audio encoder of transformers: AST, CLAP, Whisper's, wav2vec 2.0 and its relatives."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.sound import ReadsSound, at_least, mean_over_time
from reelcache.extract.hub import PROCESSOR_FILES
from reelcache.extract.media.requests import SoundRequest
from reelcache.extract.weights import Library, Weights
from reelcache.features.rows import Array, Row

if TYPE_CHECKING:
    from reelcache.extract.runtime import Runner, Runtime

_SHORTEST_SECONDS = 0.1  # some encoders give nothing for less


class _Model(NamedTuple):
    run: "Runner"
    processor: Any
    window: float  # seconds
    pads: bool  # whether the processor fills a shorter window up


class AudioEncoder(ReadsSound):
    def locate(self, library: Library) -> Weights:
        return library.folder(self.model, self.weights, PROCESSOR_FILES)

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from transformers import AutoFeatureExtractor

        from reelcache.extract.networks.audio import build_audio_network
        from reelcache.extract.networks.pretrained import load_companion

        processor = load_companion(AutoFeatureExtractor, weights)
        network = build_audio_network(weights)
        window = network.window_seconds(processor)
        run = runtime.place(network, (2, 64), fixed_shape=network.pads)
        return _Model(run, processor, window, network.pads)

    def request(self, model: _Model) -> SoundRequest:
        return SoundRequest(model.processor.sampling_rate, model.window, self.most_windows)

    def extract(self, model: _Model, samples: Sequence[Sample]) -> Iterator[Row]:
        sounds = [sample.sound for sample in samples]
        encoded = iter(model.run([_input(model, w) for sound in sounds for w in sound.windows]))
        for sound in sounds:
            steps, vectors = [], []
            for window in sound.windows:
                outputs = next(encoded)
                steps_TD = outputs["steps"][0]
                if model.pads:  # leave out what the encoder made of the padding
                    heard = len(window) / sound.rate / model.window
                    steps_TD = steps_TD[: math.ceil(len(steps_TD) * heard - 1e-9)]
                steps.append(steps_TD)
                vectors.append(outputs["vector"][0] if "vector" in outputs else steps_TD.mean(0))
            yield {"features": mean_over_time(sound, vectors), **self.coarse_tokens(sound, steps)}


def _input(model: _Model, window: Array) -> Array:
    rate = model.processor.sampling_rate
    samples = at_least(window, round(rate * _SHORTEST_SECONDS))
    inputs = model.processor(samples, sampling_rate=rate, return_tensors="np")
    return np.asarray(inputs[model.processor.model_input_names[0]], np.float32)
