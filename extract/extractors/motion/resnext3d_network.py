"""3D ResNeXt-101 (Hara, Kataoka and Satoh, 2018), with the key names of its checkpoint."""

from collections import OrderedDict

from torch import Tensor, nn

_GROUPS = 32


class _Block(nn.Module):
    def __init__(self, channels: int, inner: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(channels, inner, 1, bias=False)
        self.bn1 = nn.BatchNorm3d(inner)
        self.conv2 = nn.Conv3d(inner, inner, 3, stride, 1, groups=_GROUPS, bias=False)
        self.bn2 = nn.BatchNorm3d(inner)
        self.conv3 = nn.Conv3d(inner, 2 * inner, 1, bias=False)
        self.bn3 = nn.BatchNorm3d(2 * inner)
        self.downsample: nn.Module = nn.Identity()
        if channels != 2 * inner:
            self.downsample = nn.Sequential(
                nn.Conv3d(channels, 2 * inner, 1, stride, bias=False), nn.BatchNorm3d(2 * inner)
            )

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(maps)).relu()
        inner = self.bn2(self.conv2(inner)).relu()
        summed: Tensor = self.bn3(self.conv3(inner)) + self.downsample(maps)
        return summed.relu()


def resnext3d_101() -> nn.Sequential:
    """Turns (B, 3, 16, 112, 112) clips into (B, 2048, 1, 4, 4) maps."""
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv3d(3, 64, 7, (1, 2, 2), 3, bias=False),
        bn1=nn.BatchNorm3d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool3d(3, 2, 1),
    )
    channels = 64
    for number, (depth, inner) in enumerate([(3, 128), (4, 256), (23, 512), (3, 1024)], 1):
        first = _Block(channels, inner, stride=1 if number == 1 else 2)
        channels = 2 * inner
        rest = (_Block(channels, inner, 1) for _ in range(depth - 1))
        layers[f"layer{number}"] = nn.Sequential(first, *rest)
    return nn.Sequential(layers)
