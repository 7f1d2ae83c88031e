"""decord as the decoder, for the files on which it returns the right frames."""

from pathlib import Path

import numpy as np

from reelcache.extract.media.container import format_name
from reelcache.extract.media.geometry import Geometry
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.readers.stream import StreamReader
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_FORMATS = ("mov", "matroska")
_TOLERANCE = 2  # levels, on average: decord's older FFmpeg rounds colours differently


class CheckedDecord:
    """Frames are counted and timed by `reader`. Their pixels come from decord."""

    def __init__(self, path: Path, reader: Reader) -> None:
        import decord

        if obstacle := _obstacle(reader):
            raise _refusal(obstacle)
        self._stored = reader.geometry
        self.geometry = Geometry(reader.geometry.size)  # decord turns frames upright itself
        self._errors = (decord.DECORDError, RuntimeError)
        try:
            with path.open("rb") as file:  # so that the name is not taken for a URL
                self._video = decord.VideoReader(f"/dev/fd/{file.fileno()}", num_threads=1)
        except self._errors:
            raise _refusal("a codec or header") from None
        if len(self._video) != len(reader.times):
            raise _refusal("a frame count")

    def frame(self, index: int, strict_HWC: Array) -> Array:
        """decord conceals damage without a word, so its frame is held against a strict decode."""
        try:
            upright_HWC: Array = self._video[index].asnumpy()
        except self._errors:
            raise _refusal("a codec or header") from None
        if not _alike(upright_HWC, self._stored.upright(strict_HWC)):
            raise _refusal("colours, an orientation or streams")
        return upright_HWC


def _obstacle(reader: Reader) -> str | None:
    if not isinstance(reader, StreamReader) or format_name(reader.cursor.container) not in _FORMATS:
        return "a container (not MP4, MOV, Matroska or WebM)"
    packets, timeline = reader.cursor.packets, reader.timeline
    if packets.hidden.any():
        return "an edit list"
    if timeline.keyframes is None:
        return "an irregular stream"
    latest_key_P = np.maximum.accumulate(np.arange(len(packets)) * packets.key)
    if (latest_key_P[timeline.packets] != timeline.keyframes).any():
        return "open groups of pictures"
    return None


def _alike(first_HWC: Array, second_HWC: Array) -> bool:
    if first_HWC.shape != second_HWC.shape:
        return False
    return bool(np.abs(first_HWC[::3, ::3] - second_HWC[::3, ::3].astype(int)).mean() <= _TOLERANCE)


def _refusal(obstacle: str) -> MediaError:
    return MediaError(f"has {obstacle} that decord gets wrong; use decoder=pyav")
