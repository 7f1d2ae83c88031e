"""Made-up weights that no library's version changes, and the papers' recipes with such weights."""

import zlib
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers as hf

from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101


def uniform(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def made_up(shapes):
    """A state dict that depends on its keys and shapes alone."""
    tensors = {}
    for key, shape in shapes.items():
        values = uniform(key, tuple(shape))
        if key.endswith("num_batches_tracked"):
            tensors[key] = torch.tensor(0)
            continue
        if len(shape) >= 2:
            values = values * np.sqrt(6 / np.prod(shape[1:]))
        elif key.endswith("running_var"):
            values = 1 + 0.1 * values
        elif key.endswith("weight"):
            values = 0.7 + 0.1 * values
        else:
            values = 0.1 * values
        tensors[key] = torch.tensor(values, dtype=torch.float32)
    return tensors


def seeded(network):
    state = network.state_dict()
    shapes = {key: tensor.shape for key, tensor in state.items() if tensor.is_floating_point()}
    network.load_state_dict(state | made_up(shapes))
    return network.eval().requires_grad_(False)


def calmed(state):
    """As published, without counters, and with boxes and scores that are not all extreme."""
    scales = {"bbox_pred": 0.01, "anchor_deltas": 0.01, "cls_score": 0.3}
    return {
        key: tensor * next((scale for part, scale in scales.items() if part in key), 1)
        for key, tensor in state.items()
        if "num_batches_tracked" not in key
    }


def resnet_file(folder: Path, name: str) -> Path:
    torch.save(seeded(torchvision.models.get_model(name)).state_dict(), folder / f"{name}.pth")
    return folder / f"{name}.pth"


def mcr_weights(folder: Path) -> dict[str, Path]:
    """As settings of `extract`."""
    detector = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    torch.save(calmed(seeded(detector).state_dict()), folder / "detector.pth")
    torch.save(seeded(resnext3d_101()).state_dict(), folder / "resnext.pth")
    return {
        "appearance.weights": resnet_file(folder, "resnet101"),
        "motion.weights": folder / "resnext.pth",
        "detections.weights": folder / "detector.pth",
    }


def pacs_weights(folder: Path) -> dict[str, str]:
    """The same for `pacs`' stages of media: configs of the published sizes, with random weights."""
    words = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    clip = hf.CLIPConfig(text_config=words, vision_config={"patch_size": 16})
    clap = hf.ClapConfig(text_config={"vocab_size": 8, "num_hidden_layers": 1})
    files = {
        "image": (hf.ViTConfig(), hf.ViTImageProcessor()),
        "audio": (hf.ASTConfig(), hf.ASTFeatureExtractor()),
        "clip_image": (clip, hf.CLIPImageProcessor()),
        "clip_frames": (clip, hf.CLIPImageProcessor()),
        "clap": (clap, hf.ClapFeatureExtractor(truncation="rand_trunc")),
    }
    settings = {"motion.weights": "random", "audioclip.weights": "random"}
    for stage, parts in files.items():
        for part in parts:
            part.save_pretrained(folder / stage)
        settings |= {f"{stage}.model": str(folder / stage), f"{stage}.weights": "random"}
    return settings
