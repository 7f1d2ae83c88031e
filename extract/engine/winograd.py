"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), for CPUs.

A tile of 4×4 outputs takes 36 products for each pair of channels, not 144. Direct convolution
already runs at a CPU's arithmetic peak, so doing less arithmetic is the only way to be faster.
"""

from itertools import product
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
_IN_EVERY_OUTPUT = 7  # the position (1, 1) of a transformed tile adds once to all 16 outputs

_FEWEST_CHANNELS = 128  # with fewer, the transforms cost what the products save
_VALUES_AT_ONCE = 2**15  # tiles times channels: their transforms stay in the processor's cache
_FEWEST_TILES = 128  # to repay reading the weights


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
    maps_BHWI = maps_BIHW.permute(0, 2, 3, 1)
    rows, columns = -(-height // 4), -(-width // 4)  # of tiles
    result_BR4C4O = maps_BIHW.new_empty(batch, rows, 4, columns, 4, len(bias_O))

    tiles_at_once = max(_VALUES_AT_ONCE // channels, _FEWEST_TILES)
    rows_at_once = -(-tiles_at_once // columns)
    images_at_once = max(rows_at_once // rows, 1)
    for image, row in product(range(0, batch, images_at_once), range(0, rows, rows_at_once)):
        images = slice(image, image + images_at_once)
        target_44BRCO = result_BR4C4O[images, row : row + rows_at_once].permute(2, 4, 0, 1, 3, 5)
        top, bottom = 4 * row - 1, 4 * (row + target_44BRCO.shape[3]) + 1
        margins = (0, 0, 1, 4 * columns + 1 - width, max(-top, 0), max(bottom - height, 0))
        band_BHWI = functional.pad(maps_BHWI[images, max(top, 0) : bottom], margins)
        tiles_66BRCI = band_BHWI.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        tiles_36TI = (_INPUT_2D @ tiles_66BRCI.reshape(36, -1)).view(36, -1, channels)
        products_36TO = torch.bmm(tiles_36TI, weight_36IO)
        products_36TO[_IN_EVERY_OUTPUT] += bias_O
        target_44BRCO.copy_((_OUTPUT_2D @ products_36TO.flatten(1)).view(target_44BRCO.shape))
    result_BHWO = result_BR4C4O.view(batch, 4 * rows, 4 * columns, -1)[:, :height, :width]
    return result_BHWO.permute(0, 3, 1, 2)
