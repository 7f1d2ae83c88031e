"""A detector of transformers, followed by its processor's own reading of the outputs."""

from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

from reelcache.extract.extractors.detection.detector_network import ScoreWatch, stack_detections
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_model


class BoxPredictor(nn.Module):
    def __init__(self, weights: Weights, processor: Any) -> None:
        super().__init__()
        self.model = load_model(weights, MODEL_FOR_OBJECT_DETECTION_MAPPING)
        self.processor, self.watch = processor, ScoreWatch(self.model)

    def forward(self, images_B3HW: Tensor) -> dict[str, Tensor]:
        self.watch.start()
        outputs = self.model(pixel_values=images_B3HW)
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        found = self.processor.post_process_object_detection(outputs, threshold=-1)
        self.watch.see(outputs.logits)
        return self.watch.mark(stack_detections(found, count=outputs.logits.shape[1]))
