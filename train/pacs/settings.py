"""Settings of the PACS models. The defaults are those that the CF-PACR paper states."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from reelcache.features.common.settings import Settings
from reelcache.train.settings import Role, TrainSettings, split_words

Modality: TypeAlias = Literal["question", "image", "video", "audio"]
Fusion: TypeAlias = Literal["sum", "logsum", "hm"]
QuestionSet: TypeAlias = Literal["qa", "material", "binary-material"]

MODALITIES: tuple[Modality, ...] = ("question", "image", "video", "audio")


class TaskSettings(TrainSettings):
    task: QuestionSet = "qa"
    clip_image: Role = None
    clip_text: Role = None
    clip_frames: Role = None
    clap: Role = None


class PacsSettings(TaskSettings):
    batch_size: int = Field(16, ge=2)
    optimizer: Literal["adam", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: float = Field(1e-4, ge=0)

    inputs: Annotated[tuple[Modality, ...], BeforeValidator(split_words)] = Field(
        MODALITIES, min_length=1
    )
    head: Literal["product", "paper"] = "product"  # of late fusion
    width: PositiveInt = 256
    dropout: float = Field(0.2, ge=0, lt=1)
    rebalance: float = Field(0, ge=0)  # k of the weight n^(-k); 0.5 gives Late Fusion ‡

    @field_validator("inputs")
    @classmethod
    def _in_usual_order(cls, value: tuple[Modality, ...]) -> tuple[Modality, ...]:
        return tuple(modality for modality in MODALITIES if modality in value)


class EffectSettings(Settings):
    """What CF-PACR adds, whether its branches are trained or frozen."""

    fusion: Fusion = "logsum"
    tau: Annotated[float, Field(ge=0)] | None = None  # by default chosen, never on reported rows


class CfpacrSettings(PacsSettings, EffectSettings):
    # "apart" trains each branch as it would train alone. The rest are settings of the paper's form.
    form: Literal["paper", "apart"] = "paper"
    alpha: float = Field(1, ge=0)  # weighs the factual cross-entropy,
    beta: float = Field(1, ge=0)  # the counterfactual one,
    gamma: float = Field(1, ge=0)  # and the KL term
