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
    """Where to compute: `auto`, `cpu`, `cuda` or `cuda:N`."""


class TrainSettings(ScoringSettings):
    """A family of models extends this with its own settings and defaults."""

    epochs: PositiveInt = 30
    """The number of passes over the training rows."""
    batch_size: int = Field(64, ge=2)
    """The questions in a step; batch norm and mixing across videos need two."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the first run; `--seeds` counts up from it."""

    optimizer: Literal["adam", "adamw"] = "adam"
    """The optimiser."""
    lr: PositiveFloat = 1e-4
    """The learning rate."""
    weight_decay: float = Field(0, ge=0)
    """The optimiser's weight decay."""
    clip_norm: PositiveFloat | None = None
    """Gradients with a larger norm are scaled down to this one."""
    lr_decay: float = Field(0.5, gt=0, le=1)
    """Multiplies the rate whenever `decay_every`, `decay_after` or `patience` is due."""
    decay_every: PositiveInt | None = None
    """The rate decays after every so many epochs."""
    decay_after: tuple[PositiveInt, ...] = ()
    """The rate decays after each of these epochs, as in `[20,30]`."""
    patience: PositiveInt | None = None
    """The rate decays after more epochs than this without a better accuracy."""
    warmup: float = Field(0, ge=0, lt=1)
    """The share of all steps over which the rate rises to `lr`."""
    anneal: bool = False
    """Whether the rate then falls in a line to zero."""

    train_split: str = "train"
    """The split to train on."""
    report_split: str | None = None
    """The split to report; by default val, or test if val is absent or selects."""
    select_split: str | None = None
    """The split that chooses the epoch; by default a slice of the training rows."""
    holdout: float = Field(0.1, ge=0, le=0.5)
    """That slice's share of the training rows; 0 keeps the last epoch."""
    holdout_seed: int = Field(0, ge=0)
    """Draws that slice and the folds, so that runs of any `seed` share them."""
    folds: int = Field(0, ge=0)
    """The same as `--folds`: cross-validates over all labelled rows."""
    skip_missing: bool = False
    """Drops and counts the questions whose features are missing."""
    probe: bool = True
    """Whether the probe is fitted too, to stand beside the result."""
    zero_shot: bool = True
    """Whether zero-shot stands beside the result, where a stage has a text tower."""
    blend: bool = False
    """Adds a probe's scores to the network's, and names the result a blend."""

    appearance: Role = None
    """Another stage to read in place of `appearance`."""
    motion: Role = None
    """Another stage to read in place of `motion`."""
    objects: Role = None
    """Another stage to read in place of `objects`."""
    image: Role = None
    """Another stage to read in place of `image`."""
    audio: Role = None
    """Another stage to read in place of `audio`."""
    text: Role = None
    """Another stage to read in place of `text`."""
    clips: PositiveInt | None = None
    """Rows that follow the video's length are averaged to this many entries; by default 8 with
    `clips=auto` and 16 with `fps`, or as many as a fixed stage beside them has."""

    memory_gb: float | None = Field(None, ge=0)
    """What features may take on the device; by default half of what is free."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of a training step; `auto` takes bfloat16 where it is faster."""
    cuda_graphs: bool = True
    """Whether a GPU replays each step as a CUDA graph, if the network allows it."""

    @property
    def roles(self) -> dict[str, str]:
        names = (name for name, field in type(self).model_fields.items() if _ROLE in field.metadata)
        return {name: stage for name in names if (stage := getattr(self, name))}
