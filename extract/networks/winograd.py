"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), for CPUs.

A tile of 4×4 outputs takes 36 products for each pair of channels, not 144. Direct convolution
already runs at a CPU's arithmetic peak, so doing less arithmetic is the only way to be faster.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_INPUT = torch.tensor(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
).float()
_WEIGHT = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
).float()
# Each transforms both axes of a flattened tile at once.
_INPUT_2D, _WEIGHT_2D, _OUTPUT_2D = (torch.kron(m, m) for m in (_INPUT, _WEIGHT, _OUTPUT))

_FEWEST_CHANNELS = 128  # with fewer, the transforms cost what the products save
_VALUES_AT_ONCE = 2**16  # tiles times channels: their transforms stay in the processor's cache


def suits(layer: Any) -> bool:
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    wide = min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    return wide and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)


def transform_weight(weight_OI33: Tensor) -> Tensor:
    """(36, I, O): a matrix for each position of a transformed tile."""
    weight_33IO = weight_OI33.permute(2, 3, 1, 0)
    return (_WEIGHT_2D @ weight_33IO.reshape(9, -1)).view(36, *weight_33IO.shape[2:])


def convolve(maps_BIHW: Tensor, weight_36IO: Tensor, bias_O: Tensor) -> Tensor:
    batch, channels, height, width = maps_BIHW.shape
    rows, columns = -(-height // 4), -(-width // 4)
    margins = (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height)
    padded_BHWI = functional.pad(maps_BIHW.permute(0, 2, 3, 1), margins)
    tiles_66BRCI = padded_BHWI.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
    result_BR4C4O = maps_BIHW.new_empty(batch, rows, 4, columns, 4, len(bias_O))
    result_44BRCO = result_BR4C4O.permute(2, 4, 0, 1, 3, 5)

    rows_at_once = max(_VALUES_AT_ONCE // (columns * channels), 1)
    images_at_once = max(rows_at_once // rows, 1)
    for image in range(0, batch, images_at_once):
        for row in range(0, rows, rows_at_once):
            images, band = slice(image, image + images_at_once), slice(row, row + rows_at_once)
            tiles_36N = tiles_66BRCI[:, :, images, band].reshape(36, -1)
            products_36TO = torch.bmm((_INPUT_2D @ tiles_36N).view(36, -1, channels), weight_36IO)
            target = result_44BRCO[:, :, images, band]
            torch.add(
                (_OUTPUT_2D @ products_36TO.flatten(1)).view(target.shape), bias_O, out=target
            )
    result_BHWO = result_BR4C4O.view(batch, 4 * rows, 4 * columns, -1)[:, :height, :width]
    return result_BHWO.permute(0, 3, 1, 2)
