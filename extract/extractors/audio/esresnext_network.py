"""ESResNeXt-fbsp (Guzhov, Raue, Hees and Dengel, 2021), with the key names of AudioCLIP's file.

Axes: B sounds, S samples, T frames, F filters, N samples of a frame.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck, ResNet

_FILTER, _FRAME, _HOP = 2048, 1654, 561  # samples
_COUNT = _FILTER // 2 + 1  # of filters
_BANDS = 3  # of frequencies, low to high, which take the places of red, green and blue
_BLACKMAN_HARRIS = (0.35875, 0.48829, 0.14128, 0.01168)
_EPSILON, _SILENCE = 1e-8, 1e-18


class _FilterBank(nn.Module):
    """Frequency B-spline wavelets of order m, bandwidth fb and centre fc. They start as a DFT."""

    filters_2FN: Tensor  # the real parts, then the imaginary ones
    window_N: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.m, self.fb = nn.Parameter(torch.zeros(_COUNT)), nn.Parameter(torch.ones(_COUNT))
        self.fc = nn.Parameter(torch.arange(_COUNT).float())
        window_N = torch.signal.windows.general_cosine(
            _FRAME, a=_BLACKMAN_HARRIS, sym=False, dtype=torch.float64
        )
        self.register_buffer("window_N", window_N.float(), persistent=False)
        self.register_buffer("filters_2FN", None, persistent=False)

    @torch.no_grad()
    def settle(self) -> None:
        """In float32, as in training: its rounding is all that the quietest bins hold."""
        m, fb, fc = self.m[:, None], self.fb[:, None], self.fc[:, None]
        time_N = math.pi * torch.linspace(-1, 1, _FILTER) + _EPSILON
        angle_FN = fb * time_N / (m + _EPSILON)
        sinc_FN = torch.where(angle_FN == 0, 1, angle_FN.sin() / angle_FN)
        # sinc^m is complex where sinc is negative. It is turned by exp(-i fc t).
        size_FN, phase_FN = sinc_FN.square() ** (m / 2), m * sinc_FN.angle()
        real, imaginary = size_FN * phase_FN.cos(), size_FN * phase_FN.sin()
        cos, sin = (fc * time_N).cos(), (fc * time_N).sin()
        turned_2FN = torch.stack([real * cos + imaginary * sin, imaginary * cos - real * sin])
        self.filters_2FN = fb.sqrt() * turned_2FN / math.sqrt(_FILTER)

    def forward(self, sounds_BS: Tensor) -> Tensor:
        """Decibels, as pictures (B, 3, F / 3, T)."""
        spare = sounds_BS.shape[1] - _FRAME
        sounds_BS = _centred(sounds_BS, -spare if spare < 0 else -spare % _HOP)
        frames_BTN = _centred(sounds_BS.unfold(1, _FRAME, _HOP) * self.window_N, _FILTER - _FRAME)
        with torch.autocast(sounds_BS.device.type, enabled=False):  # no half holds these powers
            real, imaginary = (functional.linear(frames_BTN, part) for part in self.filters_2FN)
            power_BTF = (real.square() + imaginary.square())[..., : _COUNT // _BANDS * _BANDS]
            decibels_BTF = 10 * power_BTF.masked_fill(power_BTF == 0, _SILENCE).log10()
        return torch.unflatten(decibels_BTF.mT, 1, (_BANDS, -1))


def _centred(samples: Tensor, zeros: int) -> Tensor:
    return functional.pad(samples, (zeros // 2, zeros - zeros // 2))


class _Attention(nn.Module):
    """Weighs a layer's output by what a separable convolution sees in that layer's input."""

    def __init__(self, channels: int, width: int, kernel: tuple[int, int]) -> None:
        super().__init__()
        padding = (kernel[0] // 2, kernel[1] // 2)
        self.conv_depth = nn.Conv2d(channels, channels, kernel, padding=padding, groups=channels)
        self.conv_point, self.bn = nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width)

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        pooled = functional.adaptive_max_pool2d(before, after.shape[2:])
        gate: Tensor = self.bn(self.conv_point(self.conv_depth(pooled))).sigmoid()
        return after * gate


class EsResNeXt(ResNet):  # type: ignore[misc]
    """Turns mono sounds at 44.1 kHz, (B, S), into (B, 1024), once `fbsp.settle` has run."""

    def __init__(self) -> None:
        super().__init__(Bottleneck, [3, 4, 6, 3], 1024, groups=32, width_per_group=4)
        self.fbsp = _FilterBank()
        self.att1, self.att2 = _Attention(64, 256, (3, 1)), _Attention(256, 512, (1, 5))
        self.att3, self.att4 = _Attention(512, 1024, (3, 1)), _Attention(1024, 2048, (1, 5))
        self.att5 = _Attention(2048, 2048, (3, 5))

    def forward(self, sounds_BS: Tensor) -> Tensor:
        maps = self.maxpool(self.bn1(self.conv1(self.fbsp(sounds_BS))).relu())
        layers = (self.layer1, self.layer2, self.layer3, self.layer4, self.avgpool)
        attentions = (self.att1, self.att2, self.att3, self.att4, self.att5)
        for layer, attention in zip(layers, attentions, strict=True):
            maps = attention(maps, layer(maps))
        vectors_BD: Tensor = self.fc(maps.flatten(1))
        return vectors_BD
