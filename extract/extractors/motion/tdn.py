"""TDN (Wang et al.) on ResNet-101, trained on Something-Something-V2: PACS's video network."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.frames import Pixels, ReadsFrames, by_clip, clip_times
from reelcache.extract.media.requests import Filter, FrameRequest, ShortSide
from reelcache.extract.media.sampling import Segments
from reelcache.features.common.rows import Row
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime

_SOURCE = "the model zoo at github.com/MCG-NJU/TDN (Something-Something-V2, ResNet101, 8 frames)"


class TDN(ReadsFrames):
    stored_as: ClassVar = "tdn"

    model: Literal["tdn-resnet101"]
    segments: Annotated[int, Field(ge=8, le=16, multiple_of=8)] = 8
    size: Annotated[Pixels, Field(ge=64)] = 256  # of the short side, and of the central square
    filter: Filter = "fast"

    def locate(self, library: Library) -> Weights:
        return library.checkpoint(self.model, self.weights, source=_SOURCE)

    def load(self, weights: Weights, runtime: "Runtime") -> "Runner":
        from reelcache.extract.extractors.motion.tdn_network import TdnEncoder, TdnTrunk
        from reelcache.features.weights.checkpoints import fill

        unused = ["new_fc.", "conv1_temp."]
        trunk = fill(TdnTrunk(self.segments), weights, prefix="base_model.", unused=unused)
        return runtime.place(TdnEncoder(trunk), (1, 16), fixed_shape=True)

    def request(self, model: "Runner") -> FrameRequest:
        size = ShortSide(self.size, crop=True)
        return FrameRequest(Segments(self.segments, 5), size, self.filter, self.decoder)

    def extract(self, model: "Runner", samples: Sequence[Sample]) -> Iterator[Row]:
        videos = [by_clip(sample.frames.pixels, sample.frames)[None] for sample in samples]
        for sample, outputs in zip(samples, model(videos), strict=True):
            yield {"features": outputs["features"][0], "times": clip_times(sample.frames)}
