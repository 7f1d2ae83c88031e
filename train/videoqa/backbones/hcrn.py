"""Hierarchical conditional relation networks (Le et al., CVPR 2020).

Axes: N items, G groups that draw their subsets apart, Z subset sizes, T subsets of a size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.layers.basic import Head, initialise_as_xavier, project_frames
from reelcache.train.videoqa.layers.recurrent import Recurrent, RecurrentText
from reelcache.train.videoqa.settings import VideoQASettings

_DRAWS_PER_SUBSET = 8  # all 16 subsets of 15 among 16 turn up in 128 draws 99.6% of the time


class RelationUnit(nn.Module):
    """For each size k from N - 1 down to 2, the mean of ELU(L_k[subset mean; condition]).

    One or two items have no such size, and form a single subset instead.
    """

    sizes: Tensor
    fixed_members: Tensor
    fixed_shares: Tensor

    def __init__(
        self, items: int, width: int, subsets: int, groups: int = 1, gated: bool = False
    ) -> None:
        super().__init__()
        sizes = list(range(items - 1, 1, -1)) or [items]
        self.items, self.outputs = items, len(sizes)
        self.subsets, self.groups = subsets, groups
        bound = (2 * width) ** -0.5
        shape = (2 if gated else 1, len(sizes))  # values, then gates
        self.weight = nn.Parameter(torch.empty(*shape, 2 * width, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(*shape, 1, width).uniform_(-bound, bound))
        self.register_buffer("sizes", torch.tensor(sizes), persistent=False)
        # Scoring always uses one draw, which is saved with the weights.
        members, shares = self.draw()
        self.register_buffer("fixed_members", members)
        self.register_buffer("fixed_shares", shares)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Distinct subsets as averaging weights (Z, G, T, N), and each one's share (Z, G, T).

        Where a size has fewer than T subsets, the repeats that fill its rows have no share.
        """
        draws = self.subsets * _DRAWS_PER_SUBSET
        noise = torch.rand(self.outputs, self.groups, draws, self.items, device=self.sizes.device)
        sizes = self.sizes[:, None, None, None]
        members = (noise.argsort(-1) < sizes).float()
        repeated = (members @ members.mT == sizes).tril(-1).any(-1)  # all of an earlier draw
        kept = repeated.int().argsort(dim=-1, stable=True)[..., : self.subsets]
        counts = (~repeated).gather(-1, kept)
        members = members.take_along_dim(kept[..., None], 2)
        return members / sizes, counts / counts.sum(-1, keepdim=True)

    def forward(self, items: Tensor, condition: Tensor) -> Tensor:
        """(Z, G, ..., W) from items (N, G, ..., W) and a condition (1, G, ..., W).

        The two broadcast against each other, and each is projected before it is repeated.
        """
        members, shares = self.draw() if self.training else (self.fixed_members, self.fixed_shares)
        sizes, width = self.outputs, items.shape[-1]
        means = torch.einsum("zgtn,ng...->zgt...", members, items)
        conditions = condition.reshape(1, -1, width).expand(sizes, -1, -1)
        terms = []
        for weight, bias in zip(self.weight, self.bias, strict=True):
            for_items, for_condition = weight.chunk(2, 1)
            related = torch.bmm(means.reshape(sizes, -1, width), for_items).view(means.shape)
            offset = torch.baddbmm(bias, conditions, for_condition)
            terms.append(related + offset.view(sizes, *condition.shape[1:]).unsqueeze(2))
        outputs = functional.elu(terms[0], inplace=True)
        if len(terms) == 2:
            outputs = outputs * terms[1].sigmoid_()
        if self.subsets == 1:
            return outputs.squeeze(2)
        return torch.einsum("zgt,zgt...->zg...", shares, outputs)


class Relations(NamedTuple):
    """What needs no text. Shapes are as `RelationUnit` takes them."""

    frames: Tensor  # (items, C, B, 1, W): each clip's frames, related under its motion
    motion: Tensor  # (1, 1, B, 1, W): the whole video's


