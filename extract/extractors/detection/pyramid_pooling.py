"""ROI Align on a feature pyramid, as weighted sums of its positions' vectors.

torchvision's CPU kernel takes one channel at a time, and a quarter of an R-CNN's time.
Axes: B pictures, R boxes, S bins on a side, T the four positions that a bin reads on one axis.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops.poolers import LevelMapper

_BINS, _SAMPLES = 7, 2  # on each side of a box, and of a bin
_FINEST = 2  # the first level has a stride of 2²


def pool_boxes(levels_BDHW: Sequence[Tensor], boxes_BR4: Tensor) -> Tensor:
    """(B × R, D, S, S), as torchvision's `MultiScaleRoIAlign` gives it. Boxes are in pixels."""
    table_ND = torch.cat([maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in levels_BDHW])
    sides_L2 = torch.tensor([maps.shape[2:] for maps in levels_BDHW])
    areas_L = sides_L2.prod(1)
    count, boxes_R4 = len(boxes_BR4), boxes_BR4.flatten(0, 1)
    level_R = LevelMapper(_FINEST, _FINEST + len(levels_BDHW) - 1)([boxes_R4])
    picture_R = torch.arange(count).repeat_interleave(boxes_BR4.shape[1])
    first_R = count * (areas_L.cumsum(0) - areas_L)[level_R] + picture_R * areas_L[level_R]

    left_R, top_R, right_R, bottom_R = boxes_R4.T / 2 ** (_FINEST + level_R)
    height_R, width_R = sides_L2[level_R].T
    rows_RST, down_RST = _taps(top_R, bottom_R, height_R)
    columns_RST, across_RST = _taps(left_R, right_R, width_R)
    starts_RST = first_R[:, None, None] + rows_RST * width_R[:, None, None]
    at_RSSTT = starts_RST[:, :, None, :, None] + columns_RST[:, None, :, None]
    shares_RSSTT = (down_RST[:, :, None, :, None] * across_RST[:, None, :, None]).to(table_ND)
    at_NT, shares_NT = (each.flatten(3).flatten(0, 2) for each in (at_RSSTT, shares_RSSTT))
    sums_ND = functional.embedding_bag(at_NT, table_ND, mode="sum", per_sample_weights=shares_NT)
    return sums_ND.view(len(boxes_R4), _BINS, _BINS, -1).permute(0, 3, 1, 2)


def _taps(start_R: Tensor, end_R: Tensor, side_R: Tensor) -> tuple[Tensor, Tensor]:
    """The positions on either side of each sample, and their shares of its bin."""
    steps_SN = (torch.arange(_BINS * _SAMPLES).view(_BINS, -1) + 0.5) / (_BINS * _SAMPLES)
    samples_RSN = start_R[:, None, None] + (end_R - start_R).clamp(min=1)[:, None, None] * steps_SN
    last_R11 = side_R[:, None, None] - 1
    share_RSN = (samples_RSN <= last_R11 + 1) / _SAMPLES  # a sample past the map counts as zero
    below_RSN = samples_RSN.long().minimum(last_R11)
    upper_RSN = (samples_RSN - below_RSN) * share_RSN
    positions_RST = torch.cat([below_RSN, (below_RSN + 1).minimum(last_R11)], -1)
    return positions_RST, torch.cat([share_RSN - upper_RSN, upper_RSN], -1)
