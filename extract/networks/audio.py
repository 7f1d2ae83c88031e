"""Audio encoders of transformers. Each gives "steps" in time, and a "vector" if it has its own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.extract.networks.pretrained import load_model
from reelcache.extract.weights import Weights


class AudioNetwork(nn.Module):
    """An encoder that takes sound of any length, as wav2vec 2.0 does."""

    pads = False  # whether its input is always one full window

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model

    def window_seconds(self, processor: Any) -> float:
        return 10.0

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"steps": self.model(inputs).last_hidden_state}


class _Whisper(AudioNetwork):
    pads = True

    def window_seconds(self, processor: Any) -> float:
        return float(processor.chunk_length)


class _Ast(AudioNetwork):
    pads = True

    def window_seconds(self, processor: Any) -> float:
        return float(processor.max_length * 0.010 + 0.015)  # frames of 25 ms, every 10 ms

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs, config = self.model(inputs), self.model.config
        bands = (config.num_mel_bins - config.patch_size) // config.frequency_stride + 1
        patches_BFTD = outputs.last_hidden_state[:, 2:].unflatten(1, (bands, -1))
        return {"vector": outputs.pooler_output, "steps": patches_BFTD.mean(1)}


class _Clap(AudioNetwork):
    """Only a whole window is projected into CLAP's space, so each window is one step."""

    pads = True

    def __init__(self, model: Any) -> None:
        super().__init__(model.audio_model)
        self.projection = model.audio_projection

    def window_seconds(self, processor: Any) -> float:
        return float(processor.max_length_s)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        is_longer_B1 = inputs.new_zeros(len(inputs), 1, dtype=torch.bool)
        vector_BD = self.projection(self.model(inputs, is_longer=is_longer_B1).pooler_output)
        return {"steps": functional.normalize(vector_BD)[:, None]}


def build_audio_network(weights: Weights) -> AudioNetwork:
    model = load_model(weights)
    families = {"whisper": _Whisper, "audio-spectrogram-transformer": _Ast, "clap": _Clap}
    return families.get(model.config.model_type, AudioNetwork)(model)
