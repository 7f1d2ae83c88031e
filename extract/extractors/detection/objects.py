"""Object features: ROI Align on the appearance and motion maps, averaged by category."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from reelcache.extract.extractor import Extractor, Sample
from reelcache.extract.extractors.detection.detector import Detector
from reelcache.extract.extractors.frames import Count, ReadsClips
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, Row

_BINS = 7  # on each side of a box
_SAMPLES = 2  # on each side of a bin


class Objects(Extractor):
    stored_as: ClassVar = "objects"
    takes_tensors: ClassVar = True

    inputs: tuple[str, str, str] = ("appearance", "motion", "detections")
    categories: Count = 10  # kept for each video, by summed confidence

    def check_inputs(self, inputs: Sequence[Extractor]) -> None:
        *encoders, detector = inputs
        for name, encoder in zip(self.inputs, encoders, strict=False):
            if not isinstance(encoder, ReadsClips):
                raise UsageError(
                    f"objects needs maps of whole frames, which the model of {name} does not give. "
                    "Choose another model, or leave objects out with --stages."
                )
        if not isinstance(detector, Detector):
            raise UsageError(
                f"objects takes its boxes from {self.inputs[2]}, which is no detector."
            )
        if any(dict(stage)["fps"] for stage in inputs):
            raise UsageError(
                "objects has one entry for each category, so it cannot follow fps. Leave it out "
                "with --stages."
            )
        clips = {
            name: dict(stage)["clips"] for name, stage in zip(self.inputs, inputs, strict=True)
        }
        if len(set(clips.values())) > 1:
            counts = ", ".join(f"{name}.clips={count}" for name, count in clips.items())
            raise UsageError(f"objects needs the same clips, not {counts}. Use --set clips=N.")

    def extract(self, model: Any, samples: Sequence[Sample]) -> list[Row]:
        return [self._pool(*sample.inputs) for sample in samples]

    def _pool(self, appearance: Row, motion: Row, detections: Row) -> Row:
        labels_K, clips_K, boxes_K4 = detections["labels"], detections["clips"], detections["boxes"]
        confidence = np.bincount(labels_K, detections["scores"])
        ranked = np.argsort(-confidence, kind="stable")[: self.categories]
        ranked = ranked[confidence[ranked] > 0]
        categories_N = np.full(self.categories, -1, np.int32)
        categories_N[: len(ranked)] = ranked

        in_clip_CK = clips_K == np.arange(len(detections["frames"]))[:, None]
        member_NCK = (labels_K == categories_N[:, None, None]) & in_clip_CK
        counts_NC = member_NCK.sum(2)
        share_NCK = (member_NCK / counts_NC.clip(1)[..., None]).astype(np.float32)

        def pooled(maps_CDHW: Any) -> Any:
            """Only the weights go to the maps' device, and the maps stay there."""
            import torch

            weights_CNP = share_NCK.swapaxes(0, 1) @ roi_weights(boxes_K4, *maps_CDHW.shape[2:])
            maps_CPD = torch.as_tensor(maps_CDHW).flatten(2).mT
            pooled_CND = torch.from_numpy(weights_CNP).to(maps_CPD, non_blocking=True) @ maps_CPD
            return pooled_CND.transpose(0, 1)

        return {
            "features": pooled(appearance["maps"]),
            "motion": pooled(motion["maps"]),
            "boxes": share_NCK @ boxes_K4,
            "categories": categories_N,
            "mask": counts_NC > 0,
            "frames": detections["frames"],
            "times": detections["times"],
        }


def roi_weights(boxes_K4: Array, height: int, width: int) -> Array:
    """What each of a map's P positions adds to the mean of each box's ROI Align bins.

    That mean is one of bilinear samples on an even grid, so it is a product of one for each axis.
    """
    left_K, top_K, right_K, bottom_K = boxes_K4.T
    weights_HWK: Array = _shares(top_K, bottom_K, height)[:, None] * _shares(left_K, right_K, width)
    return weights_HWK.reshape(height * width, -1).T


def _shares(starts_K: Array, ends_K: Array, cells: int) -> Array:
    """(cells, K)"""
    steps_S1 = (np.arange(_BINS * _SAMPLES, dtype=np.float32)[:, None] + 0.5) / (_BINS * _SAMPLES)
    samples_SK = ((starts_K + steps_S1 * (ends_K - starts_K)) * cells - 0.5).clip(0, cells - 1)
    distances_CSK = np.abs(samples_SK - np.arange(cells, dtype=np.float32)[:, None, None])
    shares_CK: Array = 1 - np.minimum(distances_CSK, 1).mean(1)
    return shares_CK
