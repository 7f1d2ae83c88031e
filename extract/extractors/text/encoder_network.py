"""Text models of transformers, on batches of (ids, type ids) whose rows are equally long."""

from typing import Any

import torch
from torch import Tensor, nn

from reelcache.extract.extractors.probes import check_same, probing
from reelcache.extract.extractors.text.tokens import PROBE, Tokenizing
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.conventions import takes_pairs
from reelcache.features.weights.library import Weights
from reelcache.features.weights.text_models import literal, load_text_model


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
    weights: Weights, device: torch.device, inferred_pooling: str | None
) -> tuple[nn.Module, Tokenizing, int]:
    """The network, what tokenizes for it, and the most tokens that it takes."""
    model, tokenizer, most_tokens = load_text_model(weights)
    as_pairs = takes_pairs(weights.json("config.json"))
    sentences = PROBE[1:3] if as_pairs else [PROBE.joined]
    own_inputs = tokenizer(*sentences, return_tensors="pt").to(device)
    network = _TokenEncoder(model, "token_type_ids" in own_inputs)
    tokenize = Tokenizing(literal(tokenizer), as_pairs)
    [tokens] = tokenize([PROBE])
    if tokens.inputs_N2L[:, 0].tolist() != own_inputs["input_ids"].tolist():
        raise UsageError("its tokenizer builds inputs in a way that reelcache cannot reproduce.")

    batch_22L = torch.tensor(tokens.inputs_N2L, device=device).repeat(2, 1, 1)
    batch_22L[1, 0, 1:] = (batch_22L[1, 0, 1:] - 1).abs()  # the same first token, and no other
    with probing(network, device, "tokens"):
        states_2LD = network(batch_22L[..., :most_tokens])
        cut_inputs = {name: each[:, :most_tokens] for name, each in own_inputs.items()}
        check_same(states_2LD[:1], model(**cut_inputs).last_hidden_state)
    looks_ahead = not torch.allclose(states_2LD[0, 0], states_2LD[1, 0], rtol=1e-5, atol=1e-6)
    if inferred_pooling == "first" and not (tokenize.has_class_token and looks_ahead):
        raise _no_pooling("its first token is no class token that sees the whole text")
    if inferred_pooling == "last" and looks_ahead and not as_pairs:
        raise _no_pooling("it is not the decoder that its config suggests")
    return network, tokenize, most_tokens


def _no_pooling(because: str) -> UsageError:
    return UsageError(
        f"{because}, so nothing says which vector stands for a text. Set the stage's `pooling` "
        "to first, mean or last."
    )
