"""The stages whose rows release 0.1 computed wrongly. Only those have another fingerprint since.

These lists are closed. A family that is not on them is run in its library's way, and checked.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError
from reelcache.features.store.parts import Part
from reelcache.features.store.records import StageRecord
from reelcache.features.weights import conventions
from reelcache.features.weights.conventions import ReadJson
from reelcache.features.weights.hub import Checkout
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import POOLING_FILE, TUNING_FILE

_BICUBIC, _BILINEAR = 3, 2
# The families that it pooled rightly, by the filter of a processor whose file names none.
_PICTURE_FAMILIES = {
    _BICUBIC: """
        aimv2 aimv2_vision_model altclip beit bit blip chinese_clip clip clip_vision_model convnext
        convnextv2 deit dinov2 dinov2_with_registers dpt focalnet groupvit hiera levit metaclip_2
        mlcd mlcd_vision_model owlvit pixio pvt pvt_v2 regnet resnet siglip siglip_vision_model
    """,
    _BILINEAR: """
        clipseg dinat dinov3_convnext dinov3_vit hgnet_v2 mobilenet_v1 mobilenet_v2 segformer swin
        swinv2 tipsv2 tipsv2_vision_model videomae vit vit_msn vjepa2 yolos
    """,
}
_MASKED_SOUND_FAMILIES = ("wav2vec2-bert",)
_WITHOUT_POOLER = ("BeitForMaskedImageModeling", "DPTFor")
_IGNORED_STEPS = ("do_flip_channel_order", "include_top", "rescale_offset")
_OF_PICTURES = ("appearance", "differences", "image", "transformers_motion")
_AFFECTED = (*_OF_PICTURES, "text", "audio")
_JSON_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    POOLING_FILE,
    TUNING_FILE,
)
# For a machine that lacks the model's files.
_WRONG_NAMES = re.compile(
    r"siglip2|mobilevit|^google/(efficientnet|vit-)|jepa|x-?clip|videomae|timesformer|vivit"
    r"|gpt|qwen|llama|smollm|mistral",
    re.IGNORECASE,
)
_RIGHT_NAMES = re.compile(
    r"timm/resnet(18\.a1|50\.a1|101\.tv)_in1k|facebook/dinov2-|openai/(clip|whisper)-|MIT/ast-"
    r"|laion/clap-htsat-unfused|sentence-transformers/all-|google-bert/|microsoft/deberta-"
)


def marked(identity: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """The identity, with a mark that sets it apart wherever 0.1 stored wrong rows under it."""
    is_wrong = "source" not in identity and _fault(identity["extractor"], weights.json)
    return identity | {"corrected": True} if is_wrong else identity


def is_correction(old: StageRecord, new: StageRecord) -> bool:
    """Whether `new` is what the settings of an earlier release's stage `old` give today."""
    ignored, identity = dict.fromkeys(("corrected", "imports", "inputs")), dict(new.identity)
    # Up to 0.2, no text model got the prefix that it expects.
    if lacked_prefix := "own_prefix" in new.info and "prefix" not in old.recipe:
        identity["settings"] = {k: v for k, v in identity["settings"].items() if k != "prefix"}
    return (
        (lacked_prefix or _is_of_first_release(old))
        and old.fingerprint != new.fingerprint
        and old.inputs.keys() == new.inputs.keys()
        and old.identity | ignored == identity | ignored
    )


def upgraded(record: StageRecord) -> StageRecord:
    """0.1 did not note a text tower, so the model's name tells. timm has picture towers alone."""
    has_tower = re.match("(?!timm/).*(clip|siglip|clap)", str(record.recipe.get("model")).lower())
    if not (_is_of_first_release(record) and record.per == "media" and has_tower):
        return record
    return replace(record, info={**record.info, "text_tower": True})


def check_models(
    dataset: str, stages: Mapping[str, StageRecord], used: Iterable[str], refuse: bool = True
) -> list[str]:
    """Refuses stages whose rows, or whose inputs' rows, are wrong. Returns the warnings."""
    warnings, names = [], list(dict.fromkeys(used))
    for name in names:  # grows by the inputs of each stage
        record = stages[name]
        names += [each for each in record.inputs if each in stages and each not in names]
        if prefix := _lacking_prefix(record):
            warnings.append(
                f"The stage {name} of {dataset} lacks the prefix {prefix!r} that "
                f"{_model_name(record)} expects. Run the same `reelcache extract` again, which "
                f"mends this stage alone, and train anew. With --set {name}.prefix=none it stays."
            )
        if not _may_be_wrong(record):
            continue
        model, weights = _model_name(record), _model_files(record)
        if weights:
            problem = _fault(record.identity["extractor"], weights.json)
            problem = problem or _wrong_pooling(record, weights.json)
        else:
            problem = _WRONG_NAMES.search(model) and "did not run the model as its makers do"
        made = f"The stage {name} of {dataset} was extracted with {model} by reelcache 0.1"
        if problem:
            warnings.append(
                f"{made}, which {problem}. Run the same `reelcache extract` again: it mends this "
                "stage and keeps the others. Then train anew."
            )
            if refuse:
                raise UsageError(warnings[-1])
        elif not (weights or _RIGHT_NAMES.match(model)):
            warnings.append(
                f"{made}, which ran some models wrongly, and that model's files are not here to "
                "tell. The same `reelcache extract` checks the stage, and mends it if need be."
            )
    return warnings


