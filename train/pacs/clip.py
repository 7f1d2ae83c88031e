"""CLIP and AudioCLIP: the cosine between a question and each object."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelcache.train.interface import Batch, Input, Shapes
from reelcache.train.pacs.scorers import (
    Scorer,
    Setup,
    first_present,
    object_vector,
    question_vector,
)

_INITIAL_SCALE = 1 / 0.07  # CLIP's temperature


class AudioClip(Scorer):
    """A learned fusion of the image and audio towers. Without audio it is `Clip`."""

    capturable = True
    defaults: ClassVar[Mapping[str, object]] = {"lr": 1e-4, "batch_size": 64, "epochs": 40}

    @classmethod
    def inputs(cls, setup: Setup) -> dict[str, Input]:
        stages, hears = setup.stages, "audio" in setup.modalities
        inputs = {"image": object_vector(first_present(stages, "clip_image", "image"))}
        if hears:
            inputs["audio"] = object_vector(first_present(stages, "clap", "audio"))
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
        if "audio" in read:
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
