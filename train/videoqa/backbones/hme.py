"""Heterogeneous memory enhanced attention (Fan et al., CVPR 2019).

Axes: M slots, J the contents written so far.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.layers.basic import in_float32, initialise_as_xavier, masked_softmax
from reelcache.train.videoqa.layers.padding import Packing
from reelcache.train.videoqa.layers.recurrent import Cell, Recurrent, RecurrentText
from reelcache.train.videoqa.settings import VideoQASettings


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


_ROUNDS = 3


class Keyed(NamedTuple):
    """A sequence of clips with its projection for attention, which no query changes."""

    values: Tensor  # (B, C, D)
    keys: Tensor  # (B, C, W)


class Watched(NamedTuple):
    streams: list[Keyed]  # appearance, motion
    memory: Keyed
    start: Tensor  # (B, 1, W)


@dataclass(frozen=True)
class Read(Encoding):
    memory: Tensor  # (B, K, L, W)
    keys: Tensor  # (R, W), of the memory
    packing: Packing
    mask: Tensor  # (B, K, L)


class AdditiveAttention(nn.Module):
    """Weighs a sequence v by softmax of w · tanh(L q + W v)."""

    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width_in, width)
        self.key = nn.Linear(width_in, width, bias=False)
        self.out = nn.Linear(width, 1, bias=False)

    def keyed(self, values: Tensor) -> Keyed:
        return Keyed(values.float(), self.key(values).float())

    def forward(self, query_BKD: Tensor, clips: Keyed) -> Tensor:
        hidden_BKCW = self.query(query_BKD)[:, :, None] + clips.keys[:, None]
        logits_BKC: Tensor = self.out(hidden_BKCW.tanh_())[..., 0]
        return logits_BKC.softmax(-1) @ clips.values

    def over_tokens(self, query_BKD: Tensor, text: Read) -> Tensor:
        hidden_RW = text.packing.repeat(self.query(query_BKD)) + text.keys
        logits_BKL = text.packing.pad(self.out(hidden_RW.tanh_()))[..., 0]
        return (masked_softmax(logits_BKL, text.mask, -1)[:, :, None] @ text.memory)[:, :, 0]


class HME(Backbone[Watched, Read]):
    capturable = True

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__(sizes, settings)
        width, gru = settings.width, settings.structure.gru_encoders
        cell: Cell = "gru" if gru else "lstm"
        self.lower = nn.ModuleList(
            Recurrent(cell, d, width) for d in (sizes.appearance, sizes.motion)
        )
        self.upper = nn.ModuleList(Recurrent(cell, width, width) for _ in range(2))
        self.text = RecurrentText(
            cell,
            sizes.word,
            width,
            layers=2,
            dropout_in=0.2,
            dropout_between=0 if gru else 0.5,
            dropout_out=0.5 if gru else 0,
        )
        self.over_appearance = AdditiveAttention(2 * width, width)
        self.over_motion = AdditiveAttention(2 * width, width)
        self.video_memory = VideoMemory(width, sizes.clips)
        self.text_memory = TextMemory(width, settings.text_slots)

        self.start = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(0.2)
        self.first_cell = nn.LSTMCell(width, width)
        self.second_cell = nn.LSTMCell(width, width)
        self.over_video = AdditiveAttention(width, width)
        self.over_text = AdditiveAttention(width, width)
        self.weigh_state = nn.Linear(width, width, bias=False)
        self.weigh_video = nn.Linear(width, width)
        self.weigh_text = nn.Linear(width, width)
        self.weigh = nn.Linear(width, 1, bias=False)
        self.from_state = nn.Linear(width, width)
        self.from_video = nn.Linear(width, width)
        self.from_text = nn.Linear(width, width)
        self.advance = nn.Linear(2 * width, width)

        self.summarise_stream = nn.Linear(2 * width, width)
        self.summarise_states = nn.Linear(2 * width, width)
        self.out = nn.Linear(3 * width, 1, bias=False)
        initialise_as_xavier(self)

    def encode_video(self, clips: ClipFeatures) -> Watched:
        streams, tops = [], []
        for features_BCD, lower, upper, attention in zip(
            (clips.appearance.mean(2), clips.motion),
            self.lower,
            self.upper,
            (self.over_appearance, self.over_motion),
            strict=True,
        ):
            lower_BCW = lower(features_BCD)
            tops.append(upper(lower_BCW))
            streams.append(attention.keyed(torch.cat([lower_BCW, tops[-1]], -1)))
        memory = self.over_video.keyed(self.video_memory(*tops))
        start_B1W = self.start(torch.cat([top[:, -1:] for top in tops], -1)).tanh()
        return Watched(streams, memory, start_B1W.float())

    def encode_text(self, words: Words) -> Read:
        packing, rows_RW, final_BKD = self.text.packed(words)
        memory_RW = self.text_memory(rows_RW, packing.steps)
        memory = packing.pad(memory_RW).float(), self.over_text.key(memory_RW).float()
        return Read(packing.pad(rows_RW), final_BKD, words.lengths, *memory, packing, words.mask)

    def fuse(self, video: Watched, text: Read) -> Tensor:
        """At first the candidates' results differ by less than bfloat16 can tell apart."""
        with in_float32(text.final):
            appearance_BKD = self.over_appearance(text.final, video.streams[0])
            motion_BKD = self.over_motion(text.final, video.streams[1])
            parts = [self.summarise_stream(appearance_BKD), self.summarise_stream(motion_BKD)]
            return torch.cat([*parts, self.summarise_states(self._reason(video, text))], -1).tanh()

    def score(self, video: Watched, candidates: Read, question: Read, valid: Tensor) -> Tensor:
        with in_float32(valid):
            scores_BK1: Tensor = self.out(self.fuse(video, candidates))
        return scores_BK1[..., 0]

    def _reason(self, video: Watched, text: Read) -> Tensor:
        """The two cells' last states. Nothing would read the last round's look at the memories."""
        shape = text.lengths.shape
        input_BKW = video.start.expand(*shape, -1)
        first = second = None
        for done in range(1, _ROUNDS + 1):
            first = self.first_cell(self.dropout(input_BKW).flatten(0, 1), first)
            second = self.second_cell(first[0], second)
            states_BKW = [state.unflatten(0, shape) for state in (first[0], second[0])]
            if done < _ROUNDS:
                input_BKW = self._consult(states_BKW[1], video, text)
        return torch.cat(states_BKW, -1)

    def _consult(self, state_BKW: Tensor, video: Watched, text: Read) -> Tensor:
        seen_BKW = self.over_video(state_BKW, video.memory)
        read_BKW = self.over_text.over_tokens(state_BKW, text)
        keys_2BKW = torch.stack([self.weigh_video(seen_BKW), self.weigh_text(read_BKW)])
        logits_2BK1 = self.weigh((self.weigh_state(state_BKW) + keys_2BKW).tanh())
        video_share, text_share = logits_2BK1.softmax(0)
        mixed_BKW = video_share * self.from_video(seen_BKW) + text_share * self.from_text(read_BKW)
        output_BKW = (self.from_state(state_BKW) + mixed_BKW).tanh()
        return torch.tanh(self.advance(torch.cat([state_BKW, output_BKW], -1)))
