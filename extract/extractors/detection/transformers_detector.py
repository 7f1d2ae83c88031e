"""Any object detector of transformers, such as DETR, RT-DETR or YOLOS."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from reelcache.extract.extractors.detection.detector import Detector
from reelcache.extract.media.requests import Frames
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Outputs, Runner, Runtime


class _Model(NamedTuple):
    run: "Runner"
    processor: Any


class TransformersDetector(Detector):
    stored_as: ClassVar = "transformers_detector"

    def locate(self, library: Library) -> Weights:
        return library.folder(self.model, self.weights, PROCESSOR_FILES)

    def describe(self, weights: Weights) -> dict[str, Any]:
        names = {
            int(k): name for k, name in weights.json("config.json").get("id2label", {}).items()
        }
        return {"labels": [names.get(k, str(k)) for k in range(max(names, default=1) + 1)]}

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from transformers import AutoImageProcessor

        from reelcache.extract.extractors.detection.transformers_network import BoxPredictor
        from reelcache.features.weights.transformers_files import load_companion

        processor = load_companion(AutoImageProcessor, weights)
        return _Model(runtime.place(BoxPredictor(weights, processor), (2, 32)), processor)

    def detect(self, model: _Model, videos: Sequence[Frames]) -> "list[Outputs]":
        options: dict[str, Any] = {"input_data_format": "channels_last", "return_tensors": "pt"}
        if self.size and model.processor.size.get("height"):
            options["size"] = {"height": self.size, "width": self.size}
        elif self.size:
            longest = self.longest_side(self.size)
            options["size"] = {"shortest_edge": self.size, "longest_edge": longest}
        inputs = (model.processor(list(video.pixels), **options) for video in videos)
        return model.run([batch["pixel_values"].numpy() for batch in inputs])
