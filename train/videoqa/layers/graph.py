"""The learned graphs of HGA and B2A. Nothing has a bias, so a node of zeros has no effect."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from reelcache.train.videoqa.layers.basic import normalise


class Adjacency(nn.Module):
    """H Hᵀ, unnormalised, with H = ReLU(W ReLU(W Z))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = weight_norm(nn.Linear(width, width, bias=False))
        self.second = weight_norm(nn.Linear(width, width, bias=False))

    def embed(self, nodes: Tensor) -> Tensor:
        return functional.relu(self.second(self.first(nodes).relu()))

    def forward(self, nodes_SNW: Tensor) -> Tensor:
        return gram(self.embed(nodes_SNW))


def gram(rows_SNW: Tensor) -> Tensor:
    return torch.matmul(rows_SNW, rows_SNW.mT)


class GraphLayers(nn.Module):
    """Z ← dropout(ReLU(LN(Adj Z W))), several times."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.dropout = nn.Dropout(0.3)

    def forward(self, nodes_SNW: Tensor, adjacency_SNN: Tensor) -> Tensor:
        for layer in self.layers:
            nodes_SNW = self.dropout(normalise(adjacency_SNN @ layer(nodes_SNW)).relu_())
        return nodes_SNW