def doubt(part: Part) -> int:
    """0 for a part that names its release, 1 for an older one, and 2 with transformers 5.0 to 5.3.

    A row of one rank never stands in for a row of another when a store is copied.
    """
    transformers = part.provenance.get("libraries", {}).get("transformers", "")
    return 2 if re.match(r"5\.[0-3]\.", transformers) else int("reelcache" not in part.provenance)


def is_wrong(record: StageRecord, part: Part) -> bool:
    """Whether the rows are DeBERTa-V3's, whose [CLS] transformers 5.0 to 5.3 left out."""
    if doubt(part) < 2 or record.identity.get("extractor") != "text":
        return False
    if weights := _model_files(record):
        return weights.json("config.json").get("model_type") == "deberta-v2"
    return bool(re.search("deberta-v[23]", str(record.recipe.get("model")), re.IGNORECASE))


def is_rough(record: StageRecord, part: Part) -> bool:
    """Whether the rows are ModernBERT's from a CPU's bfloat16, which 0.2 checked on too few texts.

    Most of them are right, so they are served until the next extraction.
    """
    way = (part.provenance.get("device"), part.provenance.get("precision"))
    if not doubt(part) or way != ("cpu", "bfloat16") or record.identity.get("extractor") != "text":
        return False
    if weights := _model_files(record):
        return weights.json("config.json").get("model_type") == "modernbert"
    return "modernbert" in str(record.recipe.get("model")).lower()


def _is_of_first_release(record: StageRecord) -> bool:
    return record.origin == "extracted" and not record.modalities


def _may_be_wrong(record: StageRecord) -> bool:
    identity = record.identity
    return (
        _is_of_first_release(record)
        and identity.get("extractor") in _AFFECTED
        and "config.json" in identity.get("weights", {}).get("files", {})
        and "source" not in identity
    )


def _lacking_prefix(record: StageRecord) -> str:
    """Such rows are only somewhat worse, and their runs predict as they did."""
    is_text = record.origin == "extracted" and record.identity.get("extractor") == "text"
    if not is_text or "prefix" in record.recipe or "source" in record.identity:
        return ""
    if TUNING_FILE in record.identity["weights"]["files"]:  # it was tuned without one
        return ""
    model = str(record.recipe.get("model"))
    return conventions.text_prefix(_model_files(record) or Weights(), model)


def _wrong_pooling(record: StageRecord, read: ReadJson) -> str | None:
    if record.identity["extractor"] != "text":
        return None
    has_class_token = read("config.json").get("model_type") in conventions.BERT_LIKE
    right = conventions.declared_pooling(read) or ("first" if has_class_token else None)
    return None if record.info.get("pooling") == right else "guessed how to pool its tokens"


def _model_name(record: StageRecord) -> str:
    """A hub model's name, or the last part of a folder's."""
    model = str(record.recipe.get("model"))
    return Path(model).name if Path(model).is_absolute() else model


def _model_files(record: StageRecord) -> Weights | None:
    """The JSON files that the rows were made with, if this machine has them unchanged."""
    digests, revisions = record.identity["weights"]["files"], record.info.get("revisions", {})
    folders = [Path(str(record.recipe.get(key))) for key in ("weights", "model")]
    folders += [Checkout(name, commit, []).folder for name, commit in revisions.items()]
    for folder in folders:
        files = {name: folder / name for name in _JSON_FILES if name in digests}
        if all(p.is_file() and remembered_digest(p) == digests[n] for n, p in files.items()):
            return Weights(files=files, folder=folder)
    return None


def _fault(extractor: str, read: ReadJson) -> str | None:
    """What was wrong with the rows that `extractor` made with this model, if anything was."""
    config = read("config.json") if extractor in _AFFECTED else {}
    family = config.get("model_type")
    if extractor in _OF_PICTURES and "architecture" in config:
        is_bicubic = conventions.timm_kernel(config) == "bicubic"
        return None if is_bicubic else "resized pictures with another filter than the model's own"
    if family is None:
        return None
    if extractor == "text":
        is_right = conventions.takes_pairs(config) or not {"vocab_size", "text_config"} & {*config}
        return None if is_right else "gave the model question and candidate without a space"
    if extractor == "audio":
        fuses = family == "clap" and config.get("audio_config", {}).get("enable_fusion")
        is_wrong = fuses or family in _MASKED_SOUND_FAMILIES
        return "left out one of the model's inputs" if is_wrong else None
    try:
        processor = (
            read("video_preprocessor_config.json")
            or read("processor_config.json").get("image_processor")
            or read("preprocessor_config.json")
        )
    except UsageError:
        return None  # with a malformed file, it made no rows
    default = next((f for f, names in _PICTURE_FAMILIES.items() if family in names.split()), None)
    lacks_pooler = any(
        name.startswith(_WITHOUT_POOLER) for name in config.get("architectures") or ()
    )
    if default is None or lacks_pooler or any(map(processor.get, _IGNORED_STEPS)):
        return "did not prepare or pool pictures as the model's makers do"
    is_bicubic = processor.get("resample", default) == _BICUBIC
    return None if is_bicubic else "resized pictures with another filter than the model's own"
