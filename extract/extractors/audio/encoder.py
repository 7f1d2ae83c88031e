"""Any audio encoder of transformers: AST, CLAP, Whisper's, wav2vec 2.0 and its relatives."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.audio.sound import ReadsSound, at_least, mean_over_time
from reelcache.extract.media.requests import SoundRequest
from reelcache.features.common.rows import Row
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime
    from reelcache.extract.extractors.audio.encoder_network import AudioNetwork

_SHORTEST_SECONDS = 0.1  # some encoders give nothing for less


class _Model(NamedTuple):
    run: "Runner"
    network: "AudioNetwork"


class AudioEncoder(ReadsSound):
    stored_as: ClassVar = "audio"
    added_later: ClassVar = {"pad": True, "fps": None}

    pad: bool = True  # whether Whisper gets a short sound filled up to 30 s, as in its training

    def locate(self, library: Library) -> Weights:
        return library.folder(self.model, self.weights, PROCESSOR_FILES)

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from reelcache.extract.extractors.audio.encoder_network import build_audio_network

        network = build_audio_network(weights, runtime.device, self.pad)
        return _Model(runtime.place(network, (2, 64), network.fixed_shape), network)

    def request(self, model: _Model) -> SoundRequest:
        seconds = model.network.window_seconds
        if self.fps and model.network.has_one_step:
            seconds = min(seconds, 1 / self.fps)
        return self.windows_of(model.network.rate, seconds)

    def extract(self, model: _Model, samples: Sequence[Sample]) -> Iterator[Row]:
        network, sounds = model.network, [sample.sound for sample in samples]
        shortest = round(network.rate * _SHORTEST_SECONDS)
        inputs = [network.prepare(at_least(w, shortest)) for sound in sounds for w in sound.windows]
        encoded = iter(model.run(inputs))
        for sound in sounds:
            steps, vectors = [], []
            for window in sound.windows:
                outputs, seconds = next(encoded), len(window) / sound.rate
                steps_TD = outputs["steps"][0]
                # What the encoder made of the padding is left out.
                heard = len(steps_TD) * seconds / network.covered_seconds(seconds)
                steps.append(steps_TD := steps_TD[: math.ceil(heard - 1e-9)])
                vectors.append(outputs["vector"][0] if "vector" in outputs else steps_TD.mean(0))
            if self.fps:
                yield self.entries(sound, steps)
            else:
                pooled = {"features": mean_over_time(sound, vectors)}
                yield pooled | self.coarse_tokens(sound, steps)
