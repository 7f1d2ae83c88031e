"""A backbone with its word vectors, as the training loop sees it. MCR and IGV extend this."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Shapes, Standardise
from reelcache.train.probe.blend import BlendableNetwork
from reelcache.train.videoqa.backbone import (
    Backbone,
    ClipFeatures,
    Encoding,
    RawTextBackbone,
    Sizes,
    Words,
)
from reelcache.train.videoqa.inputs import PER_TEXT, UNKNOWN_TAG
from reelcache.train.videoqa.layers.basic import Classifier, project_frames
from reelcache.train.videoqa.layers.padding import on_real
from reelcache.train.videoqa.settings import VideoQASettings


class WordEmbedding(nn.Module):
    """Projected BERT features or tuned GloVe vectors, plus the vector of the object a tag names."""

    def __init__(self, shapes: Shapes, settings: VideoQASettings) -> None:
        super().__init__()
        (stored,) = shapes["text"]
        glove = "tokens" in shapes
        self.width = stored if glove else settings.word_width
        self.project = None if glove else nn.Linear(stored, self.width)
        tuned = settings.trainable_words if glove else 0
        self.tuning = WordTuning(tuned, self.width) if tuned else None
        tag = shapes.get("tags")  # empty if no video has any
        self.project_tags = nn.Linear(tag[0], self.width, bias=False) if tag else None

    def forward(self, batch: Batch) -> Words:
        lengths_BK = batch["text.lengths"].clamp(min=1)
        vectors_BKLW = batch["text"]
        if (project := self.project) is not None:
            real_BKL = Words(vectors_BKLW, lengths_BK).mask
            vectors_BKLW = on_real(lambda rows, _: project(rows), vectors_BKLW, real_BKL)
        if self.tuning is not None:
            vectors_BKLW = vectors_BKLW + self.tuning(batch["tokens"])
        if self.project_tags is not None:
            tags_BTW = functional.pad(self.project_tags(batch["tags"]), (0, 0, 1, 0))
            index_BR1 = batch["mentions"].clamp(min=0).flatten(1)[..., None]
            vectors_BKLW = vectors_BKLW + tags_BTW.take_along_dim(index_BR1, 1).view_as(
                vectors_BKLW
            )
        links = dependency_links(batch["heads"]) if "heads" in batch else None
        return Words(vectors_BKLW, lengths_BK, links)


class Prompt(nn.Module):
    """One learned word, as the question of a task that has none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.vector = width, nn.Parameter(torch.randn(width))

    def forward(self, batch: Batch) -> Words:
        lengths_B1 = torch.ones_like(batch["valid"][:, :1], dtype=torch.int64)
        return Words(self.vector.expand(len(lengths_B1), 1, 1, -1), lengths_B1)


class WordTuning(nn.Module):
    """A learned change to each common word's vector, which trains as a GloVe table would."""

    vocabulary: Tensor  # sorted token ids

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.changes = nn.Parameter(torch.zeros(words, width))
        self.register_buffer("vocabulary", torch.full((words,), torch.iinfo(torch.int64).max))
        self._found: list[Tensor] = []

    def observe(self, batch: Batch) -> None:
        real_BKL = Words(batch["text"], batch["text.lengths"]).mask & batch["valid"][..., None]
        self._found.append(batch["tokens"][real_BKL].int())

    def settle(self) -> None:
        """Choose the commonest of the words that were observed."""
        tokens, counts = torch.cat(self._found).unique(return_counts=True)
        self._found = []
        commonest = counts.argsort(descending=True, stable=True)[: len(self.vocabulary)]
        self.vocabulary[: len(commonest)] = tokens[commonest].sort().values

    def forward(self, tokens: Tensor) -> Tensor:
        rows = torch.searchsorted(self.vocabulary, tokens).clamp(max=len(self.vocabulary) - 1)
        known = self.vocabulary[rows] == tokens
        return functional.embedding(rows, self.changes) * known[..., None]


