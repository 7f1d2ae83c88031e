"""Any timm or transformers image network, on every frame of each clip."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.image_model import load_image_model, locate_image_model
from reelcache.extract.extractors.frames import Mean, ReadsClips, SquareNetwork, Std, by_clip
from reelcache.extract.items import Computed
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime


class Appearance(ReadsClips):
    stored_as: ClassVar = "appearance"

    mean: Mean | None = None  # by default, the network's own
    std: Std | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_frame_an_entry(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("fps") is None else {**values, "frames": 1}

    def locate(self, library: Library) -> Weights:
        return locate_image_model(self, library)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        return load_image_model(weights, runtime, self.size, self.mean, self.std)

    def extract(self, model: SquareNetwork, samples: Sequence[Sample]) -> Iterator[Computed]:
        # Each distinct frame runs once, and only the clips' centres keep their maps.
        videos = [sample.frames for sample in samples]
        centres = [video.positions[:, self.frames // 2].tolist() for video in videos]
        encoded = model.run.on_device([video.pixels for video in videos], picks={"maps": centres})
        for video, outputs in zip(videos, encoded, strict=True):
            yield {
                "features": by_clip(outputs["features"], video),
                "times": video.moments[:, None] if self.fps else video.times,
                "frames": video.indices,
                "maps": outputs["maps"],
            }
