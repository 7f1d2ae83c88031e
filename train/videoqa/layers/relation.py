"""HCRN's conditional relation unit, for all subset sizes at once.

Axes: N items, G groups that draw their subsets apart, Z subset sizes, T subsets of a size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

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
