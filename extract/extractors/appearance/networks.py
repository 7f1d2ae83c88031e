"""Image networks of timm and transformers, each giving its own pooled vector and its last map."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from reelcache.extract.engine.device import DEVICE_ERRORS
from reelcache.extract.extractors.pixels import MeasuredProcessor, Normalize
from reelcache.extract.extractors.probes import check_same, chosen_layers, noise, probing
from reelcache.extract.media.requests import Kernel
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.checkpoints import fill_from, read_tensors
from reelcache.features.weights.conventions import timm_kernel
from reelcache.features.weights.library import CHECKPOINT, Weights
from reelcache.features.weights.transformers_files import load_companion, load_model

# What the library's own classifier reads, in the families that can lack a pooler.
_BY_CLASS_TOKEN = {"vit", "deit", "vit_msn", "pvt"}
_BY_MEAN = {"ijepa", "pvt_v2", "segformer"}


class ImageEncoder(nn.Module):
    layers: Sequence[int] = ()  # whose means over the picture it gives too

    def __init__(self, normalize: nn.Module, trunk: nn.Module) -> None:
        super().__init__()
        self.normalize, self.trunk = normalize, trunk

    def forward(self, pixels_BHW3: Tensor) -> dict[str, Tensor]:
        images_B3HW = self.normalize(pixels_BHW3).permute(0, 3, 1, 2)
        features, maps, states = self.trunk(images_B3HW)
        inner = {name: _mean(state) for name, state in chosen_layers(states, self.layers).items()}
        if maps.ndim == 3:  # tokens: a square of patches, after any class or register tokens
            side = math.isqrt(maps.shape[1])
            maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return {"features": features.flatten(1), "maps": maps, **inner}


def _mean(state: Tensor) -> Tensor:
    """Of tokens (B, L, D), or of a map (B, D, H, W)."""
    return state.mean(1) if state.ndim == 3 else state.mean((2, 3))


class ImageNetwork(NamedTuple):
    encoder: ImageEncoder
    size: int  # of its input's sides
    kernel: Kernel


class _TimmTrunk(nn.Module):
    """It takes one argument, so that it is fused whole: the model's own `forward` never runs."""

    inner = False  # whether it gives each layer's output

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.colours_last = getattr(model, "output_fmt", "") == "NHWC"
        self.tokens_last = type(model).__name__ == "EfficientViM"

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        if self.inner and hasattr(self.model, "forward_intermediates"):
            maps, states = self.model.forward_intermediates(images)
        else:
            maps, states = self.model.forward_features(images), []
        features = self.model.forward_head(maps, pre_logits=True)
        if isinstance(maps, list | tuple):  # one for each scale, the coarsest last
            maps = maps[-1].mT if self.tokens_last else maps[-1]
        return features, maps.permute(0, 3, 1, 2) if self.colours_last else maps, states

    def plain(self, images: Tensor) -> Any:
        return self.model(images)


class _TransformersTrunk(nn.Module):
    inner = False

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.family = model, model.config.model_type
        self.has_towers = hasattr(model, "get_image_features")
        if self.has_towers and hasattr(model, "text_model"):
            model.text_model = None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        run = self.model.get_image_features if self.has_towers else self.model
        outputs = run(pixel_values=images, output_hidden_states=self.inner)
        maps, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
        if pooled is None and self.family in _BY_CLASS_TOKEN:
            pooled = maps[:, 0]
        elif pooled is None and self.family in _BY_MEAN:
            pooled = _mean(maps)
        if not isinstance(pooled, Tensor) or pooled.shape[1] != pooled[0].numel():
            raise UsageError(
                f"a {self.family} model does not give one vector for a picture, and reelcache does "
                "not guess a pooling. Choose another model, or pool it in an extractor of your own."
            )
        return pooled, maps, list(outputs.get("hidden_states", ()))[1:]  # 0 is the first input

    def plain(self, images: Tensor) -> Any:
        return self(images)[0].flatten(1)


def build_image_network(
    weights: Weights,
    device: torch.device,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    layers: Sequence[int] = (),
) -> ImageNetwork:
    from_timm = weights.architecture or "architecture" in weights.json("config.json")
    encoder, own_size, kernel = (_timm if from_timm else _transformers)(weights, mean, std)
    trunk: Any = encoder.trunk
    encoder.layers, trunk.inner, size = layers, bool(layers), size or own_size
    pixels_2HW3 = torch.tensor(noise(2, size, size, 3), device=device)
    pixels_2HW3[1] //= 4
    with probing(encoder, device, "a batch of pictures"):
        try:
            found_2D = encoder(pixels_2HW3)["features"]
        except (AssertionError, RuntimeError, ValueError) as error:
            if size == own_size or isinstance(error, DEVICE_ERRORS):
                raise
            raise UsageError(f"it does not take size={size}; its own size is {own_size}.") from None
        images_13HW = encoder.normalize(pixels_2HW3[:1]).permute(0, 3, 1, 2)
        check_same(found_2D[:1], trunk.plain(images_13HW))
    return ImageNetwork(encoder, size, kernel)


def _timm(
    weights: Weights, mean: Sequence[float] | None, std: Sequence[float] | None
) -> ImageNetwork:
    import timm

    config = weights.json("config.json")
    name = config.get("architecture") or str(weights.architecture).removeprefix("timm/")
    options = config.get("model_args", {}) | {"pretrained": False, "checkpoint_path": None}
    model: Any = timm.create_model(name, **options | {"num_classes": 0})
    trained = model.pretrained_cfg | config.get("pretrained_cfg", {})
    if not weights.random:
        roles = (CHECKPOINT, "model.safetensors", "pytorch_model.bin")
        path = next(weights.files[role] for role in roles if role in weights.files)
        tensors, heads = read_tensors(path), trained["classifier"]
        unused = [f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ())]
        own = model.state_dict().keys()
        if not all(key.startswith(tuple(unused)) for key in tensors.keys() - own):
            # Some heads have more layers than the one that timm names as the classifier.
            unused += (
                timm.create_model(name, **options | {"num_classes": 2}).state_dict().keys() - own
            )
        fill_from(model, tensors, path, unused)
    encoder = ImageEncoder(
        Normalize(mean or trained["mean"], std or trained["std"]), _TimmTrunk(model)
    )
    return ImageNetwork(encoder, trained["input_size"][-1], cast(Kernel, timm_kernel(config)))


def _transformers(
    weights: Weights, mean: Sequence[float] | None, std: Sequence[float] | None
) -> ImageNetwork:
    from transformers import AutoImageProcessor

    processor = MeasuredProcessor(load_companion(AutoImageProcessor, weights))
    encoder = ImageEncoder(processor.colours(mean, std), _TransformersTrunk(load_model(weights)))
    return ImageNetwork(encoder, processor.side, processor.kernel())
