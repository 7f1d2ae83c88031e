"""Pixels become floats on the device, so that only bytes are copied there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalize(nn.Module):
    """(pixels * scale - mean) / std, on integer pixels with their colours last."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], scale: float = 1 / 255) -> None:
        super().__init__()
        mean_3, std_3 = torch.tensor(mean).float(), torch.tensor(std).float()
        self.register_buffer("gain", scale / std_3)
        self.register_buffer("offset", -mean_3 / std_3)

    @classmethod
    def like(
        cls, processor: Any, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> "Normalize":
        """As a transformers processor does it, unless `mean` or `std` is given."""
        normalizes = getattr(processor, "do_normalize", False)
        own_mean = torch.tensor(processor.image_mean if normalizes else 0.0).expand(3)
        own_std = torch.tensor(processor.image_std if normalizes else 1.0).expand(3)
        if getattr(processor, "offset", False):  # ViViT rescales to -1..1
            own_mean = own_mean + 1
        scale = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
        return cls(mean or own_mean.tolist(), std or own_std.tolist(), scale)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.offset, pixels.float(), self.gain)


class ClipEncoder(nn.Module):
    """Around a trunk that turns (B, 3, F, H, W) clips into (B, D, T, H, W) maps."""

    def __init__(self, normalize: Normalize, trunk: nn.Module) -> None:
        super().__init__()
        self.normalize, self.trunk = normalize, trunk

    def forward(self, clips_BFHW3: Tensor) -> dict[str, Tensor]:
        maps_BDHW = self.trunk(self.normalize(clips_BFHW3).permute(0, 4, 1, 2, 3)).float().mean(2)
        return {"features": maps_BDHW.mean((2, 3)), "maps": maps_BDHW}


def square_side(processor: Any) -> int:
    """The side of the pictures that a transformers processor makes."""
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    return int(size.get("height") or size.get("shortest_edge"))
