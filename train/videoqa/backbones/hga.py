"""Heterogeneous graph alignment (Jiang and Han, AAAI 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.layers.basic import DroppedWeight, masked_softmax, normalise
from reelcache.train.videoqa.layers.graph import Adjacency, GraphLayers
from reelcache.train.videoqa.layers.padding import Groups
from reelcache.train.videoqa.layers.recurrent import Recurrent, RecurrentText
from reelcache.train.videoqa.settings import VideoQASettings


def signed_root(values: Tensor) -> Tensor:
    """sign(x) √|x|. Its slope levels off below a tenth of the last axis's mean size.

    In bfloat16 sums cancel to exactly 0, where the true slope would drown every other gradient.
    """
    sizes = values.detach().abs()
    gentle = values * (values.abs() + 0.1 * sizes.mean(-1, keepdim=True) + 1e-6).rsqrt()
    return values.detach() * (sizes + 1e-12).rsqrt() + (gentle - gentle.detach())


class _Side(nn.Module):
    """One input's maps: to all chunks, then from each chunk to its rank × width factors."""

    def __init__(self, width_in: int, settings: VideoQASettings, dropout: float) -> None:
        super().__init__()
        chunks, width = settings.block_chunks, settings.block_width
        factors, bound = settings.block_rank * width, width**-0.5
        self.project = nn.Linear(width_in, chunks * width)
        self.dropout = nn.Dropout(dropout)
        self.weight = nn.Parameter(torch.empty(chunks, width, factors).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(chunks, 1, factors).uniform_(-bound, bound))

    def forward(self, rows_BKW: Tensor) -> Tensor:
        """The factors (chunks, B, K, rank, chunk width)."""
        chunks, width, _ = self.weight.shape
        projected = self.dropout(self.project(rows_BKW)).view(-1, chunks, width).transpose(0, 1)
        factors = torch.baddbmm(self.bias, projected, self.weight)
        return factors.view(chunks, *rows_BKW.shape[:2], -1, width)


class Block(nn.Module):
    def __init__(self, settings: VideoQASettings, width_out: int, dropout: float = 0) -> None:
        super().__init__()
        self.left = _Side(settings.width, settings, dropout)
        self.right = _Side(settings.width, settings, dropout)
        joined = settings.block_chunks * settings.block_width
        self.out = nn.Linear(joined, width_out, bias=width_out > 1)

    def forward(self, left_BKW: Tensor, right_BKW: Tensor) -> Tensor:
        """`right` may have K = 1, to be shared by the candidates."""
        roots = signed_root((self.left(left_BKW) * self.right(right_BKW)).sum(3).float())
        fused: Tensor = self.out(functional.normalize(roots, dim=-1).movedim(0, 2).flatten(2))
        return fused


class HGA(Backbone[Tensor, Encoding]):
    capturable = True

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__(sizes, settings)
        width, structure = settings.width, settings.structure
        self.project = nn.Linear(sizes.appearance + sizes.motion, width)
        self.dropout = nn.Dropout(0.3)
        self.video = Recurrent("gru", width, width)
        self.text = RecurrentText("gru", sizes.word, width, dropout_in=0.3)
        self.input_norm = normalise if structure.input_norm else nn.Identity()
        self.attention = nn.ModuleList(DroppedWeight(width, settings) for _ in range(6))
        self.adjacency = Adjacency(width)
        self.graph = GraphLayers(width, structure.graph_layers)
        self.inner = Block(settings, width, dropout=0.3)
        self.outer = Block(settings, 1)

    def encode_video(self, clips: ClipFeatures) -> Tensor:
        states_BCW: Tensor = self.video(self.dropout(self.project(clips.joined()).relu()))
        return states_BCW

    def encode_text(self, words: Words) -> Encoding:
        encoding: Encoding = self.text(words)
        return encoding

    def fuse(self, video: Tensor, text: Encoding) -> Tensor:
        """The fused final states, then the sum of the graph's nodes."""
        final_BKW = self.inner(text.final, video[:, -1:])
        return torch.cat([final_BKW, self._node_sum(self.input_norm(video), text)], -1)

    def score(
        self, video: Tensor, candidates: Encoding, question: Encoding, valid: Tensor
    ) -> Tensor:
        scores_BK1: Tensor = self.outer(*self.fuse(video, candidates).chunk(2, -1))
        return scores_BK1[..., 0]

    def _node_sum(self, clips_BCW: Tensor, text: Encoding) -> Tensor:
        # Co-attention's six matrices pair up into three, and two of those act on the video alone.
        text_key, clip_key, clip_value, clip_out, text_value, text_out = (
            draw() for draw in self.attention
        )
        keys_BCW = clips_BCW @ (clip_key @ text_key.T * clips_BCW.shape[-1] ** -0.5)
        values_BCW = clips_BCW @ (clip_value @ clip_out)
        from_text_WW = text_value @ text_out

        groups = Groups(text.lengths, text.states.shape[2])
        per_clip = groups.videos(torch.cat([clips_BCW, keys_BCW, values_BCW], -1))
        sums = []
        with parametrize.cached():
            for tokens_SLW, mask_SL1, stacked in zip(
                groups.tokens(text.states), groups.masks, per_clip, strict=True
            ):
                clips_SCW, keys_SCW, values_SCW = stacked.chunk(3, -1)
                tokens_SLW = self.input_norm(tokens_SLW)
                match_SLC = tokens_SLW @ keys_SCW.mT
                seen_SLW = (match_SLC.softmax(-1) * mask_SL1) @ values_SCW  # padding stays zero
                read_SCW = masked_softmax(match_SLC, mask_SL1, 1).mT @ tokens_SLW @ from_text_WW
                nodes_SNW = normalise(torch.cat([tokens_SLW + seen_SLW, clips_SCW + read_SCW], 1))
                sums.append(self.graph(nodes_SNW, self.adjacency(nodes_SNW)).sum(1))
        return groups.join(sums)
