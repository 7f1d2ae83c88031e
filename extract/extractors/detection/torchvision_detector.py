"""torchvision's Mask R-CNN and Faster R-CNN, with their COCO weights."""

from typing import TYPE_CHECKING, Any, ClassVar

from reelcache.extract.extractors.detection import coco
from reelcache.extract.extractors.detection.detector import Detector
from reelcache.extract.extractors.torchvision_files import locate_torchvision
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime

FILES = {
    "maskrcnn_resnet50_fpn": "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth",
    "maskrcnn_resnet50_fpn_v2": "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
    "fasterrcnn_resnet50_fpn": "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
    "fasterrcnn_resnet50_fpn_v2": "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth",
}


class TorchvisionDetector(Detector):
    stored_as: ClassVar = "torchvision_detector"

    labels: tuple[str, ...] | None = None  # of a checkpoint not for COCO, the background first

    def locate(self, library: Library) -> Weights:
        return locate_torchvision(self, library, FILES)

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {"labels": list(self.labels or coco.NAMES_BY_ID)}

    def load(self, weights: Weights, runtime: "Runtime") -> "Runner":
        from reelcache.extract.extractors.detection.torchvision_network import TorchvisionRcnn

        size = self.size or 800
        network = TorchvisionRcnn(
            self.model.removeprefix("torchvision/"),
            weights,
            classes=len(self.labels or coco.NAMES_BY_ID),
            sides=(size, self.longest_side(size)),
            min_score=self.min_score,
        )
        return runtime.place(network, (1, 16))
