"""Ways to spend no work on padding.

On a CPU the cost is arithmetic, so padding is cut out. On a GPU the cost is launches, and cutting
would make shapes depend on values that only the device knows: there, padding stays and is masked.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

CUTTING_DEVICES = frozenset({"cpu"})  # tests empty this, to run the GPU's path without one
_GROUP_OVERHEAD = 128  # one more group costs about as much as this many padded tokens


def cuts(tensor: Tensor) -> bool:
    return tensor.device.type in CUTTING_DEVICES


def on_real(layer: Callable[[Tensor, Tensor], Tensor], rows: Tensor, real: Tensor) -> Tensor:
    """`layer(rows, which are real)` for the real rows, and zeros for the others."""
    flat, real_R = rows.flatten(0, real.ndim - 1), real.flatten()
    if cuts(real):
        index = real_R.nonzero()[:, 0]
        found = layer(flat.index_select(0, index), real_R[index])
        whole = found.new_zeros(len(flat), found.shape[1]).index_copy_(0, index, found)
    else:
        whole = layer(flat, real_R) * real_R[:, None]
    return torch.unflatten(whole, 0, real.shape)


class Packing:
    """Tokens as rows, step by step: all first tokens, all second tokens, and so on.

    The sequences that still run at a step come first in the step before it.
    """

    def __init__(self, lengths: Tensor, longest: int) -> None:
        self.shape = (*lengths.shape, longest)
        self._cut = cuts(lengths)
        lengths_S = lengths.flatten()
        sequences_S = torch.arange(len(lengths_S), device=lengths.device)
        order_S = lengths_S.argsort(descending=True, stable=True) if self._cut else sequences_S
        time_L1 = torch.arange(longest, device=lengths.device)[:, None]
        remaining_LS = lengths_S[order_S] - 1 - time_L1
        real_LS = remaining_LS >= 0
        slots_LS = order_S * longest + time_L1
        mirrored_LS = torch.where(real_LS, order_S * longest + remaining_LS, slots_LS)
        if self._cut:
            self.steps: list[int] = [count for count in real_LS.sum(1).tolist() if count]
            self._slots, mirrored_R = slots_LS[real_LS], mirrored_LS[real_LS]
        else:
            self.steps = [len(lengths_S)] * longest
            self._slots, mirrored_R = slots_LS.flatten(), mirrored_LS.flatten()
        self._real = real_LS.reshape(-1, 1)
        rows_R = torch.arange(len(self._slots), device=lengths.device)
        row_of_slot = rows_R.new_zeros(slots_LS.numel()).index_copy_(0, self._slots, rows_R)
        self._last = row_of_slot[sequences_S * longest + lengths_S - 1]
        self._mirror = row_of_slot[mirrored_R]

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, -2).index_select(0, self._slots)

    def pad(self, rows_RW: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros past each length."""
        rows_RW = rows_RW if self._cut else rows_RW * self._real
        padded = rows_RW.new_zeros(len(self._real), rows_RW.shape[1])
        return padded.index_copy_(0, self._slots, rows_RW).view(*self.shape, -1)

    def repeat(self, per_sequence: Tensor) -> Tensor:
        """For each row, its sequence's vector."""
        return per_sequence.flatten(0, -2).index_select(0, self._slots // self.shape[-1])

    def last(self, rows_RW: Tensor) -> Tensor:
        return rows_RW.index_select(0, self._last).view(*self.shape[:-1], -1)

    def reverse(self, rows_RW: Tensor) -> Tensor:
        return rows_RW.index_select(0, self._mirror)


class Groups:
    """A batch's B × K texts in groups of like length, each padded only to its own longest.

    Every method but `join` gives one tensor a group, with the group's S texts on its first axis.
    """

    def __init__(self, lengths_BK: Tensor, longest: int) -> None:
        self._shape = lengths_BK.shape
        lengths_S = lengths_BK.flatten()
        if cuts(lengths_S):
            self._order = lengths_S.argsort(descending=True, stable=True)
            self._counts, self._longests = _divide(lengths_S.tolist())
        else:
            self._order = torch.arange(len(lengths_S), device=lengths_S.device)
            self._counts, self._longests = [len(lengths_S)], [longest]
        self.masks: list[Tensor] = []  # (S, L, 1)
        slots = []
        for members_S, length in zip(self._order.split(self._counts), self._longests, strict=True):
            time_L = torch.arange(length, device=lengths_S.device)
            self.masks.append((time_L < lengths_S[members_S, None])[..., None])
            slots.append((members_S[:, None] * longest + time_L).flatten())
        self._slots = torch.cat(slots)

    def tokens(self, padded_BKLW: Tensor) -> list[Tensor]:
        rows_RW = padded_BKLW.flatten(0, 2).index_select(0, self._slots)
        parts = rows_RW.split([mask.numel() for mask in self.masks])
        return [part.unflatten(0, (n, -1)) for part, n in zip(parts, self._counts, strict=True)]

    def token_pairs(self, matrix_BKLL: Tensor) -> list[Tensor]:
        return [part[..., : part.shape[1]] for part in self.tokens(matrix_BKLL)]

    def videos(self, per_question: Tensor) -> list[Tensor]:
        """The row of each text's question."""
        rows = (self._order // self._shape[1]).split(self._counts)
        return [per_question.index_select(0, rows_S) for rows_S in rows]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """(B, K, W) from each group's (S, W)."""
        rows_SW = torch.cat(list(parts))
        ordered_SW = torch.empty_like(rows_SW).index_copy_(0, self._order, rows_SW)
        return ordered_SW.view(*self._shape, -1)


def _divide(lengths: list[int]) -> tuple[list[int], list[int]]:
    """Each group's size and longest length, from the longest down."""
    counts: list[int] = []
    longests: list[int] = []
    wasted = 0
    for length, count in sorted(Counter(lengths).items(), reverse=True):
        if longests:
            wasted += (longests[-1] - length) * count
        if not longests or wasted > _GROUP_OVERHEAD:
            counts.append(0)
            longests.append(length)
            wasted = 0
        counts[-1] += count
    return counts, longests
