"""Object features: ROI Align on the appearance and motion maps, averaged by category."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Extractor, Sample
from reelcache.extract.extractors.detection.detectors import Detector, join_by_clip
from reelcache.extract.extractors.frames import Count, ReadsClips
from reelcache.extract.media.sampling import Spread
from reelcache.features.clips import AUTO_CLIPS, CLIPS_AT_A_RATE, is_auto
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, Row

_BINS = 7  # on each side of a box
_SAMPLES = 2  # on each side of a bin


class Objects(Extractor):
    """ROI Align of the detected boxes on the maps of appearance and motion, for MCR."""

    stored_as: ClassVar = "objects"
    takes_raw_rows: ClassVar = True

    inputs: tuple[str, str, str] = ("appearance", "motion", "detections")
    """The names of its appearance, motion and detections stages."""
    categories: Count = 10
    """How many categories a video keeps, by their summed confidence."""
    entries: Count = Field(CLIPS_AT_A_RATE, exclude_if=lambda count: count == CLIPS_AT_A_RATE)
    """Set from its inputs: the clips that are kept of a row that follows the video's length."""

    def for_inputs(self, inputs: Sequence[Extractor]) -> Self:
        entries = AUTO_CLIPS if is_auto(dict(inputs[0])) else CLIPS_AT_A_RATE
        return self.model_copy(update={"entries": entries})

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
        for key in ("fps", "clips"):
            values = {
                name: dict(stage)[key] for name, stage in zip(self.inputs, inputs, strict=True)
            }
            if len(set(values.values())) > 1:
                given = ", ".join(f"{name}.{key}={value}" for name, value in values.items())
                raise UsageError(
                    f"objects needs the same {key}, not {given}. Use --set {key}=N, or leave "
                    "objects out with --stages."
                )

    def extract(self, model: Any, samples: Sequence[Sample]) -> list[Row]:
        return [(self._piece if s.is_piece else self._whole)(*s.inputs) for s in samples]

    def join(self, rows: Sequence[Row]) -> Row:
        """At a fixed rate the row keeps its form, with evenly spread entries for its clips."""
        found = join_by_clip(rows)
        entries_C = Spread(self.entries)(len(found["frames"]))[:, 0]
        at_S, clips_S = np.nonzero(found["clips"][:, None] == entries_C)
        categories_N = self._most_confident(found["labels"][at_S], found["scores"][at_S])
        slots_R, kept_R = np.nonzero(categories_N[:, None] == found["labels"][at_S])

        def spread_out(values: Array) -> Array:
            dense = np.zeros((self.categories, len(entries_C), *values.shape[1:]), values.dtype)
            dense[slots_R, clips_S[kept_R]] = values[at_S[kept_R]]
            return dense

        return {
            **{name: spread_out(found[name]) for name in ("features", "motion", "boxes")},
            "categories": categories_N,
            "mask": spread_out(np.ones(len(found["labels"]), bool)),
            **{name: found[name][entries_C] for name in ("frames", "times")},
        }

    def _whole(self, appearance: Row, motion: Row, detections: Row) -> Row:
        categories_N = self._most_confident(detections["labels"], detections["scores"])
        return self._pool(appearance, motion, detections, categories_N)

    def _piece(self, appearance: Row, motion: Row, detections: Row) -> Row:
        """Every category of every entry, since only the whole video tells which are kept."""
        labels_K, clips_K = detections["labels"], detections["clips"]
        if len(detections["frames"]) < len(appearance["maps"]):  # as with `clips=auto`
            centres_C = appearance["frames"][:, appearance["frames"].shape[1] // 2]
            seen = centres_C.searchsorted(detections["frames"])
            appearance, motion = ({"maps": _picked(r["maps"], seen)} for r in (appearance, motion))
        row = self._pool(appearance, motion, detections, np.unique(labels_K))
        slots_S, clips_S = np.nonzero(row["mask"])
        labels_S = row["categories"][slots_S]
        member_SK = (labels_S[:, None] == labels_K) & (clips_S[:, None] == clips_K)
        return {
            **{name: _picked(row[name], slots_S, clips_S) for name in ("features", "motion")},
            "boxes": row["boxes"][slots_S, clips_S],
            **{name: row[name] for name in ("frames", "times")},
            "labels": labels_S,
            "clips": clips_S,
            "scores": member_SK @ detections["scores"],
        }

    def _most_confident(self, labels_K: Array, scores_K: Array) -> Array:
        confidence = np.bincount(labels_K, scores_K)
        ranked = np.argsort(-confidence, kind="stable")[: self.categories]
        ranked = ranked[confidence[ranked] > 0]
        categories_N = np.full(self.categories, -1, np.int32)
        categories_N[: len(ranked)] = ranked
        return categories_N

    def _pool(self, appearance: Row, motion: Row, detections: Row, categories_N: Array) -> Row:
        labels_K, clips_K, boxes_K4 = detections["labels"], detections["clips"], detections["boxes"]
        in_clip_CK = clips_K == np.arange(len(detections["frames"]))[:, None]
        member_NCK = (labels_K == categories_N[:, None, None]) & in_clip_CK
        counts_NC = member_NCK.sum(2)
        share_NCK = (member_NCK / counts_NC.clip(1)[..., None]).astype(np.float32)

        def pooled(maps_CDHW: Any) -> Any:
            """Only the weights go to the maps' device, and the maps stay there."""
            import torch

            from reelcache.extract.engine.device import to_device

            weights_CNP = share_NCK.swapaxes(0, 1) @ roi_weights(boxes_K4, *maps_CDHW.shape[2:])
            maps_CPD = torch.as_tensor(maps_CDHW).flatten(2).mT
            pooled_CND = to_device(weights_CNP, maps_CPD.device).to(maps_CPD.dtype) @ maps_CPD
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


def _picked(values: Any, *indices: Array) -> Any:
    """Indexing a device's tensor by arrays would make the host wait."""
    import torch

    from reelcache.extract.engine.device import to_device

    tensor = torch.as_tensor(values)
    return tensor[tuple(to_device(index, tensor.device) for index in indices)]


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
