"""Looks at the units inside H.264 and HEVC packets, without decoding them.

That finds most overwritten stretches, also among frames that nobody asks for, and tells which
pictures no other refers to.
"""

from collections.abc import Iterator

_START_CODE = b"\0\0\1"
# The codecs escape every third zero in a row, so these can only be padding at a unit's end.
_ZEROS = bytes(32)


class BrokenUnitError(ValueError):
    pass


class UnitInspector:
    def __init__(self, codec: str, header: bytes) -> None:
        self._hevc = codec == "hevc"
        self._header = header
        # MP4 and Matroska put a length before each unit; transport streams put a start code.
        at = 21 if self._hevc else 4
        self._length_bytes = (header[at] & 3) + 1 if len(header) > at and header[0] == 1 else 0
        self.parameters_change = False  # a packet redefined the header's parameter sets
        self.layered = False  # higher temporal layers may refer to "non-reference" pictures

    def is_reference(self, packet: bytes) -> bool:
        """Whether later packets may need this one."""
        needed = pictured = False
        units = self._by_length(packet) if self._length_bytes else _by_start_code(packet)
        for start, end in units:
            first = packet[start]
            kind = (first >> 1) & 63 if self._hevc else first & 31
            if kind < 32 if self._hevc else 1 <= kind <= 5:  # a slice of a picture
                pictured = True
                needed |= (kind > 14 or kind % 2 == 1) if self._hevc else first >> 5 != 0
                self.layered |= self._hevc and packet[start + 1 : start + 2] != b"\1"
                zeros = packet.find(_ZEROS, start, end)
                if zeros >= 0 and any(packet[zeros:end]):
                    raise BrokenUnitError
            elif kind in ((32, 33, 34) if self._hevc else (7, 8)):
                needed = True
                self.parameters_change |= packet[start:end].rstrip(b"\0") not in self._header
        return needed or not pictured

    def _by_length(self, packet: bytes) -> Iterator[tuple[int, int]]:
        end = 0
        while (start := end + self._length_bytes) < len(packet):
            length = int.from_bytes(packet[end:start])
            if length == 0 and end > 0 and not any(packet[end:]):
                return  # padding
            end = start + length
            if not start < end <= len(packet):
                raise BrokenUnitError
            yield start, end


def _by_start_code(packet: bytes) -> Iterator[tuple[int, int]]:
    code = packet.find(_START_CODE)
    while 0 <= code < len(packet) - len(_START_CODE):
        start = code + len(_START_CODE)
        code = packet.find(_START_CODE, start)
        yield start, len(packet) if code < 0 else code
