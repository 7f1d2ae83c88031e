import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign

from reelcache.extract.extractors.detection.torchvision_network import pool_boxes


@pytest.mark.parametrize("size", [(480, 640), (800, 601), (96, 96)])
def test_it_equals_torchvision_s_roi_align(size):
    torch.manual_seed(0)
    height, width = size
    padded = [-(-side // 32) * 32 for side in size]
    levels = {str(n): torch.randn(2, 3, *(side >> n + 2 for side in padded)) for n in range(4)}
    corners = torch.rand(2, 200, 2, 2).sort(2).values * torch.tensor([width, height])
    boxes = corners.flatten(2)
    edges = [[0, 0, width, height], [width, height, width, height], [0, 0, 0, 0], [5, 5, 5.1, 90]]
    boxes[0, :4] = torch.tensor(edges)
    expected = MultiScaleRoIAlign(list(levels), 7, 2)(levels, list(boxes), [size] * 2)
    found = pool_boxes(list(levels.values()), boxes)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
