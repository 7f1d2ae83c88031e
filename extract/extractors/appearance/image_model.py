"""Finds and loads the image networks of timm and transformers."""

from typing import TYPE_CHECKING

from reelcache.extract.extractor import Pretrained
from reelcache.extract.extractors.frames import Mean, SquareNetwork, Std
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights, is_folder

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

# The check at load would refuse these too, but could not name a model to use instead.
_REFUSED = {
    "vit_mae": "hides random patches; use timm/vit_base_patch16_224.mae instead",
    "xclip": (
        "takes a batch for the frames of one video, so a row would depend on its neighbours; use "
        "CLIP or SigLIP here, and a video model as `motion`"
    ),
}


def locate_image_model(extractor: Pretrained, library: Library) -> Weights:
    model, weights = extractor.model, extractor.weights
    if model.startswith("timm/") and weights is not None and not is_folder(weights):
        return library.checkpoint(model, weights)  # timm knows its own networks without the hub
    found = library.folder(model, weights, PROCESSOR_FILES)
    if cause := _REFUSED.get(str(found.json("config.json").get("model_type"))):
        raise UsageError(f"{library.stage}: {model} {cause}.")
    return found


def load_image_model(
    weights: Weights,
    runtime: "Runtime",
    size: int | None,
    mean: Mean | None = None,
    std: Std | None = None,
) -> SquareNetwork:
    from reelcache.extract.extractors.appearance.image_network import build_image_network

    network, size, kernel = build_image_network(weights, runtime.device, size, mean, std)
    return SquareNetwork(runtime.place(network, (8, 256), fixed_shape=True), size, kernel)
