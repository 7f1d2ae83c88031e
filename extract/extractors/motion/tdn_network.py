"""TDN on ResNet-101 (Wang, Tong, Ji and Wu, 2021), with the key names of its checkpoint.

Maps hold the S segments of each video one after another on their first axis.
"""

from torch import Tensor, nn
from torch.nn import functional

from reelcache.extract.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, Normalize


def _resized_like(small: Tensor, large: Tensor) -> Tensor:
    resized: Tensor = functional.interpolate(small, large.shape[2:])
    return resized


def _neighbours(maps: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """Each segment's previous and next one, and zeros beyond its video's ends."""
    maps_BSHWP = maps.permute(0, 2, 3, 1).unflatten(0, (-1, segments))
    padded = functional.pad(maps_BSHWP, (0, 0, 0, 0, 0, 0, 1, 1))
    previous, following = padded[:, :-2].flatten(0, 1), padded[:, 2:].flatten(0, 1)
    return previous.permute(0, 3, 1, 2), following.permute(0, 3, 1, 2)


class _MotionExcitation(nn.Module):
    """Scales channels by gates made from the differences between neighbouring segments."""

    def __init__(self, width: int, segments: int) -> None:
        super().__init__()
        self.segments, narrow = segments, width // 16
        self.conv1 = nn.Conv2d(width, narrow, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(narrow)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, padding=1, groups=narrow, bias=False)
        self.conv3 = nn.Conv2d(narrow, width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.conv3_smallscale2 = nn.Conv2d(narrow, narrow, 3, padding=1, bias=False)
        self.bn3_smallscale2 = nn.BatchNorm2d(narrow)
        self.conv3_smallscale4 = nn.Conv2d(narrow, narrow, 3, padding=1, bias=False)
        self.bn3_smallscale4 = nn.BatchNorm2d(narrow)

    def forward(self, maps: Tensor) -> Tensor:
        reduced = self.bn1(self.conv1(maps))
        neighbours = _neighbours(self.conv2(reduced), self.segments)
        exist = _neighbours(reduced.new_ones(reduced.shape[0], 1, 1, 1), self.segments)
        backward, forward = (
            self._gate((neighbour - reduced) * exists)
            for neighbour, exists in zip(neighbours, exist, strict=True)
        )
        return maps * (1 + (backward + forward) / 2)

    def _gate(self, difference: Tensor) -> Tensor:
        coarse = self.bn3_smallscale2(self.conv3_smallscale2(functional.avg_pool2d(difference, 2)))
        fine = self.bn3_smallscale4(self.conv3_smallscale4(difference))
        mixed = (difference + _resized_like(coarse, difference) + fine) / 3
        gate: Tensor = self.bn3(self.conv3(mixed)).sigmoid() - 0.5
        return gate


class _Shift(nn.Module):
    """A depthwise convolution across segments, written out so that the maps keep their layout."""

    def __init__(self, width: int, segments: int) -> None:
        super().__init__()
        self.segments = segments
        self.conv = nn.Conv1d(width, width, 3, padding=1, groups=width, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        previous, following = _neighbours(maps, self.segments)
        taps = self.conv.weight.permute(2, 0, 1)[..., None]  # (3, P, 1, 1)
        return (maps * taps[1]).addcmul(previous, taps[0]).addcmul(following, taps[2])


class _Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, segments: int | None) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width)
        self.mse = _MotionExcitation(width, segments) if segments else nn.Identity()
        self.shift = _Shift(width, segments) if segments else nn.Identity()
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if channels != 4 * width:
            self.downsample = nn.Sequential(
                nn.Conv2d(channels, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)
            )

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.shift(self.mse(self.bn1(self.conv1(maps)).relu()))
        inner = self.bn2(self.conv2(inner)).relu()
        summed: Tensor = self.bn3(self.conv3(inner)) + self.downsample(maps)
        return summed.relu()


def _layer(channels: int, width: int, depth: int, segments: int | None = None) -> nn.Sequential:
    """With `segments`, it halves the maps and mixes neighbouring segments."""
    first = _Block(channels, width, 2 if segments else 1, segments)
    return nn.Sequential(first, *(_Block(4 * width, width, 1, segments) for _ in range(depth - 1)))


class TdnTrunk(nn.Module):
    """Turns five RGB frames of each segment, (B·S, 15, H, W), into (B·S, 2048)."""

    def __init__(self, segments: int) -> None:
        super().__init__()
        self.motion_share = 0.5 if segments == 8 else 0.25
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64)
        self.conv1_5 = nn.Sequential(
            nn.Conv2d(12, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()
        )
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.resnext_layer1 = _layer(64, 64, 3)
        self.layer1_bak = _layer(64, 64, 3)
        self.layer2_bak = _layer(256, 128, 4, segments)
        self.layer3_bak = _layer(512, 256, 23, segments)
        self.layer4_bak = _layer(1024, 512, 3, segments)

    def forward(self, frames: Tensor) -> Tensor:
        differences = functional.avg_pool2d(frames[:, 3:] - frames[:, :-3], 2)
        motion = self.maxpool(self.conv1_5(differences))
        maps = self.maxpool(self.bn1(self.conv1(frames[:, 6:9])).relu())
        maps = self.layer1_bak(self._mixed(maps, motion))
        maps = self._mixed(maps, self.resnext_layer1(motion))
        pooled: Tensor = self.layer4_bak(self.layer3_bak(self.layer2_bak(maps))).mean((2, 3))
        return pooled

    def _mixed(self, maps: Tensor, motion: Tensor) -> Tensor:
        return (1 - self.motion_share) * maps + self.motion_share * _resized_like(motion, maps)


class TdnEncoder(nn.Module):
    def __init__(self, trunk: TdnTrunk) -> None:
        super().__init__()
        self.normalize, self.trunk = Normalize(IMAGENET_MEAN, IMAGENET_STD), trunk

    def forward(self, videos_BSFHW3: Tensor) -> Tensor:
        frames_NHWF3 = self.normalize(videos_BSFHW3).flatten(0, 1).permute(0, 2, 3, 1, 4)
        features_ND: Tensor = self.trunk(frames_NHWF3.flatten(3).permute(0, 3, 1, 2))
        return features_ND.view(*videos_BSFHW3.shape[:2], -1)
