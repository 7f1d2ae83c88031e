"""The built-in backbones for two objects: late fusion, CLIP, AudioCLIP and a token transformer.

It stands where the paper has MERLOT and UNITER (without audio) and MERLOT Reserve (with it).
Those are large and fully fine-tuned, and this is not expected to match them.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.train.interface import Batch, Input, Shapes, Standardise, padding_mask
from reelcache.train.pacs.scorers import (
    Scorer,
    Setup,
    first_present,
    object_vector,
    question_vector,
)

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


_INITIAL_SCALE = 1 / 0.07  # CLIP's temperature


class AudioClip(Scorer):
    """PACS's baseline: a learned fusion of CLIP's image tower and AudioCLIP's audio tower.

    It uses neither of AudioCLIP's other towers. Without audio it is `Clip`.
    """

    capturable = True
    defaults: ClassVar[Mapping[str, object]] = {
        "lr": 1e-4,
        "weight_decay": 1e-5,
        "batch_size": 64,
        "epochs": 40,
        "decay_after": (20, 30),
        "lr_decay": 0.1,
    }

    @classmethod
    def inputs(cls, setup: Setup) -> dict[str, Input]:
        stages, hears = setup.stages, "audio" in setup.modalities
        inputs = {"image": object_vector(first_present(stages, "clip_image", "image"))}
        if hears:
            towers = ("clap",) if setup.settings.clap else ("audioclip", "clap")
            inputs["audio"] = object_vector(first_present(stages, *towers, "audio"))
        if not setup.classes:
            inputs["question"] = question_vector(first_present(stages, "clip_text", "text"), stages)
            if not hears and "clip_image" in stages and "clip_text.projected" in stages:
                inputs["projected"] = question_vector("clip_text.projected", stages)
        return inputs

    @classmethod
    def warnings(cls, setup: Setup) -> list[str]:
        read = {name: spec.arrays[0] for name, spec in cls.inputs(setup).items()}
        warnings = []
        if others := [stage for stage in read.values() if stage in ("image", "text")]:
            warnings.append(f"Stand-in: CLIP's place is taken by {' and '.join(others)} features.")
        if "audio" in read and setup.stages[read["audio"]].identity.get("extractor") != "audioclip":
            tower = "CLAP" if read["audio"] == "clap" else "the audio stage"
            warnings.append(f"Stand-in: {tower} takes the place of AudioCLIP's audio tower.")
        return warnings

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__(setup, shapes)
        width = shapes["image"][0]
        self.fuse = nn.Linear(width + shapes["audio"][0], width) if "audio" in shapes else None
        # With the question withheld, each material's vector is learned in its place.
        sources = setup.classes or shapes["question"][0]
        self.project = nn.Linear(sources, width, bias=False)
        self.classes = setup.classes
        if "projected" in shapes:  # it learns the change to CLIP's own projection
            nn.init.zeros_(self.project.weight)
        elif self.fuse and not self.classes:  # drawn anew, as PACS draws it
            nn.init.normal_(self.project.weight, std=sources**-0.5)
        self.log_scale = nn.Parameter(torch.tensor(math.log(_INITIAL_SCALE)))

    def forward(self, batch: Batch) -> Tensor:
        objects_B2D = F.normalize(batch["image"], dim=-1)
        if self.fuse is not None:
            both_B2D = torch.cat([objects_B2D, F.normalize(batch["audio"], dim=-1)], -1)
            objects_B2D = F.normalize(self.fuse(both_B2D), dim=-1)
        if self.classes:
            cosines_BK = objects_B2D[:, 0] @ F.normalize(self.project.weight, dim=0)
        else:
            question_BD = self.project(batch["question"]) + batch.get("projected", 0)
            cosines_BK = (objects_B2D * F.normalize(question_BD, dim=-1)[:, None]).sum(-1)
        return self.log_scale.exp() * cosines_BK

    def loss(self, scores_BK: Tensor, answer_B: Tensor) -> Tensor:
        """PACS's hinge on the cosines. It would learn 18 classes poorly."""
        if self.classes:
            return super().loss(scores_BK, answer_B)
        cosines_B2 = scores_BK / self.log_scale.exp()
        lead_B = (cosines_B2[:, 1] - cosines_B2[:, 0]) * (2 * answer_B - 1)
        return F.relu(1 - lead_B).mean()


class Clip(AudioClip):
    """Only the text projection trains."""

    hears = False
    defaults: ClassVar[Mapping[str, object]] = {**AudioClip.defaults, "lr_decay": 0.2}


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
