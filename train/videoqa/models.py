"""The models of one video, by name: a backbone, alone or behind MCR or IGV."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from reelcache.features.annotations import Annotations, Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.train.interface import Input, Network, Shapes, Stages
from reelcache.train.model import Family
from reelcache.train.probe.blend import PARTS, BlendableModel, blend_inputs
from reelcache.train.runs.folder import Result
from reelcache.train.scored import Scored
from reelcache.train.videoqa.answerer import Answerer
from reelcache.train.videoqa.backbone import Backbone, RawTextBackbone
from reelcache.train.videoqa.backbones.b2a import B2A
from reelcache.train.videoqa.backbones.blind import Blind
from reelcache.train.videoqa.backbones.hcrn import HCRN
from reelcache.train.videoqa.backbones.hga import HGA
from reelcache.train.videoqa.backbones.hme import HME
from reelcache.train.videoqa.inputs import (
    can_place,
    object_inputs,
    tag_inputs,
    text_inputs,
    video_inputs,
)
from reelcache.train.videoqa.methods.igv import IGV
from reelcache.train.videoqa.methods.mcr import MCR, schedule
from reelcache.train.videoqa.settings import VideoQASettings


@dataclass
class VideoQA(BlendableModel):
    method: str | None
    backbone: type[Backbone[Any, Any]]
    settings: VideoQASettings
    kind: Kind

    @property
    def _has_candidates(self) -> bool:
        return task_of(self.kind).target == "choice"

    def inputs(self, stages: Stages) -> Mapping[str, Input]:
        backbone, settings, has_text = self.backbone, self.settings, task_of(self.kind).has_text
        modules = schedule(backbone, settings, self._has_candidates) if self.method == "mcr" else []
        inputs: dict[str, Input] = {}
        has_clips = backbone.reads_video is not None
        if issubclass(backbone, RawTextBackbone):
            has_clips = self.method == "igv" or "visual" in modules
            inputs |= backbone.inputs(settings, stages, has_text, has_clips)
        elif has_text:
            reads_links = backbone.reads_links and not settings.link_all_words
            inputs |= text_inputs(stages, reads_links, needs_spans="textual" in modules)
            inputs |= tag_inputs(stages) if has_clips else {}
        if has_clips:
            inputs |= video_inputs(reads_frames=backbone.reads_video == "frames")
        inputs |= object_inputs() if "visual" in modules else {}
        return inputs | (blend_inputs(self.kind, inputs, stages) if settings.blend else {})

    def derived_settings(self, training: Sequence[Question], stages: Stages) -> dict[str, Any]:
        return self.backbone.derived_settings(self.settings, self.kind, training, stages)

    def batch_lengths(self, questions: Sequence[Question]) -> Array | None:
        return self.backbone.batch_lengths(questions) if task_of(self.kind).has_text else None

    def build_alone(self, shapes: Shapes, stages: Stages) -> Answerer:
        if self.method == "mcr":
            labels = stages["objects"].info.get("labels", ()) if "objects" in shapes else ()
            return MCR(self.backbone, shapes, self.settings, labels)
        grounded = self.method == "igv" and self.backbone.reads_video
        return (IGV if grounded else Answerer)(self.backbone, shapes, self.settings)

    def warnings(self, stages: Stages) -> list[str]:
        name, found = self.backbone.__name__, []
        if self.backbone.reads_links and "text" in stages and not can_place("parses", stages):
            found.append(
                f"{name} reads no dependency parses here, and links every word with every other. "
                "For the published model, extract with --stages parses."
            )
        if self.backbone.reads_video and "tags" in stages and not can_place("tags", stages):
            found.append(
                "The tags go unused: import the text with its token_org.pkl to place them."
            )
        if self.method and not self.backbone.reads_video:
            left = "MCR trains only its textual module" if self.method == "mcr" else "IGV is idle"
            found.append(f"{name} reads no video, so {left}.")
        if self.method == "mcr" and not self._has_candidates:
            found.append("This task has no written choices, so MCR trains only its visual module.")
        return found

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> Result:
        marked = {
            f"questions_{name}": int(rows.any(1).sum())
            for name, rows in scored.outputs.items()
            if name not in ("scores", *PARTS)
        }
        return cast(Result, marked) | super().summarise(network, scored, data)


def create(
    method: str | None, backbones: Sequence[type[Any]], values: Mapping[str, Any], kind: Kind
) -> VideoQA:
    if len(backbones) != 1:
        raise UsageError("A model of one video has one backbone, as in hga, mcr+hga or igv+b2a.")
    backbone = backbones[0]
    defaults = backbone.defaults(kind, method) | {"alternate": "k1" in values or "k2" in values}
    settings = backbone.settings_type.parse(defaults | dict(values), "training")
    task = task_of(kind)
    if not task.is_exclusive and (method or settings.blend or settings.loss != "cross_entropy"):
        raise UsageError(
            f"This dataset holds {task.description}. MCR, IGV, blend=true and the hinge losses "
            "need one right answer: train probe, lm or a backbone without them."
        )
    return VideoQA(method, backbone, settings, kind)


FAMILY = Family(
    methods=("mcr", "igv"),
    backbones={"hga": HGA, "b2a": B2A, "hcrn": HCRN, "hme": HME, "blind": Blind},
    backbone_type=Backbone,
    create=create,
)
