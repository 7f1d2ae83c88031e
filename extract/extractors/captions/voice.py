"""Finds speech with Silero's voice activity detector, on the CPU."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load
from torch import nn
from torch.nn import functional

from reelcache.features.common.rows import Array

_STEP, _CONTEXT = 512, 64  # samples at 16 kHz
_STEPS_AT_ONCE = 1024
_STRIDES = (1, 2, 2, 1)
_MARGIN_MS, _SHORTEST_PAUSE_MS, _SHORTEST_SPEECH_MS = 200, 300, 150


class VoiceDetector:
    """The library's own model takes one step at a call, which is eight times as slow."""

    def __init__(self, weights: Path) -> None:
        threads = torch.get_num_threads()
        import silero_vad

        torch.set_num_threads(threads)  # the import sets it to one
        self._from_probabilities = silero_vad.get_speech_timestamps_from_probs
        self._weights = load(weights.read_bytes())
        self._lstm = nn.LSTM(*[self._weights["lstm_cell.weight_hh"].shape[1]] * 2)
        names = self._lstm.state_dict()
        self._lstm.load_state_dict(
            {name: self._weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in names}
        )

    def stretches(self, samples: Array, longest_seconds: float) -> Array:
        """(S, 2): the first sample of each stretch of speech, and the one past its last."""
        found = self._from_probabilities(
            self.probabilities(samples).tolist(),
            min_speech_duration_ms=_SHORTEST_SPEECH_MS,
            max_speech_duration_s=longest_seconds,
            min_silence_duration_ms=_SHORTEST_PAUSE_MS,
            speech_pad_ms=_MARGIN_MS,
            audio_length_samples=len(samples),
        )
        return np.array([(each["start"], each["end"]) for each in found], int).reshape(-1, 2)

    @torch.inference_mode()
    def probabilities(self, samples: Array) -> Array:
        """That there is speech, for each step."""
        padded = torch.from_numpy(np.pad(samples, (_CONTEXT, -len(samples) % _STEP)))
        state, found = None, []
        for steps_TN in padded.unfold(0, _CONTEXT + _STEP, _STEP).split(_STEPS_AT_ONCE):
            waves_T1N = functional.pad(steps_TN[:, None], (0, _CONTEXT), "reflect")
            maps_TCF = torch.hypot(*self._convolve("stft_conv", waves_T1N, 128).chunk(2, 1))
            for number, stride in enumerate(_STRIDES, 1):
                maps_TCF = self._convolve(f"conv{number}", maps_TCF, stride, 1).relu()
            states_TC, state = self._lstm(maps_TCF[..., 0], state)
            found.append(self._convolve("final_conv", states_TC.relu()[..., None]).flatten())
        return torch.cat(found).sigmoid().numpy()

    def _convolve(
        self, name: str, maps: torch.Tensor, stride: int = 1, padding: int = 0
    ) -> torch.Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return functional.conv1d(maps, weight, bias, stride, padding)
