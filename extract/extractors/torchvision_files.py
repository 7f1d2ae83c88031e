"""Where torchvision's weights lie. Asking torchvision itself would import torch."""

from collections.abc import Mapping

from reelcache.extract.extractor import Pretrained
from reelcache.features.common.errors import unknown
from reelcache.features.weights.library import Library, Weights

HOST = "https://download.pytorch.org/models/"


def locate_torchvision(
    extractor: Pretrained, library: Library, files: Mapping[str, str]
) -> Weights:
    urls = {f"torchvision/{name}": HOST + file for name, file in files.items()}
    if extractor.model not in urls:
        raise unknown(f"{library.stage} model", extractor.model, urls)
    return library.checkpoint(extractor.model, extractor.weights, url=urls[extractor.model])
