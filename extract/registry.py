"""Finds the extractor that a stage names: a built-in one, or a class in the user's own file."""

import importlib
import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from reelcache.extract.extractor import Extractor
from reelcache.extract.media.requests import check_decoder
from reelcache.extract.own_code import load_own_code
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path

# A recipe names a kind, and the first pattern that fits its `model` picks the extractor: so
# changing `model` is all that it takes to change a network. Values are `module:Class` under
# `extractors`.
BUILT_IN: Mapping[str, Mapping[str, str]] = {
    "appearance": {"*": "appearance.clips:Appearance"},
    "motion": {
        "resnext3d*": "motion.resnext3d:ResNeXt3D",
        "tdn-*": "motion.tdn:TDN",
        "timm/*": "motion.differences:FrameDifferences",
        "torchvision/*": "motion.torchvision_motion:TorchvisionMotion",
        "*": "motion.transformers_motion:TransformersMotion",
    },
    "differences": {"*": "motion.differences:FrameDifferences"},
    "detections": {
        "torchvision/*": "detection.torchvision_detector:TorchvisionDetector",
        "detectron2/*": "detection.detectron2_detector:Detectron2Detector",
        "*.yaml": "detection.detectron2_detector:Detectron2Detector",
        "*": "detection.transformers_detector:TransformersDetector",
    },
    "objects": {"*": "detection.objects:Objects"},
    "image": {"*": "appearance.boxed_image:BoxedImage"},
    "audio": {"log-mel": "audio.log_mel:LogMel", "*": "audio.encoder:AudioEncoder"},
    "text": {"glove": "text.glove:GloVe", "*": "text.encoder:TextEncoder"},
    "clip_text": {"*": "text.clip_text:ClipText"},
    "captions": {"*": "captions.captioner:Captioner"},
    "parses": {"*": "text.parses:Parses"},
}
# Small hub models, offered when other weights cannot be had.
_ALTERNATIVES = {
    "appearance": "timm/resnet18.a1_in1k",
    "motion": "timm/resnet18.a1_in1k",
    "differences": "timm/resnet18.a1_in1k",
    "detections": "facebook/detr-resnet-50",
    "image": "facebook/dinov2-small",
    "audio": "openai/whisper-tiny",
    "captions": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}


class Entry(NamedTuple):
    extractor: type[Extractor]
    name: str  # in the fingerprint
    reference: str  # what a recipe says to get it, from any working directory
    alternative: str = ""
    source_digest: str = ""  # of a user's own file
    imports: Mapping[str, str] = {}  # the digests of the local modules that it imports


def build_extractor(
    name: str, spec: Mapping[str, Any], own_code: bool = True
) -> tuple[Entry, Extractor]:
    entry = find_extractor(name, spec, own_code)
    settings = {key: value for key, value in spec.items() if key != "extractor"}
    extractor = entry.extractor.parse(settings, name)
    check_decoder(getattr(extractor, "decoder", "pyav"))
    return entry, extractor


def find_extractor(stage: str, spec: Mapping[str, Any], own_code: bool = True) -> Entry:
    reference, model = str(spec.get("extractor", stage)), str(spec.get("model", ""))
    if ":" in reference:
        if not own_code:
            raise UsageError(
                f"{stage} was extracted by {reference}, which is not part of reelcache. Code "
                "that a store or a run names is never run unasked."
            )
        return _own_extractor(stage, reference)
    if reference not in BUILT_IN:
        problem = unknown("extractor", reference, BUILT_IN)
        raise UsageError(f"{stage}: {problem} One's own is named as FILE.py:Class.")
    target = next(t for pattern, t in BUILT_IN[reference].items() if fnmatchcase(model, pattern))
    module, _, name = target.partition(":")
    extractor = getattr(importlib.import_module(f"reelcache.extract.extractors.{module}"), name)
    alternative = _ALTERNATIVES.get(reference, "")
    return Entry(
        extractor, extractor.stored_as, reference, "" if alternative == model else alternative
    )


def _own_extractor(stage: str, reference: str) -> Entry:
    where, _, name = reference.rpartition(":")
    try:
        if where.endswith(".py"):
            where = str(user_path(where).absolute())
        code = load_own_code(where)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise UsageError(f"{stage}.extractor: cannot import {where} ({problem}).") from error
    extractor = getattr(code.module, name, None)
    if not (isinstance(extractor, type) and issubclass(extractor, Extractor)):
        raise UsageError(f"{stage}.extractor: {where} has no reelcache.Extractor named {name!r}.")
    if inspect.isabstract(extractor):
        raise UsageError(f"{stage}.extractor: {name} needs an `extract` method.")
    return Entry(
        extractor, name, f"{where}:{name}", source_digest=code.digest, imports=code.imports
    )
