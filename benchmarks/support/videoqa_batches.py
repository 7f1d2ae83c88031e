"""Generated batches for the multiple-choice models, and networks to fit them, without a store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reelcache.features.annotations import Kind
from reelcache.features.store import StageRecord
from reelcache.train.interface import Batch
from reelcache.train.registry import create_model

LABELS = [f"thing {number}" for number in range(80)]
_RAGGED_AXES = {"text": 3, "tokens": 3, "heads": 3, "mentions": 3, "tags": 2, "spans": 2}


@dataclass(frozen=True)
class Generated:
    """Sizes as in the papers. Lengths are drawn to match NExT-QA's under BERT's tokenizer."""

    questions: int = 64
    choices: int = 5
    clips: int = 8
    frames: int = 1
    appearance: int = 2048
    motion: int = 2048
    text: int = 768
    objects: int = 0
    parses: bool = False
    question_words: float = 11.8
    answer_words: float = 2.9

    def batch(self, seed: int = 0) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        rows, shape = self.questions, (self.questions, self.choices)
        ends_BK = (1 + _word_counts((rows, 1), self.question_words, 0.33)).expand(shape)
        lengths_BK = ends_BK + 2 + _word_counts(shape, self.answer_words, 0.5)  # and two [SEP]
        real_BKL1 = (torch.arange(int(lengths_BK.max())) < lengths_BK[..., None])[..., None]
        spans = torch.stack([torch.ones_like(ends_BK), ends_BK, ends_BK + 1, lengths_BK - 1], -1)
        batch = {
            "text": torch.randn(*real_BKL1.shape[:3], self.text) * real_BKL1,
            "text.lengths": lengths_BK,
            "spans": spans.view(*shape, 2, 2),
            "appearance": torch.rand(rows, self.clips, self.frames, self.appearance),
            "motion": torch.rand(rows, self.clips, self.motion),
            "answer": torch.randint(self.choices, (rows,)),
            "valid": torch.ones(shape, dtype=torch.bool),
            "media": torch.arange(rows),
        }
        if self.parses:
            words = torch.arange(1, real_BKL1.shape[2] + 1).expand(real_BKL1.shape[:3])
            heads = (torch.rand(words.shape) * words).long() + 1
            batch["heads"] = torch.stack([words, heads], -1) * real_BKL1
        return batch | (self._objects() if self.objects else {})

    def _objects(self) -> dict[str, Tensor]:
        """From one to all categories a video, each seen in about 70% of the clips."""
        shape = (self.questions, self.objects, self.clips)
        real_BN = torch.arange(self.objects) <= torch.randint(self.objects, (self.questions, 1))
        mask_BNC = (torch.rand(shape) < 0.7) & real_BN[..., None]
        mask_BNC[..., 0] = real_BN
        widths = {"objects": self.appearance, "objects.motion": self.motion, "objects.boxes": 4}
        return {
            "objects.mask": mask_BNC,
            "objects.categories": torch.randint(len(LABELS), shape[:2]).where(real_BN, -1),
            **{name: torch.rand(*shape, w) * mask_BNC[..., None] for name, w in widths.items()},
        }


def _word_counts(shape: tuple[int, ...], mean: float, spread: float) -> Tensor:
    counts = torch.empty(shape).log_normal_(-(spread**2) / 2, spread) * mean
    return counts.round().long().clamp(min=1)


def network_for(model: str, batch: Batch, kind: Kind, settings: Mapping[str, Any]) -> Any:
    shapes = {name: tuple(rows.shape[_RAGGED_AXES.get(name, 1) :]) for name, rows in batch.items()}
    stages = {"objects": StageRecord("", {}, "media", info={"labels": LABELS})}
    torch.manual_seed(0)
    return create_model(model, settings, kind).build(shapes, stages)
