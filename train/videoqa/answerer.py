"""A backbone as the training loop sees it. MCR and IGV extend this."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Network, Shapes
from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.inputs import UNKNOWN_TAG
from reelcache.train.videoqa.losses import cross_entropy, hinges
from reelcache.train.videoqa.settings import VideoQASettings
from reelcache.train.videoqa.words import WordEmbedding, question_alone


class Widths(NamedTuple):
    """Of what a backbone returns."""

    states: int
    final: int
    fused: int


class Texts(NamedTuple):
    """A batch's texts, encoded once for all of a step's passes."""

    words: Words
    candidates: Encoding
    question: Encoding  # the candidates again, where nothing reads the question alone


class Answerer(Network):
    def __init__(
        self, backbone: type[Backbone[Any, Any]], shapes: Shapes, settings: VideoQASettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = WordEmbedding(shapes, settings)
        self.sizes = _sizes(shapes, self.embedding.width)
        self.backbone, self.widths = _build(backbone, self.sizes, settings)
        self.capturable = backbone.capturable
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = min(layer.p * settings.dropout_scale, 0.99)

    def prepare(self, batches: Iterable[Batch]) -> None:
        if self.embedding.tuning is not None:
            self.embedding.tuning.choose_words(batches)

    def forward(self, batch: Batch) -> Tensor:
        return self.score_clips(self.clips(batch), self.texts(batch), batch["valid"])

    def losses(self, batch: Batch, phase: Any) -> dict[str, Tensor]:
        return {"answer": self.answer_loss(self(batch), batch)}

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        outputs = super().outputs(batch)
        if "mentions" in batch:
            outputs["unknown_tags"] = (batch["mentions"] == UNKNOWN_TAG).any(-1).float()
        return outputs

    def clips(self, batch: Batch) -> ClipFeatures:
        if self.backbone.reads_video:
            return ClipFeatures(batch["appearance"], batch["motion"])
        nothing = batch["text"].new_zeros(len(batch["text"]), 0, 0)
        return ClipFeatures(nothing[..., None], nothing)

    def texts(self, batch: Batch, with_question: bool = False) -> Texts:
        words = self.embedding(batch)
        candidates = self.backbone.encode_text(words)
        if not (with_question or self.backbone.reads_question):
            return Texts(words, candidates, candidates)
        return Texts(words, candidates, self.backbone.encode_text(question_alone(words, batch)))

    def score(self, video: Any, texts: Texts, valid_BK: Tensor) -> Tensor:
        question = texts.question if self.backbone.reads_question else texts.candidates
        return self.backbone.score(video, texts.candidates, question, valid_BK)

    def score_clips(self, clips: ClipFeatures, texts: Texts, valid_BK: Tensor) -> Tensor:
        return self.score(self.backbone.encode_video(clips), texts, valid_BK)

    def answer_loss(self, scores_BK: Tensor, batch: Batch) -> Tensor:
        if self.settings.loss == "cross_entropy":
            return cross_entropy(scores_BK, batch["valid"], batch["answer"]).mean()
        sums_B, counts_B = hinges(scores_BK, batch["valid"], batch["answer"])
        if self.settings.loss == "summed_hinge":
            return sums_B.sum()
        return (sums_B / counts_B.clamp(min=1)).mean()


def _sizes(shapes: Shapes, word: int) -> Sizes:
    if "appearance" not in shapes:
        return Sizes(word)
    appearance, motion = shapes["appearance"], shapes["motion"]
    if len(appearance) != 3 or len(motion) != 2 or appearance[0] != motion[0]:
        raise UsageError(
            "This model needs appearance as (clips, frames, width) and motion as (clips, width), "
            f"for the same clips, but they are {appearance} and {motion}. Extract both with one "
            "number of clips."
        )
    return Sizes(word, *appearance, motion[1])


def _build(
    kind: type[Backbone[Any, Any]], sizes: Sizes, settings: VideoQASettings
) -> tuple[Backbone[Any, Any], Widths]:
    """A trial pass finds the backbone's widths, and a user's mistakes before any training."""
    clips = ClipFeatures(
        torch.zeros(2, sizes.clips, sizes.frames, sizes.appearance),
        torch.zeros(2, sizes.clips, sizes.motion),
    )
    words = Words(torch.zeros(2, 3, 4, sizes.word), torch.full((2, 3), 4))
    question = Words(words.vectors[:, :1], words.lengths[:, :1])
    try:
        backbone = kind(sizes, settings).eval()
        with torch.no_grad():
            video = backbone.encode_video(clips)
            text, asked = backbone.encode_text(words), backbone.encode_text(question)
            fused = backbone.fuse(video, asked)
            valid = torch.ones(2, 3, dtype=torch.bool)
            scores = backbone.score(video, text, asked if backbone.reads_question else text, valid)
        returned = {
            "encode_text's states": (text.states.shape[:-1], (2, 3, 4), "(B, K, L, width)"),
            "encode_text's final": (text.final.shape[:-1], (2, 3), "(B, K, width)"),
            "fuse's result": (fused.shape[:-1], (2, 1), "(B, K, width)"),
            "score's result": (scores.shape, (2, 3), "(B, K)"),
        }
    except Exception as error:
        raise UsageError(
            f"{kind.__name__} failed on a trial batch: {type(error).__name__}: {error}"
        ) from error
    for name, (found, expected, axes) in returned.items():
        if found != expected:
            raise UsageError(f"In {kind.__name__}, {name} must have the shape {axes}.")
    return backbone.train(), Widths(text.states.shape[-1], text.final.shape[-1], fused.shape[-1])