class HCRN(Backbone[Relations, Encoding]):
    """Each candidate conditions the hierarchy or, with `reads_question`, only the question."""

    reads_video = "frames"
    capturable = True

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__(sizes, settings)
        width, subsets = settings.width, settings.subsets
        self.reads_question = settings.structure.question_conditions
        self.project_frames = nn.Linear(sizes.appearance, width)
        self.project_motion = nn.Linear(sizes.motion, width)
        self.project_text = nn.Linear(width, width)
        self.sequence = Recurrent("lstm", sizes.motion, width)
        self.project_sequence = nn.Linear(width, width)
        self.clip_motion = RelationUnit(sizes.frames, width, subsets, sizes.clips)
        self.clip_text = RelationUnit(self.clip_motion.outputs, width, subsets, sizes.clips, True)
        self.video_motion = RelationUnit(sizes.clips, width, subsets)
        self.video_text = RelationUnit(self.video_motion.outputs, width, subsets, gated=True)
        self.pool = _Pool(width)
        if settings.structure.gru_encoders:
            self.text = RecurrentText("gru", sizes.word, width, dropout_in=0.3, dropout_out=0.2)
        else:
            self.text = RecurrentText(
                "lstm",
                sizes.word,
                width,
                dropout_in=0.15,
                dropout_out=0.18,
                both_ways=True,
                squash=True,
            )
        texts = 2 if self.reads_question else 1
        self.parts = nn.ModuleList(nn.Linear(width, width) for _ in range(texts))
        self.head = Head(2 * texts * width, settings)
        if not settings.structure.gru_encoders:
            initialise_as_xavier(self)
            for unit in (self.clip_motion, self.clip_text, self.video_motion, self.video_text):
                bound = (6 / sum(unit.weight.shape[2:])) ** 0.5  # Xavier's, for each size's map
                nn.init.uniform_(unit.weight, -bound, bound)

    def encode_video(self, clips: ClipFeatures) -> Relations:
        frames_FCBW = project_frames(self.project_frames, clips.appearance).permute(2, 1, 0, 3)
        motion_CBW = self.project_motion(clips.motion).transpose(0, 1)
        related = self.clip_motion(frames_FCBW[..., None, :], motion_CBW[None, :, :, None])
        whole_BW = self.project_sequence(self.sequence(clips.motion)[:, -1])
        return Relations(related, whole_BW[None, None, :, None])

    def encode_text(self, words: Words) -> Encoding:
        encoding: Encoding = self.text(words)
        return encoding

    def fuse(self, video: Relations, text: Encoding) -> Tensor:
        pooled_BKW: Tensor = self.pool(self._hierarchy(video, text.final), text.final)
        return pooled_BKW

    def score(
        self, video: Relations, candidates: Encoding, question: Encoding, valid: Tensor
    ) -> Tensor:
        if self.reads_question:
            texts_BKW = torch.cat([question.final, candidates.final], 1)
            pooled_BKW = self.pool(self._hierarchy(video, question.final), texts_BKW)
            asked, answered = self.parts[0](pooled_BKW[:, :1]), self.parts[1](pooled_BKW[:, 1:])
            parts = [question.final, asked, candidates.final, answered]
        else:
            parts = [self.fuse(video, candidates), self.parts[0](candidates.final)]
        scores_BK: Tensor = self.head(parts, valid)
        return scores_BK

    def _hierarchy(self, video: Relations, texts_BKW: Tensor) -> Tensor:
        """(V, B, K, W): 12 (C - 4) vectors for each text, at 16 frames a clip."""
        text = self.project_text(texts_BKW)[None, None]
        clips = self.clip_text(video.frames, text)
        # The clips become the items, each a stack of its relations, under one draw of subsets.
        related = self.video_motion(clips.transpose(0, 1)[:, None], video.motion[None])
        vectors: Tensor = self.video_text(related, text[None]).flatten(0, 2)
        return vectors


class _Pool(nn.Module):
    """Weighs the vectors v by softmax of L ELU(L[Wv; Wq ⊙ Wv])."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.15)
        self.vector = nn.Linear(width, width, bias=False)
        self.query = nn.Linear(width, width, bias=False)
        self.hidden = nn.Linear(2 * width, width)
        self.out = nn.Linear(width, 1, bias=False)

    def forward(self, vectors_VBKW: Tensor, texts_BKW: Tensor) -> Tensor:
        """The vectors may have K = 1, to be shared by the texts."""
        vectors_VBKW = self.dropout(vectors_VBKW)
        keys_VBKW = self.vector(vectors_VBKW)
        alone_WW, joint_WW = self.hidden.weight.chunk(2, 1)
        hidden_VBKW = functional.linear(keys_VBKW * self.query(texts_BKW), joint_WW)
        hidden_VBKW = hidden_VBKW + functional.linear(keys_VBKW, alone_WW, self.hidden.bias)
        shares_VBK1: Tensor = self.out(functional.elu(hidden_VBKW)).softmax(0)
        return torch.sum(shares_VBK1 * vectors_VBKW, 0)
