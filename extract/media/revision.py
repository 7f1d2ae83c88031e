"""Which files give other frames than they did to the release that wrote stores of format 1.

A row's key is its file's digest, so a file that is read differently needs a new key, and every
other file must keep its own. These rules go by a file's bytes, never by a library's version.
"""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from reelcache.extract.media import container, jpeg, pictures
from reelcache.extract.media.colours import HDR_CURVES, has_alpha
from reelcache.features.common.errors import MediaError


def picture_revision(path: Path) -> int:
    """1 for such a file; 0 for any other, also a bad one. Of most it reads the header alone."""
    with suppress(MediaError), container.ffmpeg_errors():
        name = pictures.picture_format(path)
        return int(_picture_differs(path, name) if name else _video_differs(path))
    return 0


def _video_differs(path: Path) -> bool:
    with container.open_file(path) as file:
        if file.read(len(jpeg.START)) == jpeg.START:  # Motion JPEG, read as its first frame
            return True
    with container.open_media(path) as opened:
        if (stream := container.main_stream(opened, "video")) is None:
            return False
        codec = stream.codec_context
        if codec.color_trc in HDR_CURVES or any(container.cropping(stream)):
            return True
        if not codec.format or not (first := next(container.demux(opened, stream), None)):
            return False
        if has_alpha(codec.format.name) or container.has_separate_alpha(stream, first):
            return True
        if codec.format.components[0].bits <= 8:
            return False
        codec.thread_count = 1  # broadcasts announce HLG only beside their frames, of 10 bits
        frames = [*codec.decode(first), *codec.decode(None)]
        return any(frame.color_trc in HDR_CURVES for frame in frames)


def _picture_differs(path: Path, name: str) -> bool:
    if name in ("HEIF", "AVIF"):  # one tile, an auxiliary picture, or unturned
        return True
    if name == "GIF":  # frames before any extension block ran together; later ones kept a delay
        with container.open_file(path) as file:
            blocks = bytes(_gif_blocks(file.read()))
        return re.search(rb"^,.*,|,,!|,!+,,", blocks) is not None
    with pictures.open_picture(path) as image:
        across, down = image.info.get("jfif_density") or image.info.get("aspect") or (1, 1)
        wide, high = image.info.get("dpi") or (1, 1)
        stretched = name != "BMP" and (across != down or wide != high)
        pages = name == "TIFF" and len(pictures.frame_numbers(image)) > 1
        if stretched or pages or pictures.hdr_signal(image):
            return True
        if not image.has_transparency_data:
            return False
    with closing(pictures.images(path)) as frames:
        return any(frame.convert("RGBA").getchannel("A").getextrema()[0] != 255 for frame in frames)


def _gif_blocks(data: bytes) -> Iterator[int]:
    """The first byte of each block: `!` for an extension and `,` for a frame."""

    def palette_bytes(at: int) -> int:
        flags = int.from_bytes(data[at : at + 1])
        return 6 << (flags & 7) if flags & 128 else 0

    at = 13 + palette_bytes(10)
    while at < len(data) and data[at] in b"!,":
        yield data[at]
        at += 2 if data[at] in b"!" else 11 + palette_bytes(at + 9)
        while at < len(data) and data[at]:
            at += data[at] + 1
        at += 1
