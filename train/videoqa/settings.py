"""The settings of the backbones and methods, and those that follow the data."""

import math
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from reelcache.train.loop.schedule import sized_schedule
from reelcache.train.settings import TrainSettings, split_words

MCRLoss: TypeAlias = Literal[  # the terms of Eq. 11, then of Eq. 12
    "causal_objects", "other_objects", "mixed_objects", "keywords", "other_words", "hard_negatives"
]


class Structure(NamedTuple):
    """Where the two sets of reference models differ."""

    input_norm: bool = False  # HGA: layer norm after the GRUs
    graph_layers: int = 2  # HGA
    gru_encoders: bool = False  # HME, HCRN: GRUs with their dropout rates, in the place of LSTMs
    question_conditions: bool = False  # HCRN: the question alone conditions the hierarchy
    norm_by_position: bool = (
        False  # B2A, HCRN: each candidate position has its own batch statistics
    )


_STRUCTURES = {
    "nextqa": Structure(input_norm=True, graph_layers=3),
    "causal-vidqa": Structure(gru_encoders=True, question_conditions=True, norm_by_position=True),
}

_SIZES = {  # by the most training questions
    2_000: {"lr": 1e-3, "width": 96, "block_chunks": 2, "block_width": 32, "dropout_scale": 0.3},
    20_000: {"lr": 1e-3, "width": 128, "block_chunks": 4, "block_width": 32, "dropout_scale": 0.5},
    math.inf: {"lr": 3e-4},
}


class VideoQASettings(TrainSettings):
    """One class for all models, so that a sweep can set a key for every row."""

    loss: Literal["cross_entropy", "hinge", "summed_hinge"] = "cross_entropy"
    """The loss of the backbone's own answer."""
    variant: Literal["nextqa", "causal-vidqa"] = "nextqa"
    """Which benchmark's reference models to follow."""
    width: int = Field(256, ge=2, multiple_of=2)
    """The hidden width of the backbone."""
    word_width: PositiveInt = 300
    """The width that token features are projected to; GloVe keeps its own."""
    trainable_words: NonNegativeInt = 20_000
    """GloVe: how many of the commonest training words are tuned."""
    dropout_scale: float = Field(1, ge=0, lt=2)
    """Multiplies every dropout rate."""
    standardise: bool = False
    """Whether the video's features are centred and scaled by the training rows."""

    train_attention: bool = True
    """HGA, B2A: `false` freezes the attention, as the reference code does by accident."""
    block_chunks: PositiveInt = 20
    """HGA: the number of chunks in its two fusions, which hold most of its weights."""
    block_width: PositiveInt = 80
    """HGA: the width of a chunk."""
    block_rank: PositiveInt = 15
    """HGA: the rank of a chunk."""
    link_all_words: bool = False
    """B2A: links every word with every other, and so needs no `parses`."""
    subsets: int = Field(1, ge=1, le=64)
    """HCRN: how many subsets are drawn for each subset size."""
    text_slots: PositiveInt = 37
    """HME: the number of slots in the text memory."""

    alternate: bool = True
    """MCR: trains one module an epoch, not both in every step; `k1` or `k2` turns it on."""
    k1: NonNegativeInt = 3
    """MCR: the visual epochs of each turn; 0 leaves that module out."""
    k2: NonNegativeInt = 1
    """MCR: the textual epochs of each turn; 0 leaves that module out."""
    lambda1: NonNegativeFloat = 1
    """MCR: the weight of the visual losses."""
    lambda2: NonNegativeFloat = 1
    """MCR: the weight of the textual losses."""
    omit_losses: Annotated[tuple[MCRLoss, ...], BeforeValidator(split_words)] = ()
    """MCR: the terms of its loss that are left out, for an ablation."""
    temperature: PositiveFloat = 1
    """MCR, IGV: the temperature of the Gumbel-softmax."""

    @property
    def structure(self) -> Structure:
        return _STRUCTURES[self.variant]


def sized_settings(questions: int) -> dict[str, Any]:
    """For one's own data. The published sizes and rates need tens of thousands of questions."""
    size = next(size for most, size in _SIZES.items() if questions <= most)
    return sized_schedule(questions) | size | {"clip_norm": 1, "standardise": True}
