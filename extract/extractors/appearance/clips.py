"""Any timm or transformers image network, on every frame of each clip."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.image_model import load_image_model, locate_image_model
from reelcache.extract.extractors.frames import Mean, ReadsClips, SquareNetwork, Std
from reelcache.extract.weights.library import Library, Weights
from reelcache.features.common.rows import Row

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime


class Appearance(ReadsClips):
    stored_as: ClassVar = "appearance"

    mean: Mean | None = None  # by default, the network's own
    std: Std | None = None

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size, self.mean, self.std)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Row]:
        # Each distinct frame runs once, and only the clips' centres keep their maps.
        videos = [sample.frames for sample in samples]
        centres = [np.unique(video.positions[:, self.frames // 2]) for video in videos]
        others = [np.setdiff1d(v.positions, c) for v, c in zip(videos, centres, strict=True)]
        at_centres = model.run([v.pixels[c] for v, c in zip(videos, centres, strict=True)])
        at_others = model.run(
            [v.pixels[o] for v, o in zip(videos, others, strict=True)], keep=["features"]
        )
        for index, video in enumerate(videos):
            centre = at_centres[index]
            features_UD = np.empty((len(video.pixels), centre["features"].shape[1]), np.float32)
            features_UD[centres[index]] = centre["features"]
            if at_others[index]:
                features_UD[others[index]] = at_others[index]["features"]
            of_clip_C = np.searchsorted(centres[index], video.positions[:, self.frames // 2])
            yield {
                "features": features_UD[video.positions],
                "times": video.times,
                "frames": video.indices,
                "maps": centre["maps"][of_clip_C],
            }
