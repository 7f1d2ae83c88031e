"""AudioCLIP's audio tower, fed as its authors feed it or as PACS's baseline does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Deferred, Sample
from reelcache.extract.extractors.audio.extractors import ReadsSound, mean_over_time
from reelcache.extract.media.requests import Sound, SoundRequest
from reelcache.features.common.rows import Array, Row
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Outputs, Runner, Runtime

URL = (
    "https://github.com/AndreyGuzhov/AudioCLIP/releases/download/v0.1/AudioCLIP-Partial-Training.pt"
)
_RATE = 44_100
# The file also holds CLIP's two towers, an empty bias, and the window, which was never trained.
_UNUSED = """
    visual. transformer. token_embedding. positional_embedding ln_final. text_projection
    logit_scale fbsp.bias window
""".split()  # noqa: SIM905
_MIN_SIMILARITY = 0.999
_MIN_SIMILARITY_OF_ONE = 0.999_995  # a lone sound does not show how little sounds differ


class AudioClip(ReadsSound):
    """AudioCLIP's audio tower, ESResNeXt-fbsp, as `model: audioclip`."""

    stored_as: ClassVar = "audioclip"

    model: Literal["audioclip"]
    seconds: Annotated[float, Field(ge=0.1, le=30)] = 5.0
    """The length of a window of sound."""
    scale: Literal["16-bit", "unit"] = "16-bit"
    """The range of the samples: 16-bit values as in training, or -1 to 1 as in PACS's baseline."""
    excerpt: bool = False
    """Without `fps`, read one window only: the sound's middle, or an end if the middle is quiet."""

    def locate(self, library: Library) -> Weights:
        return library.checkpoint(self.model, self.weights, url=URL)

    def load(self, weights: Weights, runtime: "Runtime") -> "Runner":
        from reelcache.extract.extractors.audio.esresnext_network import EsResNeXt
        from reelcache.features.weights.checkpoints import fill

        network = fill(EsResNeXt(), weights, prefix="audio.", unused=_UNUSED)
        network.fbsp.settle()
        return runtime.place(network, (1, 32), fixed_shape=True, compare=_compare_differences)

    @property
    def _window(self) -> float:
        return min(self.seconds, 1 / self.fps) if self.fps else self.seconds

    def request(self, model: "Runner") -> SoundRequest:
        if self.excerpt and not self.fps:  # chosen from the sound's first `most_windows`
            return SoundRequest(_RATE, self.seconds * self.most_windows, max_windows=1)
        return self.windows_of(_RATE, self._window)

    def prepare(self, model: "Runner", sample: Sample) -> tuple[Sound, Array]:
        """What is heard of the sample's sound, and its windows as the network takes them."""
        sound, length = sample.sound, max(round(self._window * _RATE), 1)
        if self.excerpt and not self.fps:
            first = _excerpt_start(sound.windows[0], length)
            window = sound.windows[0][first : first + length]
            times_12 = sound.times[0, 0] + np.array([[first, first + len(window)]]) / _RATE
            sound = replace(sound, windows=(window,), times=times_12)
        samples_WS = np.stack([_centred(window, length) for window in sound.windows])
        if self.scale == "16-bit":
            samples_WS *= 32768
        # Of samples from -1 to 1, these steps in float32 keep only 9 bits. That rounding is part
        # of what PACS's baseline hears, so they run on the host, alike for every device.
        return sound, (samples_WS + 32768) * 2 / 65535 - 1

    def extract(self, model: "Runner", samples: Sequence[Sample]) -> Deferred:
        sounds, stacks = zip(*(self.prepared(model, sample) for sample in samples), strict=True)
        encoded = model.start(stacks)
        return Deferred(lambda: self._rows(sounds, encoded()))

    def _rows(self, sounds: Sequence[Sound], encoded: Sequence["Outputs"]) -> Iterator[Row]:
        for sound, outputs in zip(sounds, encoded, strict=True):
            vectors_WD = outputs["features"]
            vectors_WD = vectors_WD / np.linalg.norm(vectors_WD, axis=1, keepdims=True)
            if self.fps:
                yield self.entries(sound, vectors_WD[:, None])
            else:
                tokens = self.coarse_tokens(sound, vectors_WD[:, None])
                yield {"features": mean_over_time(sound, vectors_WD), **tokens}


def _excerpt_start(samples: Array, length: int) -> int:
    """The middle, or if that is quiet the start, or the end if the start is louder yet quiet."""
    if (spare := len(samples) - length) <= 0:
        return 0
    middle, quiet = round(spare / 2), samples.std() / 2
    in_middle, at_start = samples[middle : middle + length].std(), samples[:length].std()
    if in_middle >= quiet:
        return middle
    return spare if in_middle < at_start < quiet else 0


def _centred(samples: Array, length: int) -> Array:
    """A short sound is filled up on both sides with its first and its last sample."""
    lacking = length - len(samples)
    return np.pad(samples, (round(lacking / 2), lacking - round(lacking / 2)), mode="edge")


def _compare_differences(fast: "Outputs", plain: "Outputs") -> str:
    """Sounds far fainter than those of training may all get nearly one vector. So a speed-up must
    also keep what sets them apart."""
    from reelcache.extract.engine.speedups import compare_by_cosine

    if not np.ptp(plain["features"], axis=0).any():
        return compare_by_cosine(_MIN_SIMILARITY_OF_ONE, fast, plain)
    centred = ({"features": o["features"] - o["features"].mean(0)} for o in (fast, plain))
    return compare_by_cosine(_MIN_SIMILARITY, fast, plain) or compare_by_cosine(
        _MIN_SIMILARITY, *centred
    )
