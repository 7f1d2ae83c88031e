"""Cheap motion: an image network on the differences between a few frames of each clip."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.image_model import load_image_model, locate_image_model
from reelcache.extract.extractors.frames import Count, ReadsClips, SquareNetwork, clip_times
from reelcache.extract.items import Computed
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime


class FrameDifferences(ReadsClips):
    stored_as: ClassVar = "differences"

    frames: Annotated[Count, Field(ge=2)] = 16
    differences: Count = 3  # averaged in each clip: frames 5 - 0, 10 - 5 and 15 - 10

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size, mean=(0, 0, 0))

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Computed]:
        steps = np.unique(np.arange(self.differences + 1) * (self.frames - 1) // self.differences)
        stacks = []
        for video in (sample.frames for sample in samples):
            [frames_CSHW3] = model.run.transfers.upload([video.pixels[video.positions[:, steps]]])
            stacks.append(frames_CSHW3.short().diff(dim=1).flatten(0, 1))
        for sample, outputs in zip(samples, model.run.on_device(stacks), strict=True):
            clips = len(sample.frames.positions)
            means = {name: each.unflatten(0, (clips, -1)).mean(1) for name, each in outputs.items()}
            yield {**means, "times": clip_times(sample.frames)}
