"""How a model's makers use it, as far as its JSON files say. Nothing here loads a model."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator

from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import POOLING_FILE, PROMPTS_FILE, TUNING_FILE

ReadJson: TypeAlias = Callable[[str], Mapping[str, Any]]  # a model's file by name; {} if absent

# BERT's kin: they take a pair of sentences, and classify by their first token.
BERT_LIKE = """
    albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra
    ernie esm esmc flaubert fnet funnel gte ibert jina_embeddings_v3 longformer luke megatron-bert
    mobilebert modernbert mpnet mra nomic_bert nystromformer rembert roberta roberta-prelayernorm
    roc_bert roformer squeezebert ultrabert xlm xlm-roberta xlm-roberta-xl xmod yoso
""".split()  # noqa: SIM905
_POOLINGS = {
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last",
}


def takes_pairs(config: Mapping[str, Any]) -> bool:
    """Whether it was made to read two sentences. Any other text model reads them as one."""
    family = config.get("model_type")
    return bool(
        (family in BERT_LIKE and not config.get("is_decoder"))
        or family in ("xlnet", "eurobert")
        or config.get("is_encoder_decoder")
        or family in ("t5", "mt5", "umt5")  # saved without a decoder
    )


def declared_pooling(read: ReadJson) -> str | None:
    """The pooling that it was tuned with, by us or by sentence-transformers."""
    if tuned := read(TUNING_FILE).get("pooling"):
        return str(tuned)
    if not (pooling := read(POOLING_FILE)):
        return None
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    modes = pooling.get("pooling_mode") or [flag for flag in flags if flag != "include_prompt"]
    return _POOLINGS.get(modes if isinstance(modes, str) else "+".join(modes), "unknown")


def text_pooling(read: ReadJson) -> str:
    """Which of a text's vectors stands for it: "first", "last", their "mean", or "unknown"."""
    config = read("config.json")
    family = config.get("model_type")
    if declared := declared_pooling(read):
        return declared
    if family == "modernbert" and config.get("classifier_pooling") == "mean":
        return "mean"
    if takes_pairs(config):
        return "first" if family in BERT_LIKE else "last" if family == "xlnet" else "unknown"
    tower = config.get("text_config") or config
    is_decoder = "use_cache" in tower and not tower.get("use_bidirectional_attention")
    return "last" if is_decoder or family in ("clip", "clip_text_model") else "unknown"


# Families whose cards alone say what goes before a text whose vector serves as features.
_PREFIXES = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": "query: ",
    r"nomic-embed-text-v1(\.5)?": "classification: ",
}


def _spaced(prefix: str) -> str:
    """`--set` strips the space after a prefix."""
    return "" if prefix in ("", "none") else prefix + " " * (not prefix[-1].isspace())


Prefix: TypeAlias = Annotated[str, AfterValidator(_spaced)]


def text_prefix(weights: Weights, model: str) -> str:
    """What a model expects before every text. One that only marks queries expects nothing."""
    return _spaced(_declared_prefix(weights, model))


def _declared_prefix(weights: Weights, model: str) -> str:
    if tuning := weights.json(TUNING_FILE):
        return str(tuning.get("settings", {}).get("prefix") or "")
    folder = weights.folder or Path()
    found = {path.name: path for path in folder.glob(PROMPTS_FILE) if weights.folder}
    declared = Weights(files=found).json(PROMPTS_FILE)
    prompts = {name.lower(): text for name, text in (declared.get("prompts") or {}).items()}
    if default := declared.get("default_prompt_name"):
        return str(prompts.get(default.lower(), ""))
    marks_both = prompts.get("document") or prompts.get("passage")
    if prompt := prompts.get("classification") or (marks_both and prompts.get("query")):
        return str(prompt)
    # A folder in the hub's cache is models--OWNER--NAME/snapshots/COMMIT.
    own = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    names = [own.rpartition("--")[2], Path(model.partition("@")[0]).name]
    known = (p for n in names for f, p in _PREFIXES.items() if re.fullmatch(f, n, re.IGNORECASE))
    return next(known, "")


def timm_kernel(config: Mapping[str, Any]) -> str:
    """The filter that resizes a timm model's pictures. A lone checkpoint has no config."""
    trained = config.get("pretrained_cfg", {})
    if (config.get("architecture"), trained.get("tag")) == ("resnet101", "tv_in1k"):
        return "bicubic"  # as HCRN, NExT-QA and MCR resize for it
    return "bilinear" if trained.get("interpolation") == "bilinear" else "bicubic"
