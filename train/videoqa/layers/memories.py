"""HME's two memories. Everything starts at zero, and a step reads the values from before it.

Axes: M slots, J the contents written so far.
"""

import torch
from torch import Tensor, nn


class VideoMemory(nn.Module):
    """Appearance and motion write to one memory, through a state each."""

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.slots = slots
        self.control = nn.Linear(3 * width, slots + 3)  # where to read; keep, or write which stream
        self.write = nn.ModuleList(nn.Linear(2 * width, slots + width) for _ in range(2))
        self.advance_stream = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(2))
        self.advance = nn.Linear(2 * width, width)

    def forward(self, appearance_BCW: Tensor, motion_BCW: Tensor) -> Tensor:
        rows, _, width = motion_BCW.shape
        memory_BMW = motion_BCW.new_zeros(rows, self.slots, width)
        state = motion_BCW.new_zeros(rows, width)
        streams, states = [state, state], []
        for inputs in zip(appearance_BCW.unbind(1), motion_BCW.unbind(1), strict=True):
            where_BM, mix_B3 = self.control(torch.cat([*streams, state], -1)).split(
                [self.slots, 3], -1
            )
            read_BW = (where_BM.softmax(-1)[:, None] @ memory_BMW)[:, 0]
            keep, *shares = mix_B3.softmax(-1)[..., None].chunk(3, 1)
            memory_BMW = keep * memory_BMW
            for index, (input_BW, share) in enumerate(zip(inputs, shares, strict=True)):
                written = self.write[index](torch.cat([streams[index], input_BW], -1))
                where_BM, content_BW = written.split([self.slots, width], -1)
                amounts_BM1 = share * where_BM.softmax(-1)[..., None]
                memory_BMW = torch.baddbmm(memory_BMW, amounts_BM1, content_BW.relu()[:, None])
                joined = torch.cat([input_BW, read_BW, streams[index]], -1)
                streams[index] = self.advance_stream[index](joined).relu()
            state = self.advance(torch.cat([read_BW, state], -1)).relu()
            states.append(state)
        return torch.stack(states, 1)


class TextMemory(nn.Module):
    """Each slot is a weighted sum of the contents written so far, so only weights are updated."""

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.widths = [1, slots, 1, slots, width]  # read: gate, where; write: gate, where, content
        self.control = nn.Linear(2 * width, sum(self.widths))
        self.advance = nn.Linear(3 * width, width)

    def forward(self, rows_RW: Tensor, steps: list[int]) -> Tensor:
        """The state after each row. Rows are laid out as by `Packing`."""
        count, slots, width = steps[0], self.widths[1], self.widths[-1]
        state = rows_RW.new_zeros(count, width)
        amounts_SJM = rows_RW.new_zeros(count, 0, slots)
        contents_SJW = rows_RW.new_zeros(count, 0, width)
        states = []
        for input_SW in rows_RW.split(steps):
            count = len(input_SW)
            if count < len(state):
                state, amounts_SJM = state[:count], amounts_SJM[:count]
                contents_SJW = contents_SJW[:count]
            controls = self.control(torch.cat([input_SW, state], -1))[:, None].split(
                self.widths, -1
            )
            read_gate, read_where, write_gate, write_where, content_S1W = controls
            reading_S1M = read_gate.sigmoid() * read_where.softmax(-1)
            read_SW = ((amounts_SJM * reading_S1M).sum(-1, keepdim=True) * contents_SJW).sum(1)
            where_S1M = write_where.softmax(-1)
            written = [amounts_SJM * (1 - where_S1M), write_gate.sigmoid() * where_S1M]
            amounts_SJM = torch.cat(written, 1)
            contents_SJW = torch.cat([contents_SJW, content_S1W.relu()], 1)
            state = self.advance(torch.cat([input_SW, read_SW, state], -1)).relu()
            states.append(state)
        return torch.cat(states)
