"""BLOCK fusion (Ben-younes et al., AAAI 2019): a block-diagonal, low-rank bilinear map."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.videoqa.layers.basic import Dropout
from reelcache.train.videoqa.layers.padding import on_cpu
from reelcache.train.videoqa.settings import VideoQASettings


class _Side(nn.Module):
    """One input's maps: to all chunks, then from each chunk to its rank × width factors."""

    def __init__(self, width_in: int, settings: VideoQASettings, dropout: float) -> None:
        super().__init__()
        chunks, width = settings.block_chunks, settings.block_width
        factors, bound = settings.block_rank * width, width**-0.5
        self.project = nn.Linear(width_in, chunks * width)
        self.dropout = Dropout(dropout)
        self.weight = nn.Parameter(torch.empty(chunks, width, factors).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(chunks, 1, factors).uniform_(-bound, bound))

    def forward(self, rows_BKW: Tensor) -> Iterator[Tensor]:
        """The factors (chunks, B, K, rank, chunk width), in pieces along the first axis.

        A GPU takes all chunks in one product. A CPU takes one at a time, which stays in its cache.
        """
        chunks, width, _ = self.weight.shape
        projected = self.dropout(self.project(rows_BKW)).view(-1, chunks, width).transpose(0, 1)
        size = 1 if on_cpu(rows_BKW) else chunks
        pieces = (part.split(size) for part in (self.bias, projected, self.weight))
        for bias, inputs, weight in zip(*pieces, strict=True):
            yield torch.baddbmm(bias, inputs, weight).view(size, *rows_BKW.shape[:2], -1, width)


class Block(nn.Module):
    def __init__(self, settings: VideoQASettings, width_out: int, dropout: float = 0) -> None:
        super().__init__()
        self.left = _Side(settings.width, settings, dropout)
        self.right = _Side(settings.width, settings, dropout)
        joined = settings.block_chunks * settings.block_width
        self.out = nn.Linear(joined, width_out, bias=width_out > 1)

    def forward(self, left_BKW: Tensor, right_BKW: Tensor) -> Tensor:
        """`right` may have K = 1, to be shared by the candidates."""
        pairs = zip(self.left(left_BKW), self.right(right_BKW), strict=True)
        products = torch.cat([(left * right).sum(3) for left, right in pairs]).float()
        roots = products * (products.abs() + 1e-12).rsqrt()  # signed, with a finite slope at 0
        fused: Tensor = self.out(functional.normalize(roots, dim=-1).movedim(0, 2).flatten(2))
        return fused
