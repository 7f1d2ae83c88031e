"""BLOCK fusion (Ben-younes et al., AAAI 2019): a block-diagonal, low-rank bilinear map."""

import torch
from torch import Tensor, nn
from torch.nn import functional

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
