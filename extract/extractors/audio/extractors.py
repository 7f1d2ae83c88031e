"""The extractors that read sound: any audio encoder of transformers, and a log-mel baseline."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Deferred, Pretrained, Sample
from reelcache.extract.extractors.frames import Count, Fps, Layers
from reelcache.extract.media.requests import Sound, SoundRequest
from reelcache.features.common.rows import Array, Row, layer_name
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Outputs, Runner, Runtime
    from reelcache.extract.extractors.audio.networks import AudioNetwork

_ROUNDING = 1e-4


class ReadsSound(Pretrained):
    reads: ClassVar = "audio"
    added_later: ClassVar = {"fps": None}

    most_windows: Count = 32
    """A longer sound is sampled by this many of the model's windows, evenly spread."""
    token_seconds: Annotated[float, Field(ge=0.1)] = 1.0
    """Roughly how many seconds each entry of the array `windows` covers."""
    fps: Fps | None = None
    """Stores this many entries a second of all the sound, in place of `windows`."""

    def windows_of(self, rate: int, seconds: float) -> SoundRequest:
        if not self.fps:
            return SoundRequest(rate, seconds, self.most_windows)
        # No entry straddles two windows, or is longer than one.
        whole_entries = math.floor(seconds * self.fps + _ROUNDING) / self.fps
        return SoundRequest(rate, whole_entries or seconds, streamed=True)

    def entries(self, sound: Sound, steps: Iterable[Array]) -> dict[str, Array]:
        """Averages each window's (T, D) steps in stretches of 1/fps seconds."""
        assert self.fps
        features, times = [], []
        for (start, end), steps_TD in zip(sound.times, steps, strict=True):
            count = max(math.ceil((end - start) * self.fps - _ROUNDING), 1)
            edges = np.minimum(start + np.arange(count + 1) / self.fps, end)
            cuts = ((edges - start) / (end - start) * len(steps_TD)).round().astype(int)
            firsts = cuts[:-1].clip(max=len(steps_TD) - 1)
            ranges = zip(firsts, np.maximum(cuts[1:], firsts + 1), strict=True)
            features += [steps_TD[first:last].mean(0) for first, last in ranges]
            times.append(np.stack([edges[:-1], edges[1:]], axis=1))
        return {"features": np.stack(features), "times": np.concatenate(times)}

    def join(self, rows: Sequence[Row]) -> Row:
        """As with frames, a last entry counts only if more than half of it is there."""
        row = super().join(rows)
        lengths_T = np.diff(row["times"])[:, 0]
        is_stub = len(lengths_T) > 1 and lengths_T[-1] <= lengths_T[0] / 2 + _ROUNDING
        return {name: array[:-1] for name, array in row.items()} if is_stub else row

    def coarse_tokens(self, sound: Sound, steps: Iterable[Array]) -> dict[str, Array]:
        """Averages each window's (T, D) steps, which cover its sound evenly, in equal stretches."""
        tokens, times = [], []
        for (start, end), steps_TD in zip(sound.times, steps, strict=True):
            count = min(max(round((end - start) / self.token_seconds), 1), len(steps_TD))
            cuts = np.arange(count + 1) * len(steps_TD) // count
            sums_WD = np.stack([steps_TD[first:last].sum(0) for first, last in pairwise(cuts)])
            tokens.append(sums_WD / np.diff(cuts)[:, None].astype(sums_WD.dtype))
            seconds = start + (end - start) * cuts / len(steps_TD)
            times.append(np.stack([seconds[:-1], seconds[1:]], axis=1))
        return {"windows": np.concatenate(tokens), "times": np.concatenate(times)}


def mean_over_time(sound: Sound, vectors: Iterable[Array]) -> Array:
    """Of one vector for each window; a short last window counts for less."""
    lengths = [len(window) for window in sound.windows]
    return np.asarray(np.average(list(vectors), axis=0, weights=lengths))


def at_least(samples: Array, length: int) -> Array:
    """Followed by silence, if it is shorter."""
    return np.pad(samples, (0, max(length - len(samples), 0)))


_SHORTEST_SECONDS = 0.1  # some encoders give nothing for less
_USUAL_LAYERS = 6
_WITH_OWN_VECTOR = ("audio-spectrogram-transformer", "clap")


class _Model(NamedTuple):
    run: "Runner"
    network: "AudioNetwork"


