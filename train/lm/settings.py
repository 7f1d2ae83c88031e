"""The settings of `lm`, which each task adds to its own."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from reelcache.features.common.settings import Settings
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
    lm: str = "sentence-transformers/all-MiniLM-L6-v2"  # a hub name or a folder
    lora: NonNegativeInt = 0  # the adapters' rank; 0 tunes the whole model
    evidence: Annotated[tuple[str, ...] | None, BeforeValidator(_stage_names)] = None
    max_tokens: int = Field(128, ge=8)  # of a question with one candidate
    caption_tokens: PositiveInt = 256
    feature_tokens: PositiveInt = 4  # for each stage, at most
    share_context: bool = True  # read a question and its evidence once for all candidates

    # A new run notes these, so that it is never scored on other weights.
    lm_commit: str | None = None
    lm_digest: str | None = None

    @field_validator("lm")
    @classmethod
    def _findable_from_anywhere(cls, name: str) -> str:
        return str(Path(name).absolute()) if Path(name).is_dir() else name
