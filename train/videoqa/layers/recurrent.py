"""GRUs and LSTMs over clips, and over texts of differing lengths."""

from contextlib import nullcontext
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from reelcache.features.common.processor import has_bfloat16_units
from reelcache.train.videoqa.backbone import Encoding, Words
from reelcache.train.videoqa.layers.basic import in_float32
from reelcache.train.videoqa.layers.padding import Packing

Cell: TypeAlias = Literal["gru", "lstm"]


class Recurrent(nn.Module):
    """One layer in one direction, from a zero state."""

    def __init__(self, cell: Cell, width_in: int, width: int) -> None:
        super().__init__()
        self.rnn = nn.GRU(width_in, width) if cell == "gru" else nn.LSTM(width_in, width)

    def forward(self, steps_STD: Tensor) -> Tensor:
        count, length, _ = steps_STD.shape
        rows_RW = self.packed(steps_STD.transpose(0, 1).flatten(0, 1), [count] * length)
        return torch.unflatten(rows_RW, 0, (length, count)).transpose(0, 1)

    def packed(self, rows_RD: Tensor, steps: list[int]) -> Tensor:
        """The states of rows that are laid out as by `Packing`, so many at each step."""
        # On a GPU, autocast would take cuDNN to float16, whose gradients need a loss scale.
        # oneDNN's LSTM refuses bfloat16 on a CPU that lacks the units.
        with nullcontext() if rows_RD.is_cpu and has_bfloat16_units() else in_float32(rows_RD):
            if steps[-1] < steps[0]:
                states = self.rnn(PackedSequence(rows_RD.float(), torch.tensor(steps)))[0].data
            else:
                states = self.rnn(rows_RD.float().unflatten(0, (len(steps), -1)))[0]
        states_RW: Tensor = states.flatten(0, -2).float()
        return states_RW


class RecurrentText(nn.Module):
    """Dropout, then recurrent layers. The final vector joins every layer's last state."""

    def __init__(
        self,
        cell: Cell,
        width_in: int,
        width: int,
        *,
        dropout_in: float,
        dropout_between: float = 0,
        dropout_out: float = 0,
        layers: int = 1,
        both_ways: bool = False,
        squash: bool = False,
    ) -> None:
        super().__init__()
        ways = 2 if both_ways else 1
        self.layers = nn.ModuleList(
            Recurrent(cell, width if layer else width_in, width // ways)
            for layer in range(layers)
            for _ in range(ways)
        )
        self.ways, self.squash = ways, squash
        self.dropout_in = nn.Dropout(dropout_in)
        self.dropout_between = nn.Dropout(dropout_between)
        self.dropout_out = nn.Dropout(dropout_out)

    def forward(self, words: Words) -> Encoding:
        packing, rows_RW, final_BKW = self.packed(words)
        return Encoding(packing.pad(rows_RW), final_BKW, words.lengths)

    def packed(self, words: Words) -> tuple[Packing, Tensor, Tensor]:
        """The layout, the last layer's states in that layout, and the final vectors."""
        packing = Packing(words.lengths, words.vectors.shape[2])
        rows_RW = self.dropout_in(packing.pack(words.vectors))
        if self.squash:
            rows_RW = rows_RW.tanh()
        layers = [layer for layer in self.layers if isinstance(layer, Recurrent)]
        finals = []
        for first in range(0, len(layers), self.ways):
            inputs_RW = self.dropout_between(rows_RW) if first else rows_RW
            rows_RW = layers[first].packed(inputs_RW, packing.steps)
            finals.append(packing.last(rows_RW))
            if self.ways == 2:
                backward_RW = layers[first + 1].packed(packing.reverse(inputs_RW), packing.steps)
                finals.append(packing.last(backward_RW))
                rows_RW = torch.cat([rows_RW, packing.reverse(backward_RW)], -1)
        return packing, self.dropout_out(rows_RW), self.dropout_out(torch.cat(finals, -1))