class AudioEncoder(ReadsSound):
    """AST, CLAP, Whisper's encoder, or wav2vec 2.0 and its relatives."""

    stored_as: ClassVar = "audio"
    added_later: ClassVar = {"pad": True, "fps": None, "layers": ()}

    pad: bool = True
    """Whether Whisper gets a short sound filled up to 30 s, as in its training."""
    layers: Layers | None = None
    """Inner layers to store too; by default up to six of a speech encoder's."""

    def locate(self, library: Library) -> Weights:
        return library.folder(self.model, self.weights, PROCESSOR_FILES)

    def for_weights(self, weights: Weights) -> Self:
        """A speech encoder's last layer keeps the words, and little of how they were said."""
        if self.layers is not None:
            return self
        config = weights.json("config.json")
        depth = config.get("encoder_layers") or config.get("num_hidden_layers") or 0
        count = 0 if config.get("model_type") in _WITH_OWN_VECTOR else min(depth, _USUAL_LAYERS)
        layers = tuple(depth * step // count for step in range(1, count + 1))
        return self.model_copy(update={"layers": layers})

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from reelcache.extract.extractors.audio.networks import build_audio_network

        network = build_audio_network(weights, runtime.device, self.pad, self.layers or ())
        averaged = weights.json("config.json").get("model_type") not in _WITH_OWN_VECTOR
        run = runtime.place(network, (1, 64), network.fixed_shape, averaged=averaged)
        return _Model(run, network)

    def request(self, model: _Model) -> SoundRequest:
        seconds = model.network.window_seconds
        if self.fps and model.network.has_one_step:
            seconds = min(seconds, 1 / self.fps)
        return self.windows_of(model.network.rate, seconds)

    def prepare(self, model: _Model, sample: Sample) -> list[Array]:
        shortest = round(model.network.rate * _SHORTEST_SECONDS)
        return [model.network.prepare(at_least(w, shortest)) for w in sample.sound.windows]

    def extract(self, model: _Model, samples: Sequence[Sample]) -> Deferred:
        encoded = model.run.start([w for sample in samples for w in self.prepared(model, sample)])
        sounds = [sample.sound for sample in samples]
        return Deferred(lambda: self._rows(model.network, sounds, iter(encoded())))

    def _rows(
        self, network: "AudioNetwork", sounds: Sequence[Sound], encoded: Iterator["Outputs"]
    ) -> Iterator[Row]:
        for sound in sounds:
            heard = [_heard(network, next(encoded), len(w) / sound.rate) for w in sound.windows]
            steps = [outputs["steps"] for outputs in heard]
            if self.fps:
                row = self.entries(sound, steps)
            else:
                vectors = (outputs.get("vector", outputs["steps"].mean(0)) for outputs in heard)
                row = {"features": mean_over_time(sound, vectors)}
                row |= self.coarse_tokens(sound, steps)
            for name in map(layer_name, self.layers or ()):
                moments = (_moments(outputs[name]) for outputs in heard)
                row[name] = _mean_and_deviation(
                    self.entries(sound, moments)["features"]
                    if self.fps
                    else mean_over_time(sound, (each.mean(0) for each in moments))
                )
            yield row


def _heard(network: "AudioNetwork", outputs: "Outputs", seconds: float) -> "Outputs":
    """One window's outputs, without the steps that the encoder made of its padding."""
    share = seconds / network.covered_seconds(seconds)
    return {
        name: own if name == "vector" else own[: math.ceil(len(own) * share - 1e-9)]
        for name, [own] in outputs.items()
    }


_RATE, _FFT, _HOP = 22_050, 1024, 512
_WINDOW_SECONDS = 30


class LogMel(ReadsSound):
    """A log-mel spectrogram, which needs no weights."""

    stored_as: ClassVar = "log_mel"

    model: Literal["log-mel"]
    weights: None = None
    bands: Annotated[int, Field(ge=1, le=128)] = 64
    """The number of mel bands."""

    def request(self, model: Any) -> SoundRequest:
        return self.windows_of(_RATE, _WINDOW_SECONDS)

    def extract(self, model: Any, samples: Sequence[Sample]) -> Iterator[Row]:
        for sample in samples:
            moments = [_moments(self._decibels(window)) for window in sample.sound.windows]
            if self.fps:
                entries = self.entries(sample.sound, moments)
                yield entries | {"features": _mean_and_deviation(entries["features"])}
                continue
            tokens = self.coarse_tokens(sample.sound, moments)
            yield {
                "features": _mean_and_deviation(np.concatenate(moments).mean(0)),
                "windows": _mean_and_deviation(tokens["windows"]),
                "times": tokens["times"],
            }

    def _decibels(self, window: Array) -> Array:
        import librosa

        power_BT = librosa.feature.melspectrogram(
            y=at_least(window, _FFT), sr=_RATE, n_fft=_FFT, hop_length=_HOP, n_mels=self.bands
        )
        return np.asarray(librosa.power_to_db(power_BT, top_db=None).T, np.float64)


def _moments(steps_TD: Array) -> Array:
    """The mean of squares over a stretch gives its deviation."""
    return np.hstack([steps_TD, np.square(steps_TD, dtype=np.float64)])


def _mean_and_deviation(moments: Array) -> Array:
    mean, square = np.split(moments, 2, axis=-1)
    return np.concatenate([mean, np.sqrt((square - mean**2).clip(0))], axis=-1)
