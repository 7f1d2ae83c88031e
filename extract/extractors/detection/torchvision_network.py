"""torchvision's R-CNNs, without the mask head: only boxes are used."""

from typing import Any

from torch import Tensor, nn
from torchvision import models

from reelcache.extract.extractors.detection.detector_network import (
    LOW_SCORE,
    ScoreWatch,
    stack_detections,
)
from reelcache.extract.weights.checkpoints import fill
from reelcache.extract.weights.library import Weights


class TorchvisionRcnn(nn.Module):
    def __init__(
        self, name: str, weights: Weights, classes: int, sides: tuple[int, int], min_score: float
    ) -> None:
        super().__init__()
        # A Mask R-CNN without its mask head is the Faster R-CNN of the same name.
        self.model: Any = models.get_model(
            name.replace("maskrcnn", "fasterrcnn"),
            weights_backbone=None,
            num_classes=classes,
            min_size=sides[0],
            max_size=sides[1],
            box_score_thresh=min(min_score, LOW_SCORE),
        )
        fill(self.model, weights, unused=["roi_heads.mask_"])
        self.watch = ScoreWatch(self.model)
        if not name.endswith("_v2"):  # trained so, and loaded so by torchvision
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eps = 0.0

    def forward(self, frames_BHW3: Tensor) -> dict[str, Tensor]:
        found = self.model(list(frames_BHW3.permute(0, 3, 1, 2) / 255))
        most = self.model.roi_heads.detections_per_img
        return self.watch.mark(stack_detections(found, most, frames_BHW3.shape[1:3]))
