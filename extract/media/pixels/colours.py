"""Turns a decoded frame into 8-bit RGB."""

from av import VideoFrame
from av.video.reformatter import VideoReformatter

from reelcache.features.common.rows import Array


class Colours:
    """Converts to RGB by the frame's own matrix and range, as the ffmpeg program does."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def rgb(self, frame: VideoFrame) -> Array:
        converted = self._reformatter.reformat(
            frame, format="rgb24", interpolation="BICUBIC", threads=1
        )
        return converted.to_ndarray()
