"""What the detectors' networks share, and those of transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_model

# Scores are compared between precisions. Cutting them at the stage's own threshold would turn
# a rounding error into a missing detection there.
LOW_SCORE = 0.05
_SUMMARY_LABELS = 128


class ScoreWatch:
    """Detectors drop a NaN score with the low ones, so a broken pass would look like no objects."""

    def __init__(self, detector: nn.Module) -> None:
        self._sums: list[Tensor] = []
        for name, layer in detector.named_modules():
            if name.endswith(("cls_score", "cls_logits", "objectness_logits")):
                layer.register_forward_hook(lambda _layer, _inputs, logits: self.see(logits))

    def start(self) -> None:
        """Forget the pass before."""
        self._sums.clear()

    def see(self, logits: Tensor) -> None:
        self._sums.append(logits.sum(dtype=torch.float32))

    def mark(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """All scores become NaN if any logit since `start` was not finite."""
        return found | {"scores": found["scores"] + 0 * sum(self._sums)}


def stack_detections(
    frames: Sequence[Mapping[str, Tensor]], count: int, size: Sequence[int] = (1, 1)
) -> dict[str, Tensor]:
    """The best `count` of each frame, then zeros. Boxes become fractions of `size` (H, W)."""
    columns: dict[str, list[Tensor]] = {"scores": [], "boxes": [], "labels": []}
    for found in frames:
        best = found["scores"].argsort(descending=True, stable=True)[:count]
        for name, column in columns.items():
            padding = (0, 0) * (found[name].ndim - 1) + (0, count - len(best))
            column.append(functional.pad(found[name][best], padding))
    stacked = {name: torch.stack(column) for name, column in columns.items()}
    boxes_BK4, (height, width) = stacked["boxes"].float(), size
    boxes_BK4[..., 0::2] /= width
    boxes_BK4[..., 1::2] /= height
    return {
        "summary": _summary(stacked["scores"], stacked["labels"]),
        **stacked,
        "boxes": boxes_BK4,
    }


def _summary(scores_BK: Tensor, labels_BK: Tensor) -> Tensor:
    """What precisions are compared by: each label's best score, and a 1 for the background.

    A list of detections would jump whenever rounding tips an overlap or a threshold.
    """
    best_BL = scores_BK.new_zeros(len(scores_BK), _SUMMARY_LABELS, dtype=torch.float32)
    best_BL.scatter_reduce_(1, labels_BK % _SUMMARY_LABELS, scores_BK.float() - LOW_SCORE, "amax")
    return functional.pad(best_BL, (0, 1), value=1)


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
