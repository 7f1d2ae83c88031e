"""decord as the decoder, for the files on which it returns the right frames."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reelcache.extract.media.container import format_name
from reelcache.extract.media.picture import Geometry
from reelcache.extract.media.reader import Reader
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_TOLERANCE = 2  # levels, on average: decord's older FFmpeg rounds colours differently


class DecordReader(Reader):
    """Frames are counted and timed as always. Their pixels come from decord."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if obstacle := self._obstacle():
            self.close()
            raise _refusal(obstacle)
        self._path, self._stored = path, self.geometry
        self.geometry = Geometry(self.geometry.size)  # decord turns frames upright itself

    def read(self, indices: Array) -> Iterator[tuple[int, Array]]:
        import decord

        try:
            with self._path.open("rb") as file:  # so that the name is not taken for a URL
                video = decord.VideoReader(f"/dev/fd/{file.fileno()}", num_threads=1)
            if len(video) != len(self.times):
                raise _refusal("a frame count")
            # decord conceals damage without a word, so each frame is held against a strict decode.
            for index, strict_HWC in super().read(indices):
                upright_HWC = video[index].asnumpy()
                if not _alike(upright_HWC, self._stored.upright(strict_HWC)):
                    raise _refusal("colours, an orientation or streams")
                yield index, upright_HWC
        except (decord.DECORDError, RuntimeError):
            raise _refusal("a codec or header") from None

    def _obstacle(self) -> str | None:
        packets, timeline = self.cursor.packets, self.timeline
        if format_name(self.cursor.container) not in ("mov", "matroska"):
            return "a container (not MP4, MOV, Matroska or WebM)"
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
