"""A baseline without weights: the mean and deviation of each band of a log-mel spectrogram."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.audio.sound import ReadsSound, at_least
from reelcache.extract.media.requests import SoundRequest
from reelcache.features.common.rows import Array, Row

_RATE, _FFT, _HOP = 22_050, 1024, 512
_WINDOW_SECONDS = 30


class LogMel(ReadsSound):
    stored_as: ClassVar = "log_mel"

    model: Literal["log-mel"]
    weights: None = None
    bands: Annotated[int, Field(ge=1, le=128)] = 64

    def request(self, model: Any) -> SoundRequest:
        return self.windows_of(_RATE, _WINDOW_SECONDS)

    def extract(self, model: Any, samples: Sequence[Sample]) -> Iterator[Row]:
        for sample in samples:
            spectra = [self._decibels(window) for window in sample.sound.windows]
            # The mean of squares over a stretch gives its deviation.
            moments = [np.hstack([spectrum_TB, spectrum_TB**2]) for spectrum_TB in spectra]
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


def _mean_and_deviation(moments: Array) -> Array:
    mean, square = np.split(moments, 2, axis=-1)
    return np.concatenate([mean, np.sqrt((square - mean**2).clip(0))], axis=-1)
