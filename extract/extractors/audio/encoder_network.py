"""Audio encoders of transformers. Each gives "steps" in time, and a "vector" if it has its own."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoFeatureExtractor

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model


class AudioNetwork(nn.Module):
    """An encoder that takes sound of any length, as wav2vec 2.0 does."""

    fixed_shape = False  # whether its processor fills every window up

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.processor, self.rate = processor, int(processor.sampling_rate)

    @property
    def window_seconds(self) -> float:
        return 10.0

    def covered_seconds(self, seconds: float) -> float:
        """How much the steps span for a window with that much sound. The rest is padding."""
        return self.window_seconds if self.fixed_shape else seconds

    def prepare(self, samples: Array, **options: Any) -> Array:
        """A batch of one."""
        inputs = self.processor(samples, sampling_rate=self.rate, return_tensors="np", **options)
        return np.asarray(inputs[self.processor.model_input_names[0]], np.float32)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"steps": self.model(inputs).last_hidden_state}


class _Ast(AudioNetwork):
    fixed_shape = True

    @property
    def window_seconds(self) -> float:
        return float(self.processor.max_length * 0.010 + 0.015)  # frames of 25 ms, every 10 ms

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs, config = self.model(inputs), self.model.config
        bands = (config.num_mel_bins - config.patch_size) // config.frequency_stride + 1
        patches_BFTD = outputs.last_hidden_state[:, 2:].unflatten(1, (bands, -1))
        return {"vector": outputs.pooler_output, "steps": patches_BFTD.mean(1)}


class _Clap(AudioNetwork):
    """Only a whole window is projected into CLAP's space, so each window is one step."""

    fixed_shape = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model.audio_model, processor)
        self.projection = model.audio_projection

    @property
    def window_seconds(self) -> float:
        return float(self.processor.max_length_s)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        is_longer_B1 = inputs.new_zeros(len(inputs), 1, dtype=torch.bool)
        vector_BD = self.projection(self.model(inputs, is_longer=is_longer_B1).pooler_output)
        return {"steps": functional.normalize(vector_BD)[:, None]}


class _Whisper(AudioNetwork):
    """Whisper's encoder, written out so that as little as possible is computed of the padding."""

    pad = True

    @property
    def window_seconds(self) -> float:
        return float(self.processor.chunk_length)

    def covered_seconds(self, seconds: float) -> float:
        # Whole seconds, so that sounds share batches, with a last column of pure silence.
        return min(math.ceil(seconds + 0.1), self.window_seconds)

    def prepare(self, samples: Array, **options: Any) -> Array:
        seconds = self.covered_seconds(len(samples) / self.rate)
        return super().prepare(samples, max_length=round(seconds * self.rate), **options)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        encoder, wanted = self.model, inputs.shape[2] // 2
        if self.pad:
            silence = 2 * encoder.max_source_positions - inputs.shape[2]
            inputs = functional.pad(inputs, (0, silence), mode="replicate")
        steps_BTD = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(inputs)))).mT
        steps_BTD = steps_BTD + encoder.embed_positions.weight[: steps_BTD.shape[1]]
        for layer in encoder.layers:
            steps_BTD = _attend(layer, steps_BTD, wanted if layer is encoder.layers[-1] else None)
        return {"steps": encoder.layer_norm(steps_BTD)}


def _attend(layer: Any, steps_BTD: Tensor, wanted: int | None) -> Tensor:
    """One of Whisper's layers, for the first `wanted` steps. They still attend to all."""
    attention, normed_BTD = layer.self_attn, layer.self_attn_layer_norm(steps_BTD)
    projected = (
        attention.q_proj(normed_BTD[:, :wanted]),
        attention.k_proj(normed_BTD),
        attention.v_proj(normed_BTD),
    )
    heads = (each.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for each in projected)
    mixed_BTD = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    steps_BTD = steps_BTD[:, :wanted] + attention.out_proj(mixed_BTD)
    hidden_BTH = layer.activation_fn(layer.fc1(layer.final_layer_norm(steps_BTD)))
    return torch.add(steps_BTD, layer.fc2(hidden_BTH))


def build_audio_network(weights: Weights, pad: bool) -> AudioNetwork:
    processor, model = load_companion(AutoFeatureExtractor, weights), load_model(weights)
    families = {"whisper": _Whisper, "audio-spectrogram-transformer": _Ast, "clap": _Clap}
    network = families.get(model.config.model_type, AudioNetwork)(model, processor)
    if isinstance(network, _Whisper):
        network.pad = pad
    elif network.fixed_shape and not pad:
        raise UsageError("it needs its padding; leave pad=false out.")
    return network
