"""A small transformer over frozen frame and audio tokens, conditioned on the question.

It stands where the paper has MERLOT and UNITER (without audio) and MERLOT Reserve (with it).
Those are large and fully fine-tuned, and this is not expected to match them.
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.train.interface import Batch, Input, Shapes
from reelcache.train.pacs.scorers import (
    Scorer,
    Setup,
    Standardise,
    first_present,
    object_vector,
    padding_mask,
    question_vector,
)

_HEADS = 4
_LAYERS = 2


class TokenTransformer(Scorer):
    capturable = True
    defaults: ClassVar[Mapping[str, object]] = {"lr": 3e-4}

    @classmethod
    def inputs(cls, setup: Setup) -> dict[str, Input]:
        stages = setup.stages
        frames = first_present(stages, "clip_frames", "appearance", "motion")
        windows = first_present(stages, "audio.windows", "audio")
        inputs = {
            "question": question_vector("text", stages),
            "image": object_vector(first_present(stages, "clip_image", "image")),
            "video": Input((frames,), convert=_clip_tokens),
            "audio": object_vector(windows)
            if windows == "audio"
            else Input((windows,), ragged=True),
        }
        return {name: inputs[name] for name in setup.modalities}

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__(setup, shapes)
        width, dropout = setup.settings.width, setup.settings.dropout
        if width % _HEADS:
            raise UsageError(f"token-transformer's width must be a multiple of {_HEADS}.")
        self.classes = setup.classes
        # Each projection's bias marks its modality.
        self.embed = nn.ModuleDict(
            {
                name: nn.Sequential(Standardise([name], shapes), nn.Linear(shape[-1], width))
                for name, shape in shapes.items()
            }
        )
        self.start_H = nn.Parameter(0.02 * torch.randn(width))
        if "video" in shapes:
            self.positions_CH = nn.Parameter(0.02 * torch.randn(shapes["video"][0], width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, _HEADS, 2 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, setup.classes or 1)

    def forward(self, batch: Batch) -> Tensor:
        count, objects = len(batch["media"]), 1 if self.classes else 2
        embedded = {name: embed(batch) for name, embed in self.embed.items()}
        question_B1H = embedded.pop("question")[:, None] if "question" in embedded else None
        start_B2H = self.start_H.expand(count, 2, -1)
        embedded = {"start": start_B2H + (0 if question_B1H is None else question_B1H), **embedded}
        tokens, padding = [], []
        for name, values in embedded.items():
            tokens_B2LH = values if values.ndim == 4 else values[:, :, None]
            tokens.append(tokens_B2LH + self.positions_CH if name == "video" else tokens_B2LH)
            whole_B2 = torch.full_like(batch["media"], tokens_B2LH.shape[2])
            padding.append(padding_mask(tokens_B2LH, batch.get(f"{name}.lengths", whole_B2)))
        # Each object is a sequence of its own, so swapping them swaps the scores.
        tokens_NLH = torch.cat(tokens, 2)[:, :objects].flatten(0, 1)
        padding_NL = torch.cat(padding, 2)[:, :objects].flatten(0, 1)
        for layer in self.layers:
            tokens_NLH = layer(tokens_NLH, src_key_padding_mask=padding_NL)
        state_B2H = self.norm(tokens_NLH[:, 0]).unflatten(0, (count, objects))
        if question_B1H is not None:  # as in late fusion, a product lets the two interact at once
            state_B2H = state_B2H * question_B1H
        scores_BK: Tensor = self.out(state_B2H).flatten(1)
        return scores_BK


def _clip_tokens(_: object, row: Array) -> Array:
    """One token a clip: the mean of its frames."""
    clips = len(row) if row.ndim > 1 else 1
    tokens_CD: Array = row.reshape(clips, -1, row.shape[-1]).mean(1, dtype=np.float32)
    return tokens_CD
