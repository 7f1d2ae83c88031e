"""detectron2's detectors: `detectron2/` and a model-zoo config, or one's own YAML config."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import yaml

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.detection.detectors import COCO_NAMES, Detector, DetectorModel
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

HOST = "https://dl.fbaipublicfiles.com/detectron2/"
_ZOO = "detectron2/"
_CONFIG = "config 0"  # the role of the named file; those that it builds on count upward


class Detectron2Detector(Detector):
    """A config of detectron2's model zoo, or your own config with `weights`."""

    stored_as: ClassVar = "detectron2_detector"

    labels: tuple[str, ...] | None = None
    """The class names of a config that is not for COCO."""

    def locate(self, library: Library) -> Weights:
        if find_spec("detectron2") is None:
            raise UsageError(
                f"{library.stage}: detectron2 is not installed. Get it from conda-forge or use the "
                f"Docker image, or --set {library.stage}.model=torchvision/maskrcnn_resnet50_fpn."
            )
        config, url = user_path(self.model).absolute(), ""
        if self._in_zoo:
            config = _zoo_config(self.model)
            url = zoo_url(self.model.removeprefix(_ZOO).removesuffix(config.suffix))
        files = {f"config {depth}": path for depth, path in enumerate(_with_bases(config))}
        source = "the output folder of its training"
        weights = library.checkpoint(self.model, self.weights, url=url, source=source)
        return replace(weights, architecture=None, files={**weights.files, **files})

    def describe(self, weights: Weights) -> dict[str, Any]:
        classes = len(COCO_NAMES)
        for path in reversed([path for path in weights.files.values() if path.suffix == ".yaml"]):
            for head in ("ROI_HEADS", "RETINANET"):
                classes = int(
                    _plain(path).get("MODEL", {}).get(head, {}).get("NUM_CLASSES", classes)
                )
        if self.labels and len(self.labels) != classes:
            raise UsageError(f"{self.model} has {classes} classes, not {len(self.labels)} labels.")
        names = COCO_NAMES if classes == len(COCO_NAMES) else map(str, range(classes))
        return {"labels": list(self.labels or names)}

    def load(self, weights: Weights, runtime: "Runtime") -> DetectorModel:
        from reelcache.extract.extractors.detection.detectron2_network import build_detector

        # Only the zoo's files, as part of detectron2, may run code. RetinaNet's does.
        network, resize = build_detector(
            weights.files[_CONFIG], self._in_zoo, weights, self.min_score
        )
        if self.size:
            resize = type(resize)(self.size, self.longest_side(self.size), "choice")
        return self.place(runtime, network, (1, 16))._replace(resize=resize)

    def prepare(self, model: DetectorModel, sample: Sample) -> Array:
        transform = model.resize.get_transform(sample.frames.pixels[0])
        return np.stack([transform.apply_image(frame) for frame in sample.frames.pixels])

    @property
    def _in_zoo(self) -> bool:
        return self.model.startswith(_ZOO)


def zoo_url(name: str) -> str:
    """Read from detectron2's table as text, because importing it imports torch."""
    table = (_zoo_folder() / "model_zoo.py").read_text()
    entry = re.search(rf'"{re.escape(name)}": "(.+?)"', table)
    return f"{HOST}{name}/{entry[1]}" if entry else ""


def _zoo_folder() -> Path:
    return Path(str(getattr(find_spec("detectron2"), "origin", ""))).parent / "model_zoo"


def _zoo_config(model: str) -> Path:
    folder = _zoo_folder() / "configs"
    paths = (*folder.glob("*/*.py"), *folder.glob("*/*.yaml"))
    configs = {f"{_ZOO}{path.relative_to(folder).as_posix()}": path for path in paths}
    configs |= {name.rpartition(".")[0]: path for name, path in configs.items()}
    if model not in configs:
        raise unknown("model", model, configs)
    return configs[model]


def _with_bases(config: Path) -> list[Path]:
    if config.suffix == ".py":  # it may import any of these
        common = config.parent.parent / "common"
        return [config, *sorted(config.parent.glob("*.py")), *sorted(common.rglob("*.py"))]
    chain = [config]
    while base := _plain(chain[-1]).get("_BASE_"):
        chain.append((chain[-1].parent / user_path(base)).resolve())
        if chain[-1] in chain[:-1]:
            raise UsageError(f"{config} is its own _BASE_.")
    return chain


def _plain(config: Path) -> dict[str, Any]:
    """Every value as text, with tags left alone."""
    try:
        return dict(yaml.load(config.read_bytes(), yaml.BaseLoader))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {config} as a detectron2 config: {error}") from None
