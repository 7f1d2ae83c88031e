"""detectron2's detectors, without their mask and keypoint heads: only boxes are used."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2 import layers
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from reelcache.extract.extractors.detection.networks import (
    LOW_SCORE,
    ScoreWatch,
    stack_detections,
)
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import read_pickle
from reelcache.features.weights.checkpoints import fill_from, read_tensors
from reelcache.features.weights.library import CHECKPOINT, Weights

_UNUSED = (
    "roi_heads.mask_head.",
    "roi_heads.keypoint_head.",
    "sem_seg_head.",
    # Constants, which older checkpoints hold.
    "proposal_generator.anchor_generator.",
    "anchor_generator.",
    "pixel_mean",
    "pixel_std",
)
_MAX_DETECTIONS = 300  # of any config in the zoo


class _BoxesOnly(nn.Module):
    def __init__(self, model: Any, blue_first: bool) -> None:
        super().__init__()
        self.model, self.blue_first, self.watch = model, blue_first, ScoreWatch(model)

    def forward(self, frames_BHW3: Tensor) -> dict[str, Tensor]:
        self.watch.start()
        images_B3HW = frames_BHW3.permute(0, 3, 1, 2).float()
        images_B3HW = images_B3HW.flip(1) if self.blue_first else images_B3HW
        outputs = self.model([{"image": image} for image in images_B3HW])
        found = [
            {"scores": each.scores, "boxes": each.pred_boxes.tensor, "labels": each.pred_classes}
            for each in (output["instances"] for output in outputs)
        ]
        return self.watch.mark(stack_detections(found, _MAX_DETECTIONS, frames_BHW3.shape[1:3]))


def build_detector(
    config: Path, trusted: bool, weights: Weights, min_score: float
) -> tuple[nn.Module, Any]:
    """The network, and detectron2's resizing for it."""
    PathManager.set_logging(False)  # its telemetry is missing from public builds, and says so
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
    model, colours, resize = _lazy(config) if config.suffix == ".py" else _yaml(config, trusted)
    if not hasattr(model, "roi_heads") and not hasattr(model, "test_score_thresh"):
        raise UsageError("it predicts no objects.")
    for module in model.modules():
        if hasattr(module, "test_score_thresh"):
            module.test_score_thresh = min(min_score, LOW_SCORE)
        for head in ("mask", "keypoint"):
            if getattr(module, f"{head}_on", False):
                setattr(module, f"{head}_on", False)
                setattr(module, f"{head}_head", None)
    if not weights.random:
        path = weights.files[CHECKPOINT]
        tensors = _read_zoo_file(path) if path.suffix == ".pkl" else read_tensors(path)
        fill_from(model, tensors, path, _UNUSED)
    _unwrap_convolutions(model)
    return _BoxesOnly(model, blue_first=colours == "BGR"), resize


def _yaml(path: Path, trusted: bool) -> tuple[Any, str, Any]:
    config = get_cfg()
    config.merge_from_file(str(path), allow_unsafe=trusted)
    config.MODEL.DEVICE = "cpu"
    if config.MODEL.LOAD_PROPOSALS:
        raise UsageError("it needs proposals that were computed beforehand.")
    if config.MODEL.META_ARCHITECTURE == "PanopticFPN":
        config.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    resize = ResizeShortestEdge(config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST, "choice")
    return build_model(config), config.INPUT.FORMAT, resize


def _lazy(path: Path) -> tuple[Any, str, Any]:
    config = LazyConfig.load(str(path))
    mapper = config.dataloader.test.mapper
    return instantiate(config.model), mapper.image_format, instantiate(mapper.augmentations[0])


def _unwrap_convolutions(model: nn.Module) -> None:
    """detectron2's convolution holds its norm and activation; `fuse` finds them in a row."""
    replacements: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        if type(module) is layers.Conv2d:
            plain = nn.Conv2d(1, 1, 1)
            vars(plain).update(vars(module) | {"_modules": {}})
            followers: list[Any] = [module.norm, module.activation]
            if all(f is None or isinstance(f, nn.Module) for f in followers):  # not a bare function
                replacements[module] = nn.Sequential(plain, *filter(None, followers))
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, replacements.get(child, child))
        for name in ("lateral_convs", "output_convs"):  # a pyramid keeps its layers in lists too
            if isinstance(listed := getattr(parent, name, None), list):
                setattr(parent, name, [replacements.get(child, child) for child in listed])


def _read_zoo_file(path: Path) -> dict[str, Tensor]:
    content = read_pickle(path)
    arrays = content.get("model", content)
    return {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
