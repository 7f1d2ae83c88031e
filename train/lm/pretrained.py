"""The settings of `lm`, and the text model that they name: its files, network and schedule."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator
from torch import nn

from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.settings import Settings
from reelcache.features.weights.conventions import Prefix, text_prefix
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import (
    fetch_prompts,
    load_companion,
    load_text_model,
    locate_text_model,
)
from reelcache.train.settings import split_words

DEFAULTS = {
    "optimizer": "adamw",
    "weight_decay": 0.01,
    "clip_norm": 1,
    "batch_size": 16,
    "warmup": 0.1,
    "anneal": True,
}


def _stage_names(value: Any) -> Any:
    return () if value == "none" else split_words(value)


class LanguageSettings(Settings):
    lm: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The text model, as a Hugging Face name or a folder."""
    prefix: Prefix | None = None
    """What goes before the words, as in `query:`, or `none`; by default the model's own."""
    lora: NonNegativeInt = 0
    """The rank of adapters on every linear layer; 0 tunes the whole model."""
    evidence: Annotated[tuple[str, ...] | None, BeforeValidator(_stage_names)] = None
    """The stages to read, as in `captions,audio`, or `none`; by default those stored."""
    max_tokens: int | None = Field(None, ge=8)
    """A longer question with its candidate is refused; by default all that fits."""
    caption_tokens: PositiveInt = 256
    """The most tokens for all stages of captions together."""
    feature_tokens: PositiveInt = 4
    """The most tokens for each stage of vectors."""
    share_context: bool = True
    """Whether a question and its evidence are read once for all candidates."""

    lm_commit: str | None = None
    """Set by the run: the commit of the text model."""
    lm_digest: str | None = None
    """Set by the run: a digest of the text model, so that no other one scores it."""
    cuts_text: bool = False
    """Set for runs of version 0.2, which cut texts that were too long."""

    @field_validator("lm")
    @classmethod
    def _findable_from_anywhere(cls, name: str) -> str:
        return str(Path(name).absolute()) if Path(name).is_dir() else name


_BERT_LR, _BERT_WIDTH = 5e-5, 768
_LORA_SPEED_UP = 5
_FEWEST_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 300, 2, 40
_NAME_ONE = (
    "Name a Hugging Face model, such as google-bert/bert-base-uncased, or a folder that holds one."
)
_HAS_MOVED = "Put it back, or give `evaluate`, `ask` and `predict` its folder with --set lm=FOLDER."


def locate(settings: LanguageSettings) -> Weights:
    """Downloads what is missing. Refuses files that are not those which the run began with."""
    pinned = {settings.lm: settings.lm_commit} if settings.lm_commit else {}
    try:
        weights = locate_text_model(Library("lm", pinned, may_download=True), settings.lm)
    except UsageError as error:
        # The library words its advice for the stages of a recipe.
        reason = re.sub(r"^lm: |^lm\.model=| Get it from .*", "", str(error))
        way_out = _HAS_MOVED if settings.lm_digest else _NAME_ONE
        raise UsageError(f"Cannot load the text model: {reason} {way_out}") from None
    if settings.lm_digest not in (None, digest(weights)):
        raise UsageError(
            f"The files of {settings.lm} are not those that this run was trained on. "
            "Put those back, or train anew."
        )
    return weights


def prefix_of(settings: LanguageSettings, weights: Weights) -> str:
    if settings.prefix is not None:
        return settings.prefix
    fetch_prompts(Library("lm", {}, may_download=True), weights)
    return text_prefix(weights, settings.lm)


def derived_settings(settings: LanguageSettings, questions: int, batch_size: int) -> dict[str, Any]:
    """The rate falls with the model's width, and a small dataset gets more epochs."""
    weights = locate(settings)
    width = config_of(weights).hidden_size
    epochs = math.ceil(_FEWEST_STEPS / math.ceil(questions / batch_size))
    return {
        "lr": _BERT_LR * _BERT_WIDTH / width * (_LORA_SPEED_UP if settings.lora else 1),
        "epochs": min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS),
        "prefix": prefix_of(settings, weights),
        "lm_commit": next(iter(weights.revisions.values()), None),
        "lm_digest": digest(weights),
    }


def load(settings: LanguageSettings) -> Any:
    """The network, ready to tune. Its `state_dict` leaves out the weights that stay frozen."""
    model = load_text_model(locate(settings))[0]
    model.config.use_cache = False
    if settings.lora:
        from peft import LoraConfig, get_peft_model

        rank = settings.lora
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        config.fan_in_fan_out = any(type(layer).__name__ == "Conv1D" for layer in model.modules())
        adapted: Any = get_peft_model(model, config)
        adapted.register_state_dict_post_hook(_drop_frozen)
        adapted.register_load_state_dict_pre_hook(_add_frozen)
        return adapted.train()
    return model.train()


def config_of(weights: Weights) -> Any:
    from transformers import AutoConfig

    config = load_companion(AutoConfig, weights)
    return getattr(config, "text_config", config)


def digest(weights: Weights) -> str:
    return digest_json(weights.identity(seed=0))


def _frozen(model: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    named = model.named_parameters(remove_duplicate=False)
    return {prefix + name: weight for name, weight in named if "lora_" not in name}


def _drop_frozen(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _frozen(model, prefix):
        del state[name]


def _add_frozen(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.update(_frozen(model, prefix))
