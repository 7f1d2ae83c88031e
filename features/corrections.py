"""Recognises the stored rows that version 0.1 computed wrongly, so that none is trained on."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError
from reelcache.features.weights import conventions
from reelcache.features.weights.conventions import ReadJson
from reelcache.features.weights.faults import AFFECTED, fault
from reelcache.features.weights.hub import Checkout
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import POOLING_FILE, TUNING_FILE

if TYPE_CHECKING:
    from reelcache.features.store import StageRecord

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


def check_rows(dataset: str, stages: "Mapping[str, StageRecord]", used: Iterable[str]) -> list[str]:
    """Refuses stages whose rows, or whose inputs' rows, are wrong. Returns what it cannot tell."""
    cautions, names = [], list(dict.fromkeys(used))
    for name in names:  # grows by the inputs of each stage
        record = stages[name]
        names += [each for each in record.inputs if each in stages and each not in names]
        if not _is_unchecked(record):
            continue
        model, weights = _model_name(record), _model_files(record)
        if weights:
            problem = fault(record.identity["extractor"], weights.json)
            problem = problem or _wrong_pooling(record, weights.json)
        else:
            problem = _WRONG_NAMES.search(model) and "did not run the model as its makers do"
        made = f"The stage {name} of {dataset} was extracted with {model} by reelcache 0.1"
        if problem:
            raise UsageError(
                f"{made}, which {problem}. Run the same `reelcache extract` again: it mends this "
                "stage and keeps the others."
            )
        if not (weights or _RIGHT_NAMES.match(model)):
            cautions.append(
                f"{made}, which ran some models wrongly, and that model's files are not here to "
                "tell. The same `reelcache extract` checks the stage, and mends it if need be."
            )
    return cautions


def lacks_special_tokens(record: "StageRecord") -> bool:
    """Whether a stage is of DeBERTa-V3, whose [CLS] transformers 5.0 to 5.3 left out."""
    if record.identity.get("extractor") != "text":
        return False
    if weights := _model_files(record):
        return weights.json("config.json").get("model_type") == "deberta-v2"
    return bool(re.search("deberta-v[23]", str(record.recipe.get("model")), re.IGNORECASE))


def _is_unchecked(record: "StageRecord") -> bool:
    identity = record.identity
    return (
        identity.get("extractor") in AFFECTED
        and "config.json" in identity.get("weights", {}).get("files", {})
        and not ("source" in identity or record.info.get("checked"))
    )


def _wrong_pooling(record: "StageRecord", read: ReadJson) -> str | None:
    if record.identity["extractor"] != "text":
        return None
    has_class_token = read("config.json").get("model_type") in conventions.BERT_LIKE
    right = conventions.declared_pooling(read) or ("first" if has_class_token else None)
    return None if record.info.get("pooling") == right else "guessed how to pool its tokens"


def _model_name(record: "StageRecord") -> str:
    """A hub model's name, or the last part of a folder's."""
    model = str(record.recipe.get("model"))
    return Path(model).name if Path(model).is_absolute() else model


def _model_files(record: "StageRecord") -> Weights | None:
    """The JSON files that the rows were made with, if this machine has them unchanged."""
    digests, revisions = record.identity["weights"]["files"], record.info.get("revisions", {})
    folders = [Path(str(record.recipe.get(key))) for key in ("weights", "model")]
    folders += [Checkout(name, commit, []).folder for name, commit in revisions.items()]
    for folder in folders:
        files = {name: folder / name for name in _JSON_FILES if name in digests}
        if all(p.is_file() and remembered_digest(p) == digests[n] for n, p in files.items()):
            return Weights(files=files)
    return None
