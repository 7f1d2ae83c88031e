"""The settings of the multiple-choice models, and the recipes that they were published with."""

from typing import Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from reelcache.features.annotations import Kind
from reelcache.train.settings import TrainSettings


class Structure(NamedTuple):
    """Where the two sets of reference models differ."""

    input_norm: bool  # HGA: layer norm after the GRUs
    graph_layers: int  # HGA
    gru_encoders: bool  # HME, HCRN: GRUs with their dropout rates, in the place of LSTMs
    question_conditions: bool  # HCRN: the question alone conditions the hierarchy
    norm_by_position: bool  # B2A, HCRN: each candidate position has its own batch statistics


_STRUCTURES = {
    "nextqa": Structure(
        input_norm=True,
        graph_layers=3,
        gru_encoders=False,
        question_conditions=False,
        norm_by_position=False,
    ),
    "causal-vidqa": Structure(
        input_norm=False,
        graph_layers=2,
        gru_encoders=True,
        question_conditions=True,
        norm_by_position=True,
    ),
}


class VideoQASettings(TrainSettings):
    """One class for all models, so that a sweep can set a key for every row."""

    loss: Literal["cross_entropy", "hinge", "summed_hinge"] = "cross_entropy"
    variant: Literal["nextqa", "causal-vidqa"] = "nextqa"  # whose reference models to follow
    width: int = Field(256, ge=2, multiple_of=2)
    word_width: PositiveInt = 300
    trainable_words: NonNegativeInt = 20_000  # GloVe: this many of the commonest are tuned
    dropout_scale: float = Field(1, ge=0, lt=2)  # multiplies every published rate

    train_attention: bool = True  # HGA, B2A; the reference code never updates these weights
    block_chunks: PositiveInt = 20  # HGA
    block_width: PositiveInt = 80  # of a chunk
    block_rank: PositiveInt = 15
    subsets: int = Field(1, ge=1, le=64)  # HCRN, for each subset size
    text_slots: PositiveInt = 37  # HME

    k1: NonNegativeInt = 3  # MCR: visual epochs, then
    k2: NonNegativeInt = 1  # textual epochs, in turn. 0 leaves that module out
    lambda1: NonNegativeFloat = 1
    lambda2: NonNegativeFloat = 1
    temperature: PositiveFloat = 1  # MCR, IGV: of the Gumbel-softmax

    @property
    def structure(self) -> Structure:
        return _STRUCTURES[self.variant]


def published_recipe(kind: Kind, method: str | None) -> dict[str, Any]:
    """Defaults for a published dataset. On other data, all models share `TrainSettings`' own."""
    causal = kind == "causal-vidqa"
    if not (causal or kind == "nextqa"):
        return {}
    model = {"variant": kind, "subsets": 16, "text_slots": 80} if causal else {}
    if method == "mcr":
        return model | {"batch_size": 128 if causal else 64, "decay_every": 5}
    if method == "igv":
        return model | {"batch_size": 256, "patience": 5}
    training = {"lr": 2e-4, "batch_size": 128} if causal else {"lr": 5e-5, "epochs": 49}
    return model | training | {"loss": "hinge", "patience": 5}
