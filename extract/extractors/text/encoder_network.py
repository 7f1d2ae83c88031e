"""Text encoders of transformers, on batches of (ids, type ids) whose rows are equally long."""

from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoTokenizer

from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model


class _TokenEncoder(nn.Module):
    def __init__(self, model: Any, takes_types: bool) -> None:
        super().__init__()
        self.model, self.takes_types = model, takes_types

    def forward(self, tokens_B2L: Tensor) -> Tensor:
        ids_BL, types_BL = tokens_B2L.long().unbind(1)
        types = {"token_type_ids": types_BL} if self.takes_types else {}
        states_BLD: Tensor = self.model(input_ids=ids_BL, **types).last_hidden_state
        return states_BLD


class _ClipTextEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.projection = model.text_model, model.text_projection

    def forward(self, tokens_B2L: Tensor) -> dict[str, Tensor]:
        features_BD = self.model(input_ids=tokens_B2L[:, 0].long()).pooler_output
        return {"features": features_BD, "projected": self.projection(features_BD)}


def build_text_network(weights: Weights) -> tuple[nn.Module, Tokenizer, int]:
    """The network, its tokenizer, and the most tokens that it takes."""
    model, tokenizer = load_model(weights), load_companion(AutoTokenizer, weights)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model = getattr(model, "text_model", model)
    if hasattr(model, "pooler"):
        model.pooler = None
    network = _TokenEncoder(model, "token_type_ids" in tokenizer.model_input_names)
    return network, _literal(tokenizer), _most_tokens(model, tokenizer)


def build_clip_text_network(weights: Weights) -> tuple[nn.Module, Tokenizer, int]:
    model, tokenizer = load_model(weights), load_companion(AutoTokenizer, weights)
    return _ClipTextEncoder(model), _literal(tokenizer), _most_tokens(model.text_model, tokenizer)


def _literal(tokenizer: Any) -> Tokenizer:
    """Neither cuts nor pads, whatever its file says, and reads "[SEP]" in a question as text."""
    backend: Tokenizer = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return backend


def _most_tokens(model: Any, tokenizer: Any) -> int:
    return int(
        min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    )
