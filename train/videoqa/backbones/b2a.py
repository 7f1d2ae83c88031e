"""Bridge to Answer (Park et al., CVPR 2021), as the Causal-VidQA authors rebuilt it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Stages
from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.inputs import can_place
from reelcache.train.videoqa.layers.basic import (
    DroppedWeight,
    Head,
    masked_softmax,
    normalise,
    project_frames,
)
from reelcache.train.videoqa.layers.graph import Adjacency, GraphLayers, gram
from reelcache.train.videoqa.layers.padding import Groups
from reelcache.train.videoqa.layers.recurrent import Recurrent, RecurrentText
from reelcache.train.videoqa.settings import VideoQASettings


class Graph(NamedTuple):
    nodes: Tensor  # (S, N, W)
    adjacency: Tensor  # (S, N, N)


Streams: TypeAlias = tuple[Graph, Graph]  # appearance, motion


@dataclass(frozen=True)
class TextGraphs(Encoding):
    groups: Groups
    graphs: list[Graph]  # one a group


class B2A(Backbone[Streams, TextGraphs]):
    reads_video = "frames"
    reads_links = True
    reads_question = True
    capturable = True

    @classmethod
    def derived_settings(
        cls, settings: VideoQASettings, kind: Kind, training: Sequence[Question], stages: Stages
    ) -> dict[str, Any]:
        if "text" in stages and not (settings.link_all_words or can_place("parses", stages)):
            raise UsageError(
                "b2a links words by their dependency parses, which this dataset lacks. Add them by "
                "running its `reelcache extract` again with --stages text,parses, or link every "
                "word with every other, unlike the paper, by --set link_all_words=true."
            )
        return super().derived_settings(settings, kind, training, stages)

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__(sizes, settings)
        width = settings.width
        self.project = nn.Linear(sizes.appearance, width)
        # The streams share their projection, as published, wherever their widths allow.
        same = sizes.motion == sizes.appearance
        self.project_motion = None if same else nn.Linear(sizes.motion, width)
        self.dropout = nn.Dropout(0.3)
        self.video = Recurrent("gru", width, width)
        self.text = RecurrentText("gru", sizes.word, width, dropout_in=0.3, both_ways=True)
        self.attention = nn.ModuleList(DroppedWeight(width, settings) for _ in range(5))
        self.adjacency = Adjacency(width)
        self.video_graph = GraphLayers(width, layers=2)
        self.text_graph = GraphLayers(width, layers=2)
        self.parts = nn.ModuleList(nn.Linear(factor * width, width) for factor in (2, 1, 2, 1))
        self.head = Head(4 * width, settings)

    def encode_video(self, clips: ClipFeatures) -> Streams:
        frames_BNW = project_frames(self.project, clips.appearance).flatten(1, 2)
        motion_BCW = (self.project_motion or self.project)(clips.motion)
        return self._video_graph(frames_BNW), self._video_graph(motion_BCW)

    def _video_graph(self, projected_BNW: Tensor) -> Graph:
        nodes_BNW = normalise(self.video(self.dropout(projected_BNW.relu())))
        return Graph(nodes_BNW, self.adjacency(nodes_BNW))

    def encode_text(self, words: Words) -> TextGraphs:
        packing, rows_RW, final_BKW = self.text.packed(words)
        rows_RW = normalise(rows_RW)
        states_BKLW = packing.pad(rows_RW)
        groups = Groups(words.lengths, states_BKLW.shape[2])
        matrices = [
            gram(part) for part in groups.tokens(packing.pad(self.adjacency.embed(rows_RW)))
        ]
        if words.links is not None:
            links = groups.token_pairs(words.links)
            matrices = [matrix * part for matrix, part in zip(matrices, links, strict=True)]
        graphs = list(map(Graph, groups.tokens(states_BKLW), matrices))
        return TextGraphs(states_BKLW, final_BKW, words.lengths, groups, graphs)

    def fuse(self, video: Streams, text: TextGraphs) -> Tensor:
        weights = [draw() for draw in self.attention]
        appearance, motion = (map(Graph, *map(text.groups.videos, stream)) for stream in video)
        parts = zip(appearance, motion, text.graphs, text.groups.masks, strict=True)
        return text.groups.join([self._bridge(*part, weights) for part in parts])

    def _bridge(
        self, appearance: Graph, motion: Graph, text: Graph, mask_SL1: Tensor, weights: list[Tensor]
    ) -> Tensor:
        """Each stream reads the text, the text reads it back, and the other stream reads that."""
        refined, bridges = [], []
        for stream, to_video_WW, to_text_WW in zip(
            (appearance, motion), weights[:2], weights[2:4], strict=True
        ):
            nodes_SNW = _attend(stream.nodes, text.nodes, to_video_WW, mask_SL1)
            nodes_SNW = self.video_graph(nodes_SNW, stream.adjacency)
            tokens_SLW = _attend(text.nodes, nodes_SNW, to_text_WW)
            refined.append(nodes_SNW)
            bridges.append(text.nodes + self.text_graph(tokens_SLW, text.adjacency))
        crossed = zip(refined, reversed(bridges), strict=True)
        return torch.cat([_attend(*pair, weights[4], mask_SL1).mean(1) for pair in crossed], -1)

    def score(
        self, video: Streams, candidates: TextGraphs, question: TextGraphs, valid: Tensor
    ) -> Tensor:
        parts = (
            self.fuse(video, question),
            question.final,
            self.fuse(video, candidates),
            candidates.final,
        )
        projected = [layer(part) for layer, part in zip(self.parts, parts, strict=True)]
        scores_BK: Tensor = self.head(projected, valid)
        return scores_BK


def _attend(
    queries_SPW: Tensor, keys_SYW: Tensor, weight_WW: Tensor, mask_SY1: Tensor | None = None
) -> Tensor:
    """LN(P + softmax(P Yᵀ / √W) Y W), with W applied to the shorter sequence."""
    match_SPY = queries_SPW @ keys_SYW.mT * queries_SPW.shape[-1] ** -0.5
    shares = (
        match_SPY.softmax(-1) if mask_SY1 is None else masked_softmax(match_SPY, mask_SY1.mT, -1)
    )
    if keys_SYW.shape[1] < queries_SPW.shape[1]:
        return normalise(torch.baddbmm(queries_SPW, shares, keys_SYW @ weight_WW))
    return normalise(queries_SPW + shares @ keys_SYW @ weight_WW)
