"""torchvision's R-CNNs, without the mask head, on whole batches.

torchvision's own forward pass resizes and filters picture by picture, and waits for the device at
each step. Here only the suppression of overlaps does, and boxes are always worked out in float32.

Axes: B pictures, A anchors, P proposals, L labels, K detections, R boxes, S bins on a side, and
T the four positions that a bin reads on one axis.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms, clip_boxes_to_image, nms
from torchvision.ops.poolers import LevelMapper

from reelcache.extract.engine.device import to_device
from reelcache.extract.extractors.detection.networks import (
    LOW_SCORE,
    ScoreWatch,
    stack_detections,
)
from reelcache.extract.extractors.pixels import Normalize
from reelcache.features.weights.checkpoints import fill
from reelcache.features.weights.library import Weights

_BINS, _SAMPLES = 7, 2  # on each side of a box, and of a bin
_FINEST = 2  # the first level has a stride of 2²
_MAX_NMS_BOXES = 20_000  # of several pictures in one call, whose work grows with their square


def pool_boxes(levels_BDHW: Sequence[Tensor], boxes_BR4: Tensor) -> Tensor:
    """(B × R, D, S, S), as torchvision's `MultiScaleRoIAlign` gives it. Boxes are in pixels.

    That waits for a GPU once for each level. On a CPU it takes one channel at a time, and a
    quarter of an R-CNN's time.
    """
    device = boxes_BR4.device
    table_ND = torch.cat([maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in levels_BDHW])
    sides_L2 = to_device(torch.tensor([maps.shape[2:] for maps in levels_BDHW]), device)
    areas_L = sides_L2.prod(1)
    count, boxes_R4 = len(boxes_BR4), boxes_BR4.flatten(0, 1)
    level_R = LevelMapper(_FINEST, _FINEST + len(levels_BDHW) - 1)([boxes_R4])
    picture_R = torch.arange(count, device=device).repeat_interleave(boxes_BR4.shape[1])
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
    steps_SN = torch.arange(_BINS * _SAMPLES, device=start_R.device).view(_BINS, -1)
    steps_SN = (steps_SN + 0.5) / (_BINS * _SAMPLES)
    samples_RSN = start_R[:, None, None] + (end_R - start_R).clamp(min=1)[:, None, None] * steps_SN
    last_R11 = side_R[:, None, None] - 1
    share_RSN = (samples_RSN <= last_R11 + 1) / _SAMPLES  # a sample past the map counts as zero
    below_RSN = samples_RSN.long().minimum(last_R11)
    upper_RSN = (samples_RSN - below_RSN) * share_RSN
    positions_RST = torch.cat([below_RSN, (below_RSN + 1).minimum(last_R11)], -1)
    return positions_RST, torch.cat([share_RSN - upper_RSN, upper_RSN], -1)


def survivors(
    boxes_N4: Tensor, scores_N: Tensor, labels_N: Tensor, counts: Sequence[int], threshold: float
) -> tuple[Tensor, int]:
    """Which boxes no better one of their picture and label overlaps, and a bound for a picture.

    `counts` says how many boxes each picture has. Each call of the kernel makes the host wait, so
    on a GPU pictures share one: they are laid side by side, and their labels one below the other.
    """
    kept_N, bound, start = torch.zeros_like(scores_N, dtype=torch.bool), 0, 0
    together = max(_MAX_NMS_BOXES // max(*counts, 1), 1) if boxes_N4.is_cuda else 1
    for first in range(0, len(counts), together):
        sizes = counts[first : first + together]
        rows = slice(start, start := start + sum(sizes))
        if not any(sizes):
            continue
        boxes_K4, scores_K, labels_K = boxes_N4[rows], scores_N[rows], labels_N[rows]
        if boxes_N4.is_cuda:
            pictures_K = torch.cat([labels_K.new_full((n,), at) for at, n in enumerate(sizes)])
            offsets_K4 = torch.stack([pictures_K, labels_K] * 2, 1) * (boxes_K4.max() + 1)
            best = nms(boxes_K4 + offsets_K4, scores_K, threshold)
        else:
            best = batched_nms(boxes_K4, scores_K, labels_K, threshold)
        kept_N[rows].index_fill_(0, best, True)
        bound = max(bound, len(best))
    return kept_N, bound


_SMALLEST_SIDE = 1e-2  # of a detection, in pixels


class TorchvisionRcnn(nn.Module):
    def __init__(
        self, name: str, weights: Weights, classes: int, sides: tuple[int, int], min_score: float
    ) -> None:
        super().__init__()
        # A Mask R-CNN without its mask head is the Faster R-CNN of the same name.
        self.model: Any = models.get_model(
            name.replace("maskrcnn", "fasterrcnn"), weights_backbone=None, num_classes=classes
        )
        fill(self.model, weights, unused=["roi_heads.mask_"])
        self.normalize = Normalize(self.model.transform.image_mean, self.model.transform.image_std)
        self.sides, self.min_score = sides, min(min_score, LOW_SCORE)
        self.watch = ScoreWatch(self.model)
        if not name.endswith("_v2"):  # trained so, and loaded so by torchvision
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eps = 1e-30  # as good as their 0, which torch 2.10 refuses

    def forward(self, frames_BHW3: Tensor) -> dict[str, Tensor]:
        self.watch.start()
        sides = sorted(frames_BHW3.shape[1:3])
        images_B3HW = functional.interpolate(
            self.normalize(frames_BHW3).permute(0, 3, 1, 2),
            scale_factor=min(self.sides[0] / sides[0], self.sides[1] / sides[1]),
            mode="bilinear",
            recompute_scale_factor=True,
        )
        size, step = (
            (images_B3HW.shape[2], images_B3HW.shape[3]),
            self.model.transform.size_divisible,
        )
        images_B3HW = functional.pad(images_B3HW, (0, -size[1] % step, 0, -size[0] % step))
        pyramid = self.model.backbone(images_B3HW)
        proposals = self._propose(ImageList(images_B3HW, [size]), list(pyramid.values()))
        found = self._classify(pyramid, *proposals, size)
        count = self.model.roi_heads.detections_per_img
        return self.watch.mark(stack_detections(found, count, size))

    def _propose(self, images: ImageList, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Boxes (B, P, 4), and which of them are more than padding."""
        rpn, count = self.model.rpn, len(levels[0])
        logits, shifts = rpn.head(levels)
        # Anchors take the precision of the maps that they are laid over.
        grids = [maps[:1, :1].float() for maps in levels]
        anchors = rpn.anchor_generator(images, grids)[0].split([x[0].numel() for x in logits])
        best: list[tuple[Tensor, ...]] = []
        for level, anchors_A4 in enumerate(anchors):
            logits_BA = logits[level].permute(0, 2, 3, 1).reshape(count, -1)
            shifts_BA4 = shifts[level].permute(0, 2, 3, 1).reshape(count, -1, 4)
            logits_BP, at_BP = logits_BA.topk(min(rpn.pre_nms_top_n(), len(anchors_A4)))
            shifts_BP4 = shifts_BA4.take_along_dim(at_BP[..., None], 1)
            best.append((logits_BP, shifts_BP4, anchors_A4[at_BP], torch.full_like(at_BP, level)))
        logits_BP, shifts_BP4, anchors_BP4, levels_BP = (
            torch.cat(parts, 1) for parts in zip(*best, strict=True)
        )
        boxes_BP4 = _shifted(rpn, anchors_BP4, shifts_BP4, images.image_sizes[0])[:, :, 0]
        # Boxes that are left out get the lowest score, so that they suppress no other.
        usable_BP = _is_large(boxes_BP4, rpn.min_size)
        scores_BP = logits_BP.float().sigmoid().nan_to_num().masked_fill(~usable_BP, -1)
        boxes_N4, scores_N, levels_N = (t.flatten(0, 1) for t in (boxes_BP4, scores_BP, levels_BP))
        counts = [scores_BP.shape[1]] * count
        kept_N, bound = survivors(boxes_N4, scores_N, levels_N, counts, rpn.nms_thresh)
        scores_BP = scores_BP.masked_fill(~kept_N.view(count, -1), -1)
        best_BP = scores_BP.argsort(descending=True, stable=True)
        best_BP = best_BP[:, : min(rpn.post_nms_top_n(), bound)]
        return boxes_BP4.take_along_dim(best_BP[..., None], 1), scores_BP.gather(1, best_BP) >= 0

    def _classify(
        self, pyramid: Any, proposals_BP4: Tensor, real_BP: Tensor, size: tuple[int, int]
    ) -> list[dict[str, Tensor]]:
        heads = self.model.roi_heads
        levels = [pyramid[name] for name in heads.box_roi_pool.featmap_names]
        pooled = pool_boxes(levels, proposals_BP4)
        logits, shifts = heads.box_predictor(heads.box_head(pooled))
        scores_BPL = logits.float().softmax(1).unflatten(0, real_BP.shape)
        boxes_BPL4 = _shifted(heads, proposals_BP4, shifts, size)
        kept_BPL = (scores_BPL > self.min_score) & _is_large(boxes_BPL4, _SMALLEST_SIDE)
        kept_BPL &= real_BP[..., None]
        kept_BPL[..., 0] = False  # the background
        counts = kept_BPL.sum((1, 2)).tolist()
        at = kept_BPL.nonzero_static(size=sum(counts)).unbind(1)
        boxes_N4, scores_N, labels_N = boxes_BPL4[at], scores_BPL[at], at[2]
        kept_N, _ = survivors(boxes_N4, scores_N, labels_N, counts, heads.nms_thresh)
        # A score of 0 stands for no detection.
        columns = (column.split(counts) for column in (boxes_N4, scores_N * kept_N, labels_N))
        return [
            {"boxes": boxes_K4, "scores": scores_K, "labels": labels_K}
            for boxes_K4, scores_K, labels_K in zip(*columns, strict=True)
        ]


def _shifted(head: Any, boxes_BP4: Tensor, shifts: Tensor, size: tuple[int, int]) -> Tensor:
    """(B, P, L, 4), inside the picture. The head's own `box_coder` would wait for a GPU."""
    coder, boxes_BP14 = head.box_coder, boxes_BP4[:, :, None]
    weights_4 = to_device(torch.tensor(coder.weights), shifts.device)
    shifts_BPL4 = shifts.float().reshape(*boxes_BP4.shape[:2], -1, 4) / weights_4
    sides_BP12 = boxes_BP14[..., 2:] - boxes_BP14[..., :2]
    centres_BPL2 = shifts_BPL4[..., :2] * sides_BP12 + (boxes_BP14[..., :2] + 0.5 * sides_BP12)
    halves_BPL2 = 0.5 * shifts_BPL4[..., 2:].clamp(max=coder.bbox_xform_clip).exp() * sides_BP12
    shifted_BPL4 = torch.cat([centres_BPL2 - halves_BPL2, centres_BPL2 + halves_BPL2], -1)
    clipped: Tensor = clip_boxes_to_image(shifted_BPL4.nan_to_num(), size)
    return clipped


def _is_large(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= side).all(-1)
