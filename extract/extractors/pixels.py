"""Turns bytes into a network's pixels on the device, as its own processor would have.

Only the framing is the extractor's own: which part of a frame becomes the square picture.
"""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from reelcache.extract.extractors.probes import differ, noise
from reelcache.extract.media.requests import Kernel
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array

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


class DifferenceEncoder(nn.Module):
    """Around an image encoder: its mean outputs on the differences between a clip's frames."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, clips_BFHW3: Tensor) -> dict[str, Tensor]:
        outputs = self.encoder(clips_BFHW3.short().diff(dim=1).flatten(0, 1))
        clips = (len(clips_BFHW3), -1)
        return {name: each.float().unflatten(0, clips).mean(1) for name, each in outputs.items()}


_MAX_LEVELS = 1.0  # of 255, the mean difference between two programs' use of one kernel


class _ReverseColours(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.flip(-1)


class MeasuredProcessor:
    def __init__(self, processor: Any, of_clips: bool = False) -> None:
        self._processor, self._of_clips = processor, of_clips
        crops = getattr(processor, "do_center_crop", False)
        size = (processor.crop_size if crops else getattr(processor, "size", None)) or {}
        self.side = int(size.get("height") or size.get("shortest_edge") or 0)
        square = (3, self.side, self.side)
        if not self.side or self._process(noise(self.side, self.side, 3)).shape != square:
            raise UsageError(
                f"its {type(processor).__name__} cuts a picture into patches or tiles, or does not "
                "make it a square of one size. Choose an image encoder of fixed resolution, such "
                "as google/siglip2-base-patch16-224. A vision-language model can write `captions`."
            )

    def colours(
        self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> nn.Module:
        """What turns bytes into the network's input. `mean` and `std` replace the measured ones."""
        picture_HW3 = noise(self.side, self.side, 3)
        picture_HW3[0, :3] = [(0, 0, 0), (255, 255, 255), (255, 0, 0)]
        processed_3HW = self._process(picture_HW3, do_resize=False, do_center_crop=False)
        black_3, white_3, red_3 = processed_3HW[:, 0, :3].T.double()
        step = -1 if red_3[0] == black_3[0] else 1  # whether it wants blue first
        std_3 = 1 / (white_3 - black_3)
        own_mean, own_std = (-black_3 * std_3).tolist()[::step], std_3.tolist()[::step]

        def built(mean: Sequence[float], std: Sequence[float]) -> nn.Module:
            normalize = Normalize(mean, std)
            return normalize if step == 1 else nn.Sequential(normalize, _ReverseColours())

        found_HW3 = built(own_mean, own_std)(torch.tensor(picture_HW3))
        if differ(found_HW3, processed_3HW.permute(1, 2, 0)):
            raise self._inimitable("treats colours")
        return built(mean or own_mean, std or own_std)

    def kernel(self) -> Kernel:
        """The filter with which it resizes."""
        options: dict[str, Any] = {"do_center_crop": False}
        if getattr(self._processor, "crop_pct", None):
            options["crop_pct"] = 1.0
        side = self.side * 5 // 3 | 1
        picture_HW3, colours = noise(side, side, 3), self.colours()
        expected_HW3 = self._process(picture_HW3, **options).permute(1, 2, 0)
        level_3 = (colours(torch.full([3], 255)) - colours(torch.zeros(3))).abs() / 255
        for kernel in get_args(Kernel):
            filter = Image.Resampling[kernel.upper()]
            resized = Image.fromarray(picture_HW3).resize(list(expected_HW3.shape[1::-1]), filter)
            found_HW3 = colours(torch.tensor(np.asarray(resized)))
            if ((found_HW3 - expected_HW3).abs() / level_3).mean() < _MAX_LEVELS:
                return kernel  # type: ignore[no-any-return]
        raise self._inimitable("resizes")

    def _process(self, picture_HW3: Array, **options: Any) -> Tensor:
        pictures = [[picture_HW3]] if self._of_clips else [picture_HW3]
        try:
            inputs = self._processor(pictures, return_tensors="pt", **options)
        except Exception as error:  # each has errors of its own
            raise self._inimitable("prepares pictures") from error
        pixels: Tensor = inputs.get("pixel_values", inputs.get("pixel_values_videos"))
        if pixels is None:
            return torch.empty(0)
        return (pixels[0, 0] if self._of_clips else pixels[0]).float()

    def _inimitable(self, step: str) -> UsageError:
        return UsageError(
            f"its {type(self._processor).__name__} {step} in a way that reelcache cannot "
            "reproduce. Choose another model, or call the processor in an extractor of your own."
        )
