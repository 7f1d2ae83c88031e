"""Pixels become floats on the device, so that only bytes are copied there."""

from collections.abc import Sequence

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
