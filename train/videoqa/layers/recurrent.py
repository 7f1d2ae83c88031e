"""GRUs and LSTMs over clips, and over texts of differing lengths."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.videoqa.backbone import Encoding, Words
from reelcache.train.videoqa.layers.basic import Dropout
from reelcache.train.videoqa.layers.padding import Packing, on_cpu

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
        if on_cpu(rows_RD):
            return self._scan(rows_RD, steps)
        # Autocast would take cuDNN to float16, whose gradients need a loss scale.
        with torch.autocast(rows_RD.device.type, enabled=False):
            states_TSW: Tensor = self.rnn(rows_RD.float().unflatten(0, (len(steps), -1)))[0]
        return states_TSW.flatten(0, 1)

    def _scan(self, rows_RD: Tensor, steps: list[int]) -> Tensor:
        """torch's equations, without the waste of its CPU kernels.

        Those allocate a whole gradient for each packed step, and give stored features gradients.
        """
        w_in, w_state, b_in, b_state = self.rnn.parameters()
        state = cell = rows_RD.new_zeros(steps[0], self.rnn.hidden_size)
        states = []
        for inputs in functional.linear(rows_RD, w_in, b_in).split(steps):
            if len(inputs) < len(state):
                state, cell = state[: len(inputs)], cell[: len(inputs)]
            recalled = functional.linear(state, w_state, b_state)
            if isinstance(self.rnn, nn.GRU):
                sides = zip(inputs.chunk(3, 1), recalled.chunk(3, 1), strict=True)
                reset, update, (new, old) = sides
                proposal = torch.addcmul(new, torch.add(*reset).sigmoid_(), old).tanh_()
                state = proposal.lerp(state, torch.add(*update).sigmoid_())
            else:
                admit, forget, proposal, emit = (inputs + recalled).chunk(4, 1)
                cell = torch.addcmul(forget.sigmoid() * cell, admit.sigmoid(), proposal.tanh())
                state = emit.sigmoid() * cell.tanh()
            states.append(state)
        return torch.cat(states)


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
        self.dropout_in = Dropout(dropout_in)
        self.dropout_between = Dropout(dropout_between)
        self.dropout_out = Dropout(dropout_out)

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
