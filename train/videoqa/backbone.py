"""What a backbone is given and what it must compute. MCR and IGV need nothing more."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind
from reelcache.train.interface import Batch, Input, Rows, Shapes, Stages
from reelcache.train.videoqa.inputs import has_word_vectors
from reelcache.train.videoqa.settings import VideoQASettings, sized_settings


@dataclass(frozen=True)
class Sizes:
    """Widths and lengths, as found in the store."""

    word: int
    clips: int = 0
    frames: int = 0
    appearance: int = 0
    motion: int = 0
    shapes: Shapes = field(default_factory=dict)  # of every input


@dataclass(frozen=True)
class ClipFeatures:
    appearance: Tensor  # (B, C, F, D). F is 1, the frames' mean, unless the backbone reads frames
    motion: Tensor  # (B, C, D)
    others: Batch = field(default_factory=dict)  # the batch, unless a method has replaced the video

    def joined(self) -> Tensor:
        """(B, C, D): each clip's mean appearance, then its motion."""
        return torch.cat([self.appearance.mean(2), self.motion], -1)


@dataclass(frozen=True)
class Words:
    """K texts for each question: the question with each candidate, or (K = 1) alone."""

    vectors: Tensor  # (B, K, L, Sizes.word); anything may lie past a text's length
    lengths: Tensor  # (B, K), at least 1
    links: Tensor | None = None  # (B, K, L, L) dependency matrix, if read and if stored
    shared: Tensor | None = None  # (B,): how many leading tokens all K have in common, if known

    @property
    def mask(self) -> Tensor:
        """(B, K, L): True for real tokens."""
        positions_L = torch.arange(self.vectors.shape[2], device=self.lengths.device)
        return positions_L < self.lengths[..., None]


@dataclass(frozen=True)
class Encoding:
    """Texts as a backbone encodes them. Subclass it to carry more."""

    states: Tensor  # (B, K, L, any width)
    final: Tensor  # (B, K, any width)
    lengths: Tensor  # (B, K)


GLOVE_LR = 1e-4  # the least that tunes word vectors

EncodedVideo = TypeVar("EncodedVideo")
EncodedText = TypeVar("EncodedText", bound=Encoding)


class Backbone(nn.Module, ABC, Generic[EncodedVideo, EncodedText]):
    """Video and text are encoded apart, so that a method that alters one can reuse the other."""

    reads_video: ClassVar[Literal["clips", "frames"] | None] = "clips"
    reads_links: ClassVar[bool] = False
    capturable: ClassVar[bool] = False  # see `train.interface.Network`
    settings_type: ClassVar[type[VideoQASettings]] = VideoQASettings
    reads_question = False  # whether `score` needs the question alone, beside the candidates

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__()

    @classmethod
    def defaults(cls, kind: Kind, method: str | None) -> dict[str, Any]:
        """The recipe that the dataset was published with, if any."""
        return dataset_kind(kind).defaults(method, cls.__name__.lower())

    @classmethod
    def derived_settings(
        cls, settings: Any, kind: Kind, training: Sequence[Question], stages: Stages
    ) -> dict[str, Any]:
        """Defaults that follow the data."""
        if not dataset_kind(kind).is_published:
            return sized_settings(len(training))
        return {"lr": max(settings.lr, GLOVE_LR)} if has_word_vectors(stages) else {}

    @classmethod
    def batch_lengths(cls, questions: Sequence[Question]) -> Array | None:
        """See `train.interface.Model`."""
        return None

    def offsets(self, question: Question, rows: Rows) -> list[Array] | None:
        """For each of the question's texts, its tokens' character ranges (L, 2), if known."""
        stored = [rows["text"][text.id] for text in question.texts]
        return [row["offsets"] for row in stored] if "offsets" in stored[0] else None

    @abstractmethod
    def encode_video(self, clips: ClipFeatures) -> EncodedVideo:
        """Whatever depends on the video alone, in any form."""

    @abstractmethod
    def encode_text(self, words: Words) -> EncodedText:
        """Whatever depends on the texts alone."""

    @abstractmethod
    def fuse(self, video: EncodedVideo, text: EncodedText) -> Tensor:
        """(B, K, any width): the video, as each text sees it."""

    @abstractmethod
    def score(
        self, video: EncodedVideo, candidates: EncodedText, question: EncodedText, valid: Tensor
    ) -> Tensor:
        """(B, K) scores. Where `valid` (B, K) is False they are ignored.

        `question` is the question alone if `reads_question`, and otherwise `candidates` again.
        """

    def score_with_losses(
        self, video: EncodedVideo, candidates: EncodedText, question: EncodedText, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`score` in training's main pass, and any weighted losses of the backbone's own."""
        return self.score(video, candidates, question, batch["valid"]), {}


class RawTextBackbone(Backbone[EncodedVideo, EncodedText]):
    """Brings its own word vectors, and chooses its own inputs, in the place of the text stage."""

    word_width: int

    @classmethod
    @abstractmethod
    def inputs(
        cls, settings: Any, stages: Stages, has_text: bool, has_clips: bool
    ) -> Mapping[str, Input]:
        """With `has_clips`, a method adds "appearance" and "motion"."""

    @abstractmethod
    def words(self, batch: Batch) -> Words:
        """The batch's texts, or one for each row where the task has none."""

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        """Flags (B,), which a result counts as "questions_NAME"."""
        return {}
