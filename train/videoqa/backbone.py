"""What a backbone is given and what it must compute. MCR and IGV need nothing more."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Kind
from reelcache.train.videoqa.settings import VideoQASettings


@dataclass(frozen=True)
class Sizes:
    """Widths and lengths, as found in the store."""

    word: int
    clips: int = 0
    frames: int = 0
    appearance: int = 0
    motion: int = 0


@dataclass(frozen=True)
class ClipFeatures:
    appearance: Tensor  # (B, C, F, D). F is 1, the frames' mean, unless the backbone reads frames
    motion: Tensor  # (B, C, D)

    def joined(self) -> Tensor:
        """(B, C, D): each clip's mean appearance, then its motion."""
        return torch.cat([self.appearance.mean(2), self.motion], -1)


@dataclass(frozen=True)
class Words:
    """K texts for each question: the question with each candidate, or (K = 1) alone."""

    vectors: Tensor  # (B, K, L, Sizes.word); anything may lie past a text's length
    lengths: Tensor  # (B, K), at least 1
    links: Tensor | None = None  # (B, K, L, L) dependency matrix, if read and if stored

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
        """Settings in which this backbone departs from the dataset's recipe."""
        return {}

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
