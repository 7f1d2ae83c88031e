"""Image networks of timm and transformers, each giving its pooled vector and its last map."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reelcache.extract.extractors.pixels import Normalize, square_side
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.checkpoints import fill_from, read_tensors
from reelcache.features.weights.library import CHECKPOINT, Weights


class ImageEncoder(nn.Module):
    def __init__(self, normalize: Normalize, trunk: nn.Module) -> None:
        super().__init__()
        self.normalize, self.trunk = normalize, trunk

    def forward(self, pixels_BHW3: Tensor) -> dict[str, Tensor]:
        features, maps = self.trunk(self.normalize(pixels_BHW3).permute(0, 3, 1, 2))
        if maps.ndim == 3:  # tokens: a square of patches, after any class or register tokens
            side = math.isqrt(maps.shape[1])
            maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return {"features": features.flatten(1), "maps": maps}


class _TimmTrunk(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.colours_last = getattr(model, "output_fmt", "") == "NHWC"

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.model.forward_features(images)
        features = self.model.forward_head(maps, pre_logits=True)
        return features, maps.permute(0, 3, 1, 2) if self.colours_last else maps


class _TransformersTrunk(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)
        self.projection = getattr(model, "visual_projection", nn.Identity())  # CLIP's

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(pixel_values=images)
        maps, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
        if pooled is None:
            pooled = maps[:, 0] if maps.ndim == 3 else maps.mean((2, 3))
        return self.projection(pooled), maps


def build_image_network(
    weights: Weights, size: int | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> tuple[ImageEncoder, int]:
    """The network, and the side of its input."""
    from_timm = weights.architecture or "architecture" in weights.json("config.json")
    network, own_size = (_timm if from_timm else _transformers)(weights, mean, std)
    if size not in (None, own_size):
        try:
            with torch.inference_mode():
                network.eval()(torch.zeros(1, size, size, 3))
        except (AssertionError, RuntimeError, ValueError):
            raise UsageError(f"it does not take size={size}; its own size is {own_size}.") from None
    return network, size or own_size


def _timm(
    weights: Weights, mean: Sequence[float] | None, std: Sequence[float] | None
) -> tuple[ImageEncoder, int]:
    import timm

    config = weights.json("config.json")
    name = config.get("architecture") or str(weights.architecture).removeprefix("timm/")
    bare = {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    model: Any = timm.create_model(name, **config.get("model_args", {}) | bare)
    trained = model.pretrained_cfg | config.get("pretrained_cfg", {})
    if not weights.random:
        roles = (CHECKPOINT, "model.safetensors", "pytorch_model.bin")
        path = next(weights.files[role] for role in roles if role in weights.files)
        heads = trained["classifier"]
        unused = [f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ())]
        fill_from(model, read_tensors(path), path, unused)
    normalize = Normalize(mean or trained["mean"], std or trained["std"])
    return ImageEncoder(normalize, _TimmTrunk(model)), trained["input_size"][-1]


def _transformers(
    weights: Weights, mean: Sequence[float] | None, std: Sequence[float] | None
) -> tuple[ImageEncoder, int]:
    from transformers import AutoImageProcessor

    from reelcache.features.weights.transformers_files import load_companion, load_model

    if weights.json("config.json").get("model_type") == "vit_mae":
        raise UsageError("it hides random patches; use timm/vit_base_patch16_224.mae instead.")
    processor = load_companion(AutoImageProcessor, weights)
    trunk = _TransformersTrunk(load_model(weights))
    return ImageEncoder(Normalize.like(processor, mean, std), trunk), square_side(processor)
