"""The text tower of a model that puts texts in one space with pictures or sounds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from reelcache.extract.extractors.probes import check_same, probing
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.text_models import most_tokens
from reelcache.features.weights.transformers_files import load_companion, load_model


class TextTower(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model.text_model, tokenizer
        self.most_tokens = most_tokens(model.text_model.config, tokenizer)
        self.is_siglip = model.config.model_type.startswith("siglip")
        self.projection = None if self.is_siglip else model.text_projection

    def tokenize(self, texts: list[str]) -> list[Array]:
        options: dict[str, Any] = {"split_special_tokens": True, "verbose": False}
        if self.is_siglip:
            # It was trained on lower case, and reads the last place of a text that is filled up.
            texts = [text.lower() for text in texts]
            options |= {"padding": "max_length", "max_length": self.most_tokens}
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
