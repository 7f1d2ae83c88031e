"""The table of a stream's packets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import av
import numpy as np

from reelcache.features.common.rows import Array

# Seconds. FFmpeg takes a transport stream's clock that starts again for one that has wrapped
# round, and adds 26 hours.
WRAP = 12 * 3600


@dataclass(frozen=True)
class Packets:
    """One stream's P packets in decoding order. Timestamps are in ticks, NaN if missing."""

    pts: Array
    dts: Array
    offsets: Array  # in the file; -1 if unknown
    sizes: Array  # bytes
    key: Array
    hidden: Array  # decoded but not shown, by an edit list
    corrupt: Array
    reference: Array  # false if it is certain that no other frame needs it
    tick: float  # seconds
    origin: float  # seconds; see `clock_origin`
    parameters_change: bool  # keyframes may then need parameters from earlier packets
    separate_alpha: bool
    last_duration: float  # seconds, of the packet that is shown last; 0 if unknown
    last_end: float  # of the packets of all streams that were read, in seconds from the origin

    def __len__(self) -> int:
        return len(self.pts)

    def seconds(self, packet: int) -> float:
        ticks = np.fmax(self.pts[packet], self.dts[packet])
        return float(np.nan_to_num(ticks * self.tick - self.origin))

    def numbers_of(self, packet: "av.Packet[Any]") -> list[int]:
        """Those with its timestamp and its place in the file."""
        if packet.pts is None:
            return []
        order_P, sorted_P = self._by_pts
        first, stop = sorted_P.searchsorted([packet.pts - 0.5, packet.pts + 0.5])
        same = order_P[first:stop]
        return list(map(int, same[self.offsets[same] == packet.pos]))

    @cached_property
    def restarts(self) -> Array:
        """(P - 1,) whether the clock starts again after each packet, as in joined recordings."""
        steps = np.diff(self.dts) * self.tick
        return np.asarray((steps < 0) | (steps > WRAP))

    @cached_property
    def _by_pts(self) -> tuple[Array, Array]:
        order_P = np.argsort(self.pts).astype(np.int32)
        return order_P, self.pts[order_P]
