"""Text models and text towers, on batches of (ids, type ids) whose rows are equally long."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from reelcache.extract.extractors.probes import check_same, probing
from reelcache.extract.extractors.text.tokens import PROBE, Tokenizing
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.conventions import takes_pairs
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import (
    literal,
    load_companion,
    load_model,
    load_text_model,
    max_tokens,
)


class _TokenEncoder(nn.Module):
    def __init__(self, model: Any, takes_types: bool) -> None:
        super().__init__()
        self.model, self.takes_types = model, takes_types
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = False

    def forward(self, tokens_B2L: Tensor) -> Tensor:
        ids_BL, types_BL = tokens_B2L.long().unbind(1)
        types = {"token_type_ids": types_BL} if self.takes_types else {}
        states_BLD: Tensor = self.model(input_ids=ids_BL, **types).last_hidden_state
        return states_BLD


def build_text_network(
    weights: Weights, device: torch.device, inferred_pooling: str | None, prefix: str = ""
) -> tuple[nn.Module, Tokenizing, int]:
    """The network, what tokenizes for it, and the most tokens that it takes."""
    model, tokenizer, max_tokens = load_text_model(weights)
    as_pairs = takes_pairs(weights.json("config.json"))
    sentences = [prefix + PROBE.question, PROBE.candidate] if as_pairs else [prefix + PROBE.joined]
    own_inputs = tokenizer(*sentences, return_tensors="pt").to(device)
    network = _TokenEncoder(model, "token_type_ids" in own_inputs)
    tokenize = Tokenizing(literal(tokenizer), as_pairs, prefix)
    [tokens] = tokenize([PROBE])
    if tokens.inputs_N2L[:, 0].tolist() != own_inputs["input_ids"].tolist():
        raise UsageError("its tokenizer builds inputs in a way that reelcache cannot reproduce.")

    batch_22L = torch.tensor(tokens.inputs_N2L, device=device).repeat(2, 1, 1)
    batch_22L[1, 0, 1:] = (batch_22L[1, 0, 1:] - 1).abs()  # the same first token, and no other
    with probing(network, device, "tokens"):
        states_2LD = network(batch_22L[..., :max_tokens])
        cut_inputs = {name: each[:, :max_tokens] for name, each in own_inputs.items()}
        check_same(states_2LD[:1], model(**cut_inputs).last_hidden_state)
        if model.config.model_type == "modernbert" and device.type == "cpu":
            _keep_early_layers_exact(model, cut_inputs)
    looks_ahead = not torch.allclose(states_2LD[0, 0], states_2LD[1, 0], rtol=1e-5, atol=1e-6)
    if inferred_pooling == "first" and not (tokenize.has_class_token and looks_ahead):
        raise _no_pooling("its first token is no class token that sees the whole text")
    if inferred_pooling == "last" and looks_ahead and not as_pairs:
        raise _no_pooling("it is not the decoder that its config suggests")
    return network, tokenize, max_tokens


def _keep_early_layers_exact(model: Any, inputs: dict[str, Tensor]) -> None:
    """ModernBERT makes a few tokens' states huge, and any rounding before that can change which."""
    *states, _normed = model(**inputs, output_hidden_states=True).hidden_states
    peaks = torch.stack([state.abs().max() for state in states])  # of each layer's input
    for layer in model.layers[: int((peaks < peaks.max() / 2).sum())]:
        layer.forward = partial(_in_float32, layer.forward)


def _in_float32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return forward(*args, **kwargs)


def _no_pooling(because: str) -> UsageError:
    return UsageError(
        f"{because}, so nothing says which vector stands for a text. Set the stage's `pooling` "
        "to first, mean or last."
    )


class TextTower(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model.text_model, tokenizer
        self.max_tokens = max_tokens(model.text_model.config, tokenizer)
        self.is_siglip = model.config.model_type.startswith("siglip")
        self.projection = None if self.is_siglip else model.text_projection
        # What makes logits of cosines. CLAP has one for each direction.
        log_scale = model.logit_scale_a if hasattr(model, "logit_scale_a") else model.logit_scale
        self.logit_scale = float(log_scale.detach().exp())

    def tokenize(self, texts: list[str]) -> list[Array]:
        options: dict[str, Any] = {"split_special_tokens": True, "verbose": False}
        if self.is_siglip:
            # It was trained on lower case, and reads the last place of a text that is filled up.
            texts = [text.lower() for text in texts]
            options |= {"padding": "max_length", "max_length": self.max_tokens}
        encoded = self.tokenizer(texts, truncation=False, **options)["input_ids"]
        return [np.array(ids, np.int32) for ids in encoded]

    def forward(self, ids_BL: Tensor) -> dict[str, Tensor]:
        outputs = self.model(input_ids=ids_BL.long())
        pooled_BD = outputs.pooler_output
        if self.projection is None:
            return {"features": outputs.last_hidden_state[:, -1], "projected": pooled_BD}
        return {"features": pooled_BD, "projected": self.projection(pooled_BD)}


def build_text_tower(weights: Weights, device: torch.device) -> TextTower:
    model = load_model(weights)
    if not hasattr(model, "get_text_features"):
        raise UsageError(
            f"a {model.config.model_type} model has no text tower, as CLIP and SigLIP have."
        )
    tower = TextTower(model, load_companion(AutoTokenizer, weights))
    ids_2L = torch.tensor(tower.tokenize(["a dog"])[0], device=device).long().repeat(2, 1)
    ids_2L[1, 1] = (ids_2L[1, 1] - 1).abs()
    with probing(tower, device, "tokens"):
        expected_1D = model.get_text_features(input_ids=ids_2L[:1]).pooler_output
        check_same(normalize(tower(ids_2L)["projected"][:1]), normalize(expected_1D))
    return tower
