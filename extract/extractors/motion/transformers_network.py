"""The video networks of transformers, with their patch tokens laid out as a map."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoVideoProcessor

from reelcache.extract.extractors.pixels import ClipEncoder, Normalize, square_side
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model


class _Trunk(nn.Module):
    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model, self.family = model, model.config.model_type
        is_vivit = self.family == "vivit"
        self.side = size // (model.config.tubelet_size[-1] if is_vivit else model.config.patch_size)

    def forward(self, clips_B3FHW: Tensor) -> Tensor:
        options = {"skip_predictor": True} if self.family == "vjepa2" else {}
        tokens_BLD: Tensor = self.model(clips_B3FHW.transpose(1, 2), **options).last_hidden_state
        class_tokens = 1 if self.family in ("timesformer", "vivit") else 0
        patches_BDL = tokens_BLD[:, class_tokens:].transpose(1, 2)
        if self.family == "timesformer":  # its time runs fastest
            return torch.unflatten(patches_BDL, 2, (self.side, self.side, -1)).permute(
                0, 1, 4, 2, 3
            )
        return torch.unflatten(patches_BDL, 2, (-1, self.side, self.side))


def build_video_network(weights: Weights, size: int | None) -> tuple[ClipEncoder, int]:
    """The network, and the side of its input."""
    for_videos = "video_preprocessor_config.json" in weights.files
    processor = load_companion(AutoVideoProcessor if for_videos else AutoImageProcessor, weights)
    own_size = square_side(processor)
    if size not in (None, own_size):
        raise UsageError(f"it does not take size={size}; its own size is {own_size}.")
    return ClipEncoder(Normalize.like(processor), _Trunk(load_model(weights), own_size)), own_size
