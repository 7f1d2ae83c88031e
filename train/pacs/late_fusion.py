"""Late fusion of frozen question, image, video and audio vectors."""

import torch
from torch import Tensor, nn

from reelcache.train.interface import Batch, Input, Shapes
from reelcache.train.pacs.scorers import Scorer, Setup, Standardise, object_vector, question_vector

_STAGES = {"image": "image", "video": "motion", "audio": "audio"}
_PAPER_WIDTH = 768


class LateFusion(Scorer):
    capturable = True

    @classmethod
    def inputs(cls, setup: Setup) -> dict[str, Input]:
        return {
            name: object_vector(_STAGES[name])
            if name in _STAGES
            else question_vector("text", setup.stages)
            for name in setup.modalities
        }

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__(setup, shapes)
        head = _PaperHead if setup.settings.head == "paper" else _ProductHead
        self.head = head(setup, shapes)

    def forward(self, batch: Batch) -> Tensor:
        scores_BK: Tensor = self.head(batch)
        return scores_BK


class _ProductHead(nn.Module):
    """One function scores each object, so swapping the objects swaps the scores.

    The question weighs the object's hidden units. Added to them, it would raise both scores alike.
    """

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__()
        width, dropout = setup.settings.width, setup.settings.dropout
        self.classes = setup.classes
        names = [name for name in setup.modalities if name != "question"]
        self.object = self.question = None
        if names:
            joined = Standardise(names, shapes)
            self.object = nn.Sequential(
                joined, nn.Linear(joined.width, width), nn.ReLU(), nn.Dropout(dropout)
            )
        if "question" in setup.modalities:
            question = Standardise(["question"], shapes)
            self.question = nn.Sequential(question, nn.Linear(question.width, width))
        self.out = nn.Linear(width, setup.classes or 1)

    def forward(self, batch: Batch) -> Tensor:
        if self.object is None:
            hidden_B2H = torch.ones_like(batch["media"], dtype=torch.float32)[..., None]
        else:
            hidden_B2H = self.object(batch)
        if self.question is not None:
            hidden_B2H = hidden_B2H * self.question(batch)[:, None]
        scores_B2K: Tensor = self.out(hidden_B2H)
        return scores_B2K[:, 0] if self.classes else scores_B2K.flatten(1)


class _PaperHead(nn.Module):
    """PACS's own head, which concatenates the two objects and so depends on their order.

    It trains on a random order, as PACS's does, and is scored as the mean of both.
    """

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__()
        self.classes = setup.classes
        self.norms = nn.ModuleDict({n: nn.BatchNorm1d(shapes[n][0]) for n in setup.modalities})
        self.names = [name for name in setup.modalities if name != "question"]
        object_width = sum(shapes[name][0] for name in self.names)
        self.object = self.joint = None
        if self.names:
            self.object = _block(object_width, setup.settings.dropout)
        if "question" in setup.modalities:
            joint_width = shapes["question"][0] + (_PAPER_WIDTH if self.names else 0)
            self.joint = _block(joint_width, setup.settings.dropout)
        self.out = nn.Linear(2 * _PAPER_WIDTH, setup.classes or 2)

    def forward(self, batch: Batch) -> Tensor:
        parts = []
        if self.object is not None:
            vectors = [self.norms[name](batch[name].flatten(0, 1)) for name in self.names]
            parts.append(self.object(torch.cat(vectors, -1)).unflatten(0, (-1, 2)))
        if self.joint is not None:
            question_B2D = self.norms["question"](batch["question"])[:, None].expand(-1, 2, -1)
            parts = [self.joint(torch.cat([*parts, question_B2D], -1))]
        hidden_B2H = parts[0]
        scores_BK: Tensor = self.out(hidden_B2H.flatten(1))
        if self.classes:
            return scores_BK
        swapped_BK = self.out(hidden_B2H.flip(1).flatten(1)).flip(1)
        if self.training:
            draws_B1 = torch.rand(len(scores_BK), 1, device=scores_BK.device)  # never in bfloat16
            return torch.where(draws_B1 < 0.5, scores_BK, swapped_BK)
        mean_BK: Tensor = (scores_BK + swapped_BK) / 2
        return mean_BK


def _block(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Dropout(dropout), nn.Linear(width, _PAPER_WIDTH), nn.LayerNorm(_PAPER_WIDTH), nn.ReLU()
    )
