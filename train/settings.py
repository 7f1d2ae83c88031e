"""The settings that every model shares."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from reelcache.features.common.settings import Settings

# How a run is carried out, not what it is: a run resumes under other values of these.
MACHINE_SETTINGS = frozenset(
    {"device", "memory_gb", "precision", "cuda_graphs", "probe", "zero_shot"}
)

_ROLE = "the stored stage that takes this one's place"
Role: TypeAlias = Annotated[str | None, _ROLE]


def split_words(value: Any) -> Any:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


Words: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(split_words)]


class ScoringSettings(Settings):
    """What can be set when any finished run is used."""

    device: str = "auto"


class TrainSettings(ScoringSettings):
    """A family of models extends this with its own settings and defaults."""

    epochs: PositiveInt = 30
    batch_size: int = Field(64, ge=2)  # batch norm and mixing across videos need two rows
    seed: int = Field(0, ge=0, lt=2**32)

    optimizer: Literal["adam", "adamw"] = "adam"
    lr: PositiveFloat = 1e-4
    weight_decay: float = Field(0, ge=0)
    clip_norm: PositiveFloat | None = None
    lr_decay: float = Field(0.5, gt=0, le=1)  # multiplies the rate whenever one of these is due:
    decay_every: PositiveInt | None = None  # after every so many epochs
    decay_after: tuple[PositiveInt, ...] = ()  # after each of these epochs
    patience: PositiveInt | None = None  # after more epochs than this without a better accuracy
    warmup: float = Field(0, ge=0, lt=1)  # share of all steps, over which the rate rises to `lr`
    anneal: bool = False  # after that, the rate falls in a line to zero

    train_split: str = "train"
    report_split: str | None = None  # by default val, or test where there is no val
    select_split: str | None = None  # chooses the epoch; by default a slice of `train_split`
    holdout: float = Field(0.1, ge=0, le=0.5)  # that slice's share; 0 keeps the last epoch
    holdout_seed: int = Field(0, ge=0)  # apart from `seed`, so that compared runs share the slice
    folds: int = Field(0, ge=0)  # cross-validate over all labelled rows; 0 keeps the splits
    skip_missing: bool = False  # drop, and count, questions whose features are missing
    probe: bool = True  # fit the probe too, to set it beside the result
    zero_shot: bool = True  # likewise, where a stage has a text tower
    blend: bool = False  # add a probe's scores to the network's, and name the result a blend

    appearance: Role = None
    motion: Role = None
    objects: Role = None
    image: Role = None
    audio: Role = None
    text: Role = None
    clips: PositiveInt | None = None  # what rows as long as their videos are averaged to

    memory_gb: float | None = Field(None, ge=0)  # for features; by default half of what is free
    precision: Literal["auto", "bfloat16", "float32"] = "auto"  # auto: bfloat16 where it is faster
    cuda_graphs: bool = True

    @property
    def roles(self) -> dict[str, str]:
        names = (name for name, field in type(self).model_fields.items() if _ROLE in field.metadata)
        return {name: stage for name in names if (stage := getattr(self, name))}
