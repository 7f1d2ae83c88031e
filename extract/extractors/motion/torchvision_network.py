"""torchvision's video networks, up to their last map."""

from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import Permute

from reelcache.extract.extractors.pixels import ClipEncoder, Normalize
from reelcache.features.weights.checkpoints import fill
from reelcache.features.weights.library import Weights


def build_video_network(name: str, weights: Weights) -> tuple[ClipEncoder, int]:
    """The network, and the side of its input."""
    model: Any = models.get_model(name)
    if name == "s3d":
        model.classifier, layers = None, [model.features]
    elif name.startswith("swin3d"):
        model.head = None
        layers = [model.patch_embed, model.features, model.norm, Permute([0, 4, 1, 2, 3])]
    else:
        model.fc = None
        layers = [model.stem, model.layer1, model.layer2, model.layer3, model.layer4]
    fill(model, weights, unused=["classifier.", "head.", "fc."])
    trained = models.get_model_weights(name)["KINETICS400_V1"].transforms()
    network = ClipEncoder(Normalize(trained.mean, trained.std), nn.Sequential(*layers))
    return network, trained.crop_size[0]