def dependency_links(heads_BKL2: Tensor) -> Tensor:
    """Each token with itself, with the rest of its word, and with its word's head, both ways."""
    word, head = heads_BKL2[..., :1], heads_BKL2[..., 1:]
    linked = ((word == word.mT) | (head == word.mT)) & (word > 0) & (word.mT > 0)
    itself = torch.eye(word.shape[2], dtype=torch.bool, device=word.device)
    return (linked | linked.mT | itself).float()


def question_alone(candidates: Words, batch: Batch) -> Words:
    """The mean, over the candidates, of the tokens up to the question's end.

    Where imported features do not say, that end is the shortest text's last token.
    """
    ends_BK = batch["spans"][:, :, 0, 1] if "spans" in batch else candidates.lengths - 1
    shares_BK = batch["valid"] / batch["valid"].sum(1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return torch.einsum("bk,bklw->blw", shares_BK, values)[:, None]

    links = None if candidates.links is None else mean(candidates.links)
    return Words(mean(candidates.vectors), ends_BK.amin(1, keepdim=True).clamp(min=1), links)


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


class Answerer(BlendableNetwork):
    """With "classes" among the shapes there are no candidates, and a head scores the classes."""

    def __init__(
        self, backbone: type[Backbone[Any, Any]], shapes: Shapes, settings: VideoQASettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.embedding: WordEmbedding | Prompt | None = None
        if "text" in shapes:
            self.embedding = WordEmbedding(shapes, settings)
        elif not issubclass(backbone, RawTextBackbone):
            self.embedding = Prompt(settings.word_width)
        self.sizes = _sizes(shapes, self.embedding.width if self.embedding else 0)
        self.backbone, self.widths = _build(backbone, self.sizes, settings)
        self.capturable = backbone.capturable
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = min(layer.p * settings.dropout_scale, 0.99)
        names = ("appearance", "motion") if settings.standardise and self.sizes.clips else ()
        self.standardise = nn.ModuleDict({name: Standardise([name], shapes) for name in names})
        self.classifier = None
        if "classes" in shapes:
            self.classifier = Classifier(self.widths.fused, shapes["classes"][0], settings)

    def prepare(self, batches: Iterable[Batch]) -> None:
        learners = [m for m in self.modules() if isinstance(m, Standardise | WordTuning)]
        for batch in batches if learners else ():
            for learner in learners:
                learner.observe(self._by_candidate(batch))
        for learner in learners:
            learner.settle()

    def forward(self, batch: Batch) -> Tensor:
        return self.score_clips(self.clips(batch), self.texts(batch), batch["valid"])

    def losses(self, batch: Batch, phase: Any) -> dict[str, Tensor]:
        video = self.backbone.encode_video(self.clips(batch))
        return self.main_pass(video, self.texts(batch), batch)[1]

    def main_pass(self, video: Any, texts: Texts, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores that are trained to answer, and their losses."""
        own: dict[str, Tensor] = {}
        if self.classifier is not None:
            scores_BK = self.score(video, texts, batch["valid"])
        else:
            question = texts.question if self.backbone.reads_question else texts.candidates
            scores_BK, own = self.backbone.score_with_losses(
                video, texts.candidates, question, batch
            )
        return scores_BK, {"answer": self.answer_loss(scores_BK, batch), **own}

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Beside the scores, marks for the questions that a result must count."""
        marks = {}
        if "mentions" in batch:
            marks["with_unknown_tags"] = (batch["mentions"] == UNKNOWN_TAG).flatten(1).any(1)
        if isinstance(self.backbone, RawTextBackbone):
            marks |= self.backbone.marks(batch)
        by_candidate = {
            name: rows[:, None] * batch["valid"].float() for name, rows in marks.items()
        }
        return super().outputs(batch) | by_candidate

    def clips(self, batch: Batch) -> ClipFeatures:
        if self.sizes.clips:
            return self.standardised(ClipFeatures(batch["appearance"], batch["motion"], batch))
        nothing = torch.zeros(len(batch["valid"]), 0, 0, device=batch["valid"].device)
        return ClipFeatures(nothing[..., None], nothing, batch)

    def standardised(self, clips: ClipFeatures) -> ClipFeatures:
        if not self.standardise:
            return clips
        appearance, motion = self.standardise.values()
        frames = project_frames(lambda rows: appearance({"appearance": rows}), clips.appearance)
        return ClipFeatures(frames, motion({"motion": clips.motion}), clips.others)

    def texts(self, batch: Batch, with_question: bool = False) -> Texts:
        embed: Any = self.embedding or self.backbone.words
        words = embed(self._by_candidate(batch))
        candidates = self.backbone.encode_text(words)
        if self.classifier or not (with_question or self.backbone.reads_question):
            return Texts(words, candidates, candidates)
        return Texts(words, candidates, self.backbone.encode_text(question_alone(words, batch)))

    def _by_candidate(self, batch: Batch) -> Batch:
        """A question without candidates, as one with a single one."""
        if self.classifier is None:
            return batch
        texts = {n: rows[:, None] for n, rows in batch.items() if n.partition(".")[0] in PER_TEXT}
        return {**batch, **texts, "valid": batch["valid"][:, :1]}

    def score(self, video: Any, texts: Texts, valid_BK: Tensor) -> Tensor:
        if self.classifier is not None:
            scores_BK: Tensor = self.classifier(self.backbone.fuse(video, texts.question)[:, 0])
            return scores_BK
        question = texts.question if self.backbone.reads_question else texts.candidates
        return self.backbone.score(video, texts.candidates, question, valid_BK)

    def score_clips(self, clips: ClipFeatures, texts: Texts, valid_BK: Tensor) -> Tensor:
        return self.score(self.backbone.encode_video(clips), texts, valid_BK)

    def answer_loss(self, scores_BK: Tensor, batch: Batch) -> Tensor:
        if self.settings.loss == "cross_entropy":
            return self.task.loss(scores_BK, batch["valid"], batch["answer"]).mean()
        sums_B, counts_B = hinges(scores_BK, batch["valid"], batch["answer"])
        if self.settings.loss == "summed_hinge":
            return sums_B.sum()
        return (sums_B / counts_B.clamp(min=1)).mean()


def _sizes(shapes: Shapes, word: int) -> Sizes:
    if "appearance" not in shapes:
        return Sizes(word, shapes=shapes)
    appearance, motion = shapes["appearance"], shapes["motion"]
    if len(appearance) != 3 or len(motion) != 2 or appearance[0] != motion[0]:
        raise UsageError(
            "This model needs appearance as (clips, frames, width) and motion as (clips, width), "
            f"for the same clips, but they are {appearance} and {motion}. Extract both with one "
            "number of clips."
        )
    return Sizes(word, *appearance, motion[1], shapes)


def _build(
    kind: type[Backbone[Any, Any]], sizes: Sizes, settings: VideoQASettings
) -> tuple[Backbone[Any, Any], Widths]:
    """A trial pass finds the backbone's widths, and a user's mistakes before any training."""
    clips = ClipFeatures(
        torch.zeros(2, sizes.clips, sizes.frames, sizes.appearance),
        torch.zeros(2, sizes.clips, sizes.motion),
    )
    try:
        backbone = kind(sizes, settings).eval()
        width = backbone.word_width if isinstance(backbone, RawTextBackbone) else sizes.word
        words = Words(torch.zeros(2, 3, 4, width), torch.full((2, 3), 4))
        question = Words(words.vectors[:, :1], words.lengths[:, :1])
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
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{kind.__name__} failed on a trial batch: {type(error).__name__}: {error}"
        ) from error
    for name, (found, expected, axes) in returned.items():
        if found != expected:
            raise UsageError(f"In {kind.__name__}, {name} must have the shape {axes}.")
    return backbone.train(), Widths(text.states.shape[-1], text.final.shape[-1], fused.shape[-1])


def hinges(scores_BK: Tensor, valid_BK: Tensor, answer_B: Tensor) -> tuple[Tensor, Tensor]:
    """max(0, 1 + wrong - right), summed over the wrong candidates, and their number."""
    wrong_BK = valid_BK.scatter(1, answer_B[:, None], False)
    margins_BK = 1 + scores_BK.float() - scores_BK.gather(1, answer_B[:, None])
    return margins_BK.relu().where(wrong_BK, 0).sum(1), wrong_BK.sum(1)
