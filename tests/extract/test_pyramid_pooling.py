import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign, batched_nms

from reelcache.extract.extractors.detection.torchvision_network import pool_boxes, survivors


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


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("counts", [[300, 0, 40, 300], [0, 0], [7000, 10, 10, 0, 10]])
def test_pictures_that_share_a_suppression_keep_what_each_would_alone(on, counts):
    torch.manual_seed(0)
    boxes = torch.randint(200, (sum(counts), 2, 2)).sort(1).values.flatten(1).float()
    scores, labels = torch.randperm(len(boxes)).float(), torch.randint(3, (len(boxes),))
    kept, bound = survivors(boxes.to(on), scores.to(on), labels.to(on), counts, 0.5)
    for *picture, ours in zip(
        *(t.split(counts) for t in (boxes, scores, labels, kept)), strict=True
    ):
        expected = sorted(batched_nms(*picture, 0.5).tolist())
        assert ours.nonzero()[:, 0].tolist() == expected and len(expected) <= bound
