"""Audio encoders of transformers. Each gives "steps" in time, and a "vector" if it has its own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoFeatureExtractor

from reelcache.extract.extractors.probes import check_same, chosen_layers, noise, probing
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model

_PROBE_SECONDS = 0.53


class AudioNetwork(nn.Module):
    """An encoder that takes sound of any length, as wav2vec 2.0 does."""

    fixed_shape = False  # whether its processor fills every window up
    has_one_step = False  # for a whole window
    layers: Sequence[int] = ()  # whose steps it gives too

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

    def process(self, samples: Array, **options: Any) -> Any:
        return self.processor(samples, sampling_rate=self.rate, return_tensors="pt", **options)

    def prepare(self, samples: Array, **options: Any) -> Array:
        """A batch of one, without any steps that the processor masks."""
        inputs = self.process(samples, **options)
        main, mask_1T = inputs[self.processor.model_input_names[0]], inputs.get("attention_mask")
        if not self.fixed_shape and mask_1T is not None and mask_1T.shape == main.shape[:2]:
            main = main[:, : int(mask_1T.sum())]
        return np.asarray(main, np.float32)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs = self.model(inputs, output_hidden_states=bool(self.layers))
        return {"steps": outputs.last_hidden_state, **self.inner(outputs)}

    def inner(self, outputs: Any) -> dict[str, Tensor]:
        """The library's first state is the first layer's input."""
        return chosen_layers(outputs.hidden_states[1:], self.layers) if self.layers else {}

    def plain(self, inputs: Any) -> Tensor:
        """The first of `forward`'s outputs, from all that the processor gives."""
        steps_BTD: Tensor = self.model(**inputs).last_hidden_state
        return steps_BTD

    def check(self, batch: Tensor, own_inputs: Any) -> None:
        """`own_inputs` are the processor's for the batch's first sound."""
        found = next(iter(self(batch).values()))
        check_same(found[:1], self.plain(own_inputs)[:, : found.shape[1]])


class _Ast(AudioNetwork):
    fixed_shape = True

    @property
    def window_seconds(self) -> float:
        return float(self.processor.max_length * 0.010 + 0.015)  # frames of 25 ms, every 10 ms

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs = self.model(inputs, output_hidden_states=bool(self.layers))
        config, states = self.model.config, {"steps": outputs.last_hidden_state}
        bands = (config.num_mel_bins - config.patch_size) // config.frequency_stride + 1
        return {"vector": outputs.pooler_output} | {
            name: tokens_BLD[:, 2:].unflatten(1, (bands, -1)).mean(1)
            for name, tokens_BLD in (states | self.inner(outputs)).items()
        }

    def plain(self, inputs: Any) -> Tensor:
        vector_BD: Tensor = self.model(inputs["input_values"]).pooler_output
        return vector_BD


class _Clap(AudioNetwork):
    """Only a whole window is projected into CLAP's space, so each window is one step."""

    fixed_shape = has_one_step = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        model.text_model = None

    @property
    def window_seconds(self) -> float:
        return float(self.processor.max_length_s)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        # A processor that fuses marks a lone sound as long, however short it is.
        fuses = self.processor.truncation == "fusion"
        is_longer_B1 = inputs.new_full((len(inputs), 1), fuses, dtype=torch.bool)
        return {"steps": self.plain({"input_features": inputs, "is_longer": is_longer_B1})}

    def plain(self, inputs: Any) -> Tensor:
        features = inputs["input_features"].float()
        outputs = self.model.get_audio_features(features, is_longer=inputs["is_longer"])
        vector_BD: Tensor = outputs.pooler_output
        return vector_BD[:, None]


class _Whisper(AudioNetwork):
    """Its padding is silence, so one column of the spectrogram stands for all of it."""

    pads = True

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
        steps_BTD = self._convolved_with_padding(inputs) if self.pads else self._convolved(inputs)
        return self._encoded(steps_BTD, inputs.shape[2] // 2)

    def check(self, batch: Tensor, own_inputs: Any) -> None:
        """The library's layers get the library's input. Passes over 30 s would take too long."""
        padded_1TD = self._convolved(own_inputs["input_features"])
        check_same(self._convolved_with_padding(batch)[:1], padded_1TD)
        steps_2TD = self._convolved(batch)
        expected_1TD = steps_2TD[:1] + self.model.embed_positions.weight[: steps_2TD.shape[1]]
        for layer in self.model.layers:
            expected_1TD = layer(expected_1TD, None)
        found_2TD = self._encoded(steps_2TD, 9)["steps"]
        check_same(found_2TD[:1], self.model.layer_norm(expected_1TD)[:, :9])

    def _convolved(self, inputs: Tensor) -> Tensor:
        """The library's encoder refuses a short input, but its layers take one."""
        first, second = self.model.conv1, self.model.conv2
        return functional.gelu(second(functional.gelu(first(inputs)))).mT.contiguous()

    def _convolved_with_padding(self, inputs: Tensor) -> Tensor:
        """Silent steps are all alike, but for the last, so only a few are computed."""
        steps = self.model.max_source_positions
        silence = min(2 * steps - inputs.shape[2], 8)
        some_BTD = self._convolved(functional.pad(inputs, (0, silence), mode="replicate"))
        repeated_BTD = some_BTD[:, -2:-1].expand(-1, steps - some_BTD.shape[1], -1)
        return torch.cat([some_BTD[:, :-1], repeated_BTD, some_BTD[:, -1:]], 1)

    def _encoded(self, steps_BTD: Tensor, count: int) -> dict[str, Tensor]:
        """The first `count` steps. The last layer reads the others, but need not compute them."""
        *layers, last = self.model.layers
        steps_BTD, states = steps_BTD + self.model.embed_positions.weight[: steps_BTD.shape[1]], []
        for layer in layers:
            steps_BTD = layer(steps_BTD, None)
            states.append(steps_BTD[:, :count])
        normed_BTD = last.self_attn_layer_norm(steps_BTD)
        kept_BCD = steps_BTD[:, :count] + last.self_attn(normed_BTD[:, :count], normed_BTD)[0]
        kept_BCD = kept_BCD + last.fc2(
            last.activation_fn(last.fc1(last.final_layer_norm(kept_BCD)))
        )
        states.append(self.model.layer_norm(kept_BCD))
        return {"steps": states[-1], **chosen_layers(states, self.layers)}


def build_audio_network(
    weights: Weights, device: torch.device, pad: bool, layers: Sequence[int] = ()
) -> AudioNetwork:
    processor, model = load_companion(AutoFeatureExtractor, weights), load_model(weights)
    families = {"audio-spectrogram-transformer": _Ast, "clap": _Clap, "whisper": _Whisper}
    network = families.get(model.config.model_type, AudioNetwork)(model, processor)
    network.layers = layers
    if layers and network.has_one_step:
        raise UsageError("it gives only its own vector; leave `layers` out.")
    if isinstance(network, _Whisper):
        network.pads = pad
    elif network.fixed_shape and not pad:
        raise UsageError("it needs its padding; leave pad=false out.")
    sounds_2S = noise(2, round(_PROBE_SECONDS * network.rate)).astype(np.float32) / 255 - 0.5
    sounds_2S[1] /= 10
    with probing(network, device, "sound"):
        batch = torch.tensor(np.concatenate([network.prepare(s) for s in sounds_2S]), device=device)
        network.check(batch, network.process(sounds_2S[0]).to(device))
    return network
