"""The video networks of torchvision and transformers, each giving its last map."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import Permute
from transformers import AutoImageProcessor, AutoVideoProcessor

from reelcache.extract.extractors.pixels import ClipEncoder, MeasuredProcessor, Normalize
from reelcache.extract.extractors.probes import check_same, noise, probing
from reelcache.extract.media.requests import Kernel
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.checkpoints import fill
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model


def build_torchvision_network(name: str, weights: Weights) -> tuple[ClipEncoder, int]:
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


class _VideoEncoder(nn.Module):
    """A clip's vector is what the family's classifier reads: its class token, or else the mean."""

    def __init__(self, normalize: nn.Module, model: Any, size: int) -> None:
        super().__init__()
        self.normalize, self.model, self.family = normalize, model, model.config.model_type
        is_vivit = self.family == "vivit"
        self.side = size // (model.config.tubelet_size[-1] if is_vivit else model.config.patch_size)

    def forward(self, clips_BFHW3: Tensor) -> dict[str, Tensor]:
        options = {"skip_predictor": True} if self.family == "vjepa2" else {}
        clips_BF3HW = self.normalize(clips_BFHW3).permute(0, 1, 4, 2, 3)
        tokens_BLD = self.model(clips_BF3HW, **options).last_hidden_state.float()
        has_class_token = self.family in ("timesformer", "vivit")
        patches_BDL = tokens_BLD[:, int(has_class_token) :].transpose(1, 2)
        if self.family == "timesformer":  # its time runs fastest
            maps_BDHW = patches_BDL.unflatten(2, (self.side, self.side, -1)).mean(4)
        else:
            maps_BDHW = patches_BDL.unflatten(2, (-1, self.side, self.side)).mean(2)
        features_BD = tokens_BLD[:, 0] if has_class_token else maps_BDHW.mean((2, 3))
        return {"features": features_BD, "maps": maps_BDHW}


class _XclipEncoder(nn.Module):
    """A clip's vector is the one that the model compares with texts."""

    def __init__(self, normalize: nn.Module, model: Any, size: int) -> None:
        super().__init__()
        model.text_model = model.prompts_generator = None
        self.normalize, self.model = normalize, model
        self.side = size // model.config.vision_config.patch_size

    def forward(self, clips_BFHW3: Tensor) -> dict[str, Tensor]:
        clips_BF3HW = self.normalize(clips_BFHW3).permute(0, 1, 4, 2, 3)
        outputs = self.model.get_video_features(clips_BF3HW)
        tokens_BFLD = outputs.last_hidden_state.float().unflatten(0, clips_BF3HW.shape[:2])
        patches_BDL = tokens_BFLD[:, :, 1:].mean(1).transpose(1, 2)
        maps_BDHW = patches_BDL.unflatten(2, (self.side, self.side))
        return {"features": outputs.pooler_output.float(), "maps": maps_BDHW}


def build_transformers_network(
    weights: Weights, device: torch.device, frames: int, size: int | None
) -> tuple[nn.Module, int, Kernel]:
    """The network, the side of its input, and the filter that resizes to it."""
    for_videos = "video_preprocessor_config.json" in weights.files
    own = load_companion(AutoVideoProcessor if for_videos else AutoImageProcessor, weights)
    processor = MeasuredProcessor(own, of_clips=True)
    side = processor.side
    if size not in (None, side):
        raise UsageError(f"it does not take size={size}; its own size is {side}.")
    model = load_model(weights)
    encoder = _XclipEncoder if model.config.model_type == "xclip" else _VideoEncoder
    network = encoder(processor.colours(), model, side)
    clips_2FHW3 = torch.tensor(noise(2, frames, side, side, 3), device=device)
    clips_2FHW3[1] //= 4
    with probing(network, device, "a batch of clips"):
        check_same(network(clips_2FHW3)["features"][:1], network(clips_2FHW3[:1])["features"])
    return network, side, processor.kernel()
