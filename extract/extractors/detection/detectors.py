"""The detectors of torchvision and transformers. Each looks at the centre frame of each clip."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Deferred, Sample
from reelcache.extract.extractors.frames import ClipCount, Fps, Pixels, ReadsFrames
from reelcache.extract.media.requests import FrameRequest, Frames
from reelcache.extract.media.sampling import Auto, Clips, Rate
from reelcache.features.common.rows import Row
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights, locate_torchvision

if TYPE_CHECKING:
    from torch import nn

    from reelcache.extract.engine.runtime import Outputs, Runner, Runtime

# By COCO's own ids, which torchvision predicts. Those that were never annotated are "N/A".
COCO_NAMES_BY_ID = (  # noqa: SIM905
    "background,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,"
    "fire hydrant,N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,"
    "zebra,giraffe,N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,"
    "sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,"
    "pizza,donut,cake,chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,"
    "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,"
    "vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")
# Numbered without gaps, as detectron2 predicts them.
COCO_NAMES = [name for name in COCO_NAMES_BY_ID[1:] if name != "N/A"]


# How far speed-ups may move a stored detection's score, and its corners as fractions of the frame.
_SCORE_TOLERANCE = _CORNER_TOLERANCE = 0.05
_MAX_UNMATCHED = 0.1  # of the detections, since rounding can tip which of two boxes is suppressed


class DetectorModel(NamedTuple):
    run: "Runner"
    # From its outputs on U frames, K "scores", "labels" and "boxes" as fractions of each frame.
    detections: Callable[["Outputs"], "Outputs"]
    resize: Any = None  # for `prepare`, if the network does not do that


class Detector(ReadsFrames):
    added_later: ClassVar = {"fps": None}

    clips: ClipCount = 8
    """The number of clips in whose middle frames objects are detected; `auto` takes 8 of those."""
    fps: Fps | None = None
    """Takes this many frames a second, in place of `clips`."""
    size: Pixels | None = None
    """The short side of a frame in pixels; by default the model's."""
    min_score: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Detections that score lower are dropped."""

    def request(self, model: Any) -> FrameRequest:
        # Whole frames: each library has a resizing of its own, on which its results depend.
        clips = Auto(is_sparse=True) if self.clips == "auto" else Clips(self.clips, 1)
        return FrameRequest(Rate(self.fps) if self.fps else clips, decoder=self.decoder)

    def place(
        self,
        runtime: "Runtime",
        network: "nn.Module",
        batch_sizes: tuple[int, int],
        detections: Callable[["Outputs"], "Outputs"] = dict,
    ) -> DetectorModel:
        def compare(fast: "Outputs", plain: "Outputs") -> str:
            return compare_detections(detections(fast), detections(plain), self.min_score)

        return DetectorModel(runtime.place(network, batch_sizes, compare=compare), detections)

    def extract(self, model: DetectorModel, samples: Sequence[Sample]) -> Deferred:
        stacks = [self.prepared(model, s) if model.resize else s.frames.pixels for s in samples]
        outputs = model.run.start(stacks)
        videos = [sample.frames for sample in samples]
        return Deferred(lambda: map(self._row, videos, map(model.detections, outputs())))

    def _row(self, video: Frames, found: "Outputs") -> Row:
        scores_CK, boxes_CK4, labels_CK = (
            found[name][video.positions[:, 0]] for name in ("scores", "boxes", "labels")
        )
        kept_CK = ~(scores_CK < self.min_score)  # a NaN stays, so that the row is refused
        return {
            "scores": scores_CK[kept_CK],
            "boxes": boxes_CK4[kept_CK].clip(0, 1),
            "labels": labels_CK[kept_CK].astype(np.int32),
            "clips": np.nonzero(kept_CK)[0].astype(np.int32),
            "frames": video.indices[:, 0],
            "times": video.moments,
        }

    def join(self, rows: Sequence[Row]) -> Row:
        return join_by_clip(rows)

    def longest_side(self, short_side: int) -> int:
        """In the proportion of COCO's usual 800 by 1,333."""
        return short_side * 1333 // 800


