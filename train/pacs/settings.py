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
    """Which of PACS's tasks to train on; your own pairs are `qa`."""
    clip_image: Role = None
    """Another stage to read in place of `clip_image`."""
    clip_text: Role = None
    """Another stage to read in place of `clip_text`."""
    clip_frames: Role = None
    """Another stage to read in place of `clip_frames`."""
    audioclip: Role = None
    """Another stage to read in place of `audioclip`."""
    clap: Role = None
    """Another stage to read in place of `clap`, which the model then prefers to `audioclip`."""


class PacsSettings(TaskSettings):
    batch_size: int = Field(16, ge=2)
    optimizer: Literal["adam", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: float = Field(1e-4, ge=0)

    inputs: Annotated[tuple[Modality, ...], BeforeValidator(split_words)] = Field(
        MODALITIES, min_length=1
    )
    """What the model may read; a subset shows what each one gives away."""
    head: Literal["product", "paper"] = "product"
    """The head of `late-fusion`; `paper` is PACS's concatenating one."""
    width: PositiveInt = 256
    """The hidden width of the product head and of the transformer."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The dropout rate of the product head and of the transformer."""
    rebalance: float = Field(0, ge=0)
    """Draws a row with weight n^(-rebalance), where n rows share its materials."""

    @field_validator("inputs")
    @classmethod
    def _in_usual_order(cls, value: tuple[Modality, ...]) -> tuple[Modality, ...]:
        return tuple(modality for modality in MODALITIES if modality in value)


class EffectSettings(Settings):
    """What CF-PACR adds, whether its branches are trained or frozen."""

    fusion: Fusion = "logsum"
    """How the paper's form joins the visual and the audiovisual scores."""
    tau: Annotated[float, Field(ge=0)] | None = None
    """How much of the visual score is subtracted; by default chosen on held-out rows."""


class CfpacrSettings(PacsSettings, EffectSettings):
    form: Literal["paper", "apart"] = "paper"
    """`apart` trains each branch as it would train alone, and `paper` fuses them."""
    alpha: float = Field(1, ge=0)
    """The paper's form: the weight of the factual cross-entropy."""
    beta: float = Field(1, ge=0)
    """The paper's form: the weight of the counterfactual cross-entropy."""
    gamma: float = Field(1, ge=0)
    """The paper's form: the weight of the KL term."""
