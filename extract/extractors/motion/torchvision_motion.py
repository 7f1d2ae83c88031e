"""torchvision's video networks, with their Kinetics-400 weights."""

from typing import TYPE_CHECKING, ClassVar

from reelcache.extract.extractors.frames import EncodesClips, SquareNetwork
from reelcache.extract.extractors.torchvision_files import locate_torchvision
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

FILES = {
    "r3d_18": "r3d_18-b3b3357e.pth",
    "mc3_18": "mc3_18-a90a0ba3.pth",
    "r2plus1d_18": "r2plus1d_18-91a641e6.pth",
    "s3d": "s3d-d76dad2f.pth",
    "swin3d_t": "swin3d_t-7615ae03.pth",
    "swin3d_s": "swin3d_s-da41c237.pth",
    "swin3d_b": "swin3d_b_1k-24f7c7c6.pth",
}


class TorchvisionMotion(EncodesClips):
    stored_as: ClassVar = "torchvision_motion"

    def locate(self, library: Library) -> Weights:
        return locate_torchvision(self, library, FILES)

    def load(self, weights: Weights, runtime: "Runtime") -> SquareNetwork:
        from reelcache.extract.extractors.motion.torchvision_network import build_video_network

        network, size = build_video_network(self.model.removeprefix("torchvision/"), weights)
        return SquareNetwork(runtime.place(network, (2, 32), fixed_shape=True), self.size or size)
