"""From stored token features to the word vectors that a backbone reads, once a step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.interface import Batch, Shapes
from reelcache.train.videoqa.backbone import Words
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
        lengths_B1 = torch.ones_like(batch["answer"])[:, None]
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
