"""The multiple-choice models by name: a backbone, alone or behind MCR or IGV."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reelcache.features.annotations import Annotations, Kind
from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Family, Input, Model, Network, Shapes, Stages
from reelcache.train.runs.scored import Scored
from reelcache.train.videoqa.answerer import Answerer
from reelcache.train.videoqa.backbone import Backbone
from reelcache.train.videoqa.backbones.b2a import B2A
from reelcache.train.videoqa.backbones.blind import Blind
from reelcache.train.videoqa.backbones.hcrn import HCRN
from reelcache.train.videoqa.backbones.hga import HGA
from reelcache.train.videoqa.backbones.hme import HME
from reelcache.train.videoqa.inputs import can_place, object_inputs, text_inputs, video_inputs
from reelcache.train.videoqa.methods.igv import IGV
from reelcache.train.videoqa.methods.mcr import MCR, schedule
from reelcache.train.videoqa.settings import VideoQASettings, published_recipe


@dataclass
class VideoQA(Model):
    method: str | None
    backbone: type[Backbone[Any, Any]]
    settings: VideoQASettings

    def inputs(self, stages: Stages) -> Mapping[str, Input]:
        phases = schedule(self.backbone, self.settings) if self.method == "mcr" else []
        inputs = text_inputs(stages, self.backbone.reads_links, needs_spans="textual" in phases)
        if self.backbone.reads_video:
            inputs |= video_inputs(stages, reads_frames=self.backbone.reads_video == "frames")
        return inputs | (object_inputs() if "visual" in phases else {})

    def build(self, shapes: Shapes, stages: Stages) -> Network:
        if self.method == "mcr":
            labels = stages["objects"].info.get("labels", ()) if "objects" in shapes else ()
            return MCR(self.backbone, shapes, self.settings, labels)
        grounded = self.method == "igv" and self.backbone.reads_video
        return (IGV if grounded else Answerer)(self.backbone, shapes, self.settings)

    def warnings(self, stages: Stages) -> list[str]:
        name, found = self.backbone.__name__, []
        if self.backbone.reads_links and not can_place("parses", stages):
            found.append(
                f"This dataset has no dependency parses, so {name} links every word with every "
                "other. For the published model, extract with --stages parses."
            )
        if self.backbone.reads_video and "tags" in stages and not can_place("tags", stages):
            found.append(
                "The tags go unused: import the text with its token_org.pkl to place them."
            )
        if self.method and not self.backbone.reads_video:
            left = "MCR trains only its textual module" if self.method == "mcr" else "IGV is idle"
            found.append(f"{name} reads no video, so {left}.")
        return found

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> dict[str, Any]:
        if "unknown_tags" not in scored.outputs:
            return {}
        count = (scored.outputs["unknown_tags"] > 0).any(1).sum()
        return {"questions_with_unknown_tags": int(count)}


def create(
    method: str | None, backbones: Sequence[type[Any]], values: Mapping[str, Any], kind: Kind
) -> VideoQA:
    if len(backbones) != 1:
        raise UsageError("A multiple-choice model has one backbone, as in hga, mcr+hga or igv+b2a.")
    backbone = backbones[0]
    defaults = published_recipe(kind, method) | backbone.defaults(kind, method)
    settings = backbone.settings_type.parse(defaults | dict(values), "training")
    return VideoQA(method, backbone, settings)


FAMILY = Family(
    methods=("mcr", "igv"),
    backbones={"hga": HGA, "b2a": B2A, "hcrn": HCRN, "hme": HME, "blind": Blind},
    backbone_type=Backbone,
    create=create,
)
