"""What the detectors' networks share, and those of transformers."""

import threading
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_model

# Scores are compared between precisions. Cutting them at the stage's own threshold would turn
# a rounding error into a missing detection there.
LOW_SCORE = 0.05


class ScoreWatch:
    """Detectors drop a NaN score with the low ones, so a broken pass would look like no objects."""

    def __init__(self, detector: nn.Module) -> None:
        self._pass = threading.local()  # a CPU runs several at once
        for name, layer in detector.named_modules():
            if name.endswith(("cls_score", "cls_logits", "objectness_logits")):
                layer.register_forward_hook(lambda _layer, _inputs, logits: self._see(logits))

    def start(self) -> None:
        """Forget the pass before."""
        self._pass.sums = []

    def _see(self, logits: Tensor) -> None:
        self._pass.sums.append(logits.sum(dtype=torch.float32))

    def mark(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """All scores become NaN if any logit since `start` was not finite."""
        return found | {"scores": found["scores"] + 0 * sum(self._pass.sums)}


def stack_detections(
    frames: Sequence[Mapping[str, Tensor]], count: int, size: Sequence[int] = (1, 1)
) -> dict[str, Tensor]:
    """The best `count` of each frame, then zeros. Boxes become fractions of `size` (H, W)."""
    scores_BN, boxes_BN4, labels_BN = (
        pad_sequence([found[name] for found in frames], batch_first=True)
        for name in ("scores", "boxes", "labels")
    )
    best_BK = scores_BN.argsort(descending=True, stable=True)[:, :count]
    boxes_BK4, (height, width) = boxes_BN4.take_along_dim(best_BK[..., None], 1).float(), size
    boxes_BK4[..., 0::2] /= width
    boxes_BK4[..., 1::2] /= height
    missing = count - best_BK.shape[1]
    return {
        "scores": functional.pad(scores_BN.gather(1, best_BK), (0, missing)),
        "boxes": functional.pad(boxes_BK4, (0, 0, 0, missing)),
        "labels": functional.pad(labels_BN.gather(1, best_BK), (0, missing)),
    }


class BoxPredictor(nn.Module):
    """Its processor resizes and normalises the frames where they are, so also on a GPU."""

    def __init__(self, weights: Weights, processor: Any, size: Mapping[str, int] | None) -> None:
        super().__init__()
        self.model = load_model(weights, MODEL_FOR_OBJECT_DETECTION_MAPPING)
        self.processor = processor
        self.options = {"input_data_format": "channels_last", **({"size": size} if size else {})}

    def forward(self, frames_BHW3: Tensor) -> dict[str, Tensor]:
        inputs = self.processor(list(frames_BHW3), return_tensors="pt", **self.options)
        outputs = self.model(pixel_values=inputs["pixel_values"])
        return {"logits": outputs.logits, "pred_boxes": outputs.pred_boxes}


def post_process(processor: Any, outputs: Mapping[str, Array]) -> dict[str, Array]:
    """`BoxPredictor`'s outputs as detections. On a GPU, this would wait thrice for each frame."""
    raw = SimpleNamespace(**{name: torch.from_numpy(array) for name, array in outputs.items()})
    frames = processor.post_process_object_detection(raw, threshold=-1)
    found = stack_detections(frames, count=raw.logits.shape[1])
    found["scores"] += 0 * raw.logits.sum()  # as `ScoreWatch` does
    return {name: tensor.numpy() for name, tensor in found.items()}
