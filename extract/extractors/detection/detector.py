"""What the detectors share: they look at the centre frame of each clip."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.frames import Count, Fps, Pixels, ReadsFrames
from reelcache.extract.media.requests import FrameRequest, Frames
from reelcache.extract.media.sampling import Clips, Rate
from reelcache.features.common.rows import Row

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Outputs


class Detector(ReadsFrames):
    added_later: ClassVar = {"fps": None}

    clips: Count = 8
    fps: Fps | None = None  # so many frames a second, in place of `clips`
    size: Pixels | None = None  # of the short side; by default, the network's own
    min_score: Annotated[float, Field(gt=0, le=1)] = 0.5

    def request(self, model: Any) -> FrameRequest:
        # Whole frames: each library has a resizing of its own, on which its results depend.
        return FrameRequest(
            Rate(self.fps) if self.fps else Clips(self.clips, 1), decoder=self.decoder
        )

    def extract(self, model: Any, samples: Sequence[Sample]) -> list[Row]:
        videos = [sample.frames for sample in samples]
        found = self.detect(model, videos)
        return [self._row(video, outputs) for video, outputs in zip(videos, found, strict=True)]

    def detect(self, model: Any, videos: Sequence[Frames]) -> "list[Outputs]":
        """For each distinct frame U, K "scores", "labels" and "boxes" as fractions of the frame."""
        found: list[Outputs] = model([video.pixels for video in videos])
        return found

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


def join_by_clip(pieces: Sequence[Row]) -> Row:
    """End to end, with "clips" counted from the first piece's first."""
    firsts = accumulate((len(piece["frames"]) for piece in pieces), initial=0)
    rows = [{**p, "clips": p["clips"] + first} for p, first in zip(pieces, firsts, strict=False)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