def compare_detections(fast: "Outputs", plain: "Outputs", min_score: float) -> str:
    """What either would store needs a counterpart in the other, there of any score."""
    stored = unmatched = 0
    for one, other in ((fast, plain), (plain, fast)):
        frames_N, ranks_N = np.nonzero(one["scores"] >= min_score)
        labels_NK, scores_NK, boxes_NK4 = (
            np.abs(one[name][frames_N, ranks_N][:, None] - other[name][frames_N])
            for name in ("labels", "scores", "boxes")
        )
        alike_NK = (labels_NK == 0) & (scores_NK <= _SCORE_TOLERANCE)
        matched_N = (alike_NK & (boxes_NK4 <= _CORNER_TOLERANCE).all(2)).any(1)
        stored, unmatched = stored + len(matched_N), unmatched + (~matched_N).sum()
    if unmatched > _MAX_UNMATCHED * stored:
        return f"changes {unmatched / stored:.0%} of plain float32's detections"
    return ""


def join_by_clip(pieces: Sequence[Row]) -> Row:
    """End to end, with "clips" counted from the first piece's first."""
    firsts = accumulate((len(piece["frames"]) for piece in pieces), initial=0)
    rows = [{**p, "clips": p["clips"] + first} for p, first in zip(pieces, firsts, strict=False)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


FILES = {
    "maskrcnn_resnet50_fpn": "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth",
    "maskrcnn_resnet50_fpn_v2": "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
    "fasterrcnn_resnet50_fpn": "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
    "fasterrcnn_resnet50_fpn_v2": "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth",
}


class TorchvisionDetector(Detector):
    """`maskrcnn_resnet50_fpn` or `fasterrcnn_resnet50_fpn`, also with `_v2`."""

    stored_as: ClassVar = "torchvision_detector"

    labels: tuple[str, ...] | None = None
    """The class names of a checkpoint that is not for COCO, the background first."""

    def locate(self, library: Library) -> Weights:
        return locate_torchvision(library, self.model, self.weights, FILES)

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {"labels": list(self.labels or COCO_NAMES_BY_ID)}

    def load(self, weights: Weights, runtime: "Runtime") -> DetectorModel:
        from reelcache.extract.extractors.detection.torchvision_network import TorchvisionRcnn

        size = self.size or 800
        network = TorchvisionRcnn(
            self.model.removeprefix("torchvision/"),
            weights,
            classes=len(self.labels or COCO_NAMES_BY_ID),
            sides=(size, self.longest_side(size)),
            min_score=self.min_score,
        )
        return self.place(runtime, network, (1, 16))


class TransformersDetector(Detector):
    """An object detector of transformers, such as DETR."""

    stored_as: ClassVar = "transformers_detector"

    def locate(self, library: Library) -> Weights:
        return library.folder(self.model, self.weights, PROCESSOR_FILES)

    def describe(self, weights: Weights) -> dict[str, Any]:
        names = {
            int(k): name for k, name in weights.json("config.json").get("id2label", {}).items()
        }
        return {"labels": [names.get(k, str(k)) for k in range(max(names, default=1) + 1)]}

    def load(self, weights: Weights, runtime: "Runtime") -> DetectorModel:
        from transformers import AutoImageProcessor

        from reelcache.extract.extractors.detection.networks import BoxPredictor, post_process
        from reelcache.features.weights.transformers_files import load_companion

        processor, size = load_companion(AutoImageProcessor, weights), None
        if self.size and processor.size.get("height"):
            size = {"height": self.size, "width": self.size}
        elif self.size:
            size = {"shortest_edge": self.size, "longest_edge": self.longest_side(self.size)}
        network = BoxPredictor(weights, processor, size)
        return self.place(runtime, network, (2, 32), partial(post_process, processor))
