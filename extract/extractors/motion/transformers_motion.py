"""The video networks of transformers: VideoMAE, TimeSformer, ViViT and V-JEPA 2."""

from typing import TYPE_CHECKING, ClassVar

from reelcache.extract.extractors.frames import EncodesClips, SquareNetwork
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

_FAMILIES = ("videomae", "timesformer", "vivit", "vjepa2")


class TransformersMotion(EncodesClips):
    stored_as: ClassVar = "transformers_motion"

    def locate(self, library: Library) -> Weights:
        weights = library.folder(self.model, self.weights, PROCESSOR_FILES)
        config, stage = weights.json("config.json"), library.stage
        if config.get("model_type") not in _FAMILIES:
            raise UsageError(
                f"{stage}: {self.model} is none of {', '.join(_FAMILIES)}. To run an image network "
                f"on frame differences, add --set {stage}.extractor=differences."
            )
        if (frames := config.get("num_frames", self.frames)) != self.frames:
            raise UsageError(
                f"{stage}: {self.model} takes clips of {frames} frames, not {self.frames}. "
                f"Add --set {stage}.frames={frames}."
            )
        return weights

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.transformers_network import build_video_network

        network, size, kernel = build_video_network(weights, runtime.device, self.frames, self.size)
        return SquareNetwork(runtime.place(network, (1, 16), fixed_shape=True), size, kernel)
