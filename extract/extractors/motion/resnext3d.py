"""3D ResNeXt-101, trained on Kinetics-400 by Hara et al.: the motion network of HCRN and MCR."""

from typing import TYPE_CHECKING, ClassVar, Literal

from reelcache.extract.extractors.frames import EncodesClips, Mean, SquareNetwork
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

_SOURCE = "the Google Drive folder linked at github.com/thaolmk54/hcrn-videoqa"


class ResNeXt3D(EncodesClips):
    stored_as: ClassVar = "resnext3d"

    model: Literal["resnext3d-101"]
    mean: Mean = (114.7748, 107.7354, 99.4750)  # this network takes pixels from 0 to 255

    def locate(self, library: Library) -> Weights:
        source = f"{_SOURCE} (resnext-101-kinetics.pth)"
        return library.checkpoint(self.model, self.weights, source=source)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
        from reelcache.extract.extractors.pixels import ClipEncoder, Normalize
        from reelcache.features.weights.checkpoints import fill

        trunk = fill(resnext3d_101(), weights, unused=["fc."])
        network = ClipEncoder(Normalize(self.mean, (1, 1, 1), scale=1), trunk)
        return SquareNetwork(runtime.place(network, (2, 64), fixed_shape=True), self.size or 112)
