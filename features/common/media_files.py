"""Which names are media files, and what makes a folder of pictures a video."""

import errno
import os
import re
from itertools import islice
from pathlib import Path

from reelcache.features.common.errors import UsageError

VIDEO_EXTENSIONS = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".m2ts", ".m2v"}
    | {".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt"}
    | {".264", ".265", ".h264", ".h265", ".hevc", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv"}
    | {".y4m"}
)
AUDIO_EXTENSIONS = frozenset(
    {".aac", ".ac3", ".aif", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".mka", ".mp2"}
    | {".mp3", ".oga", ".ogg", ".opus", ".wav", ".weba", ".wma"}
)
IMAGE_EXTENSIONS = frozenset(
    {".apng", ".avif", ".bmp", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
SUBTITLE_EXTENSIONS = frozenset({".srt", ".vtt"})
RATE_FILE = "frame_rate.txt"  # states the rate of the folders of frames at and below its own
MEDIA_EXTENSIONS = VIDEO_EXTENSIONS | AUDIO_EXTENSIONS


def extension(name: str) -> str:
    return name[name.rfind(".") :].lower()


def is_media(name: str) -> bool:
    return extension(name) in MEDIA_EXTENSIONS


def is_picture(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def without_extension(name: str) -> str:
    """Only a media extension is taken off: `take.2` stays whole."""
    return name[: name.rfind(".")] if is_media(name) else name


def stem(path: str) -> str:
    return without_extension(path.rpartition("/")[2])


def names(folder: Path) -> list[str]:
    """What a folder holds; nothing if it is not there."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each name is slow)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return []
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None


def frame_files(folder: Path) -> list[Path]:
    """What makes a folder of frames a video; nothing if it has no pictures.

    Those come in natural order (frame2 before frame10), and then the nearest `RATE_FILE`, if any.
    """
    pictures = [n for n in names(folder) if n[0] != "." and is_picture(n)]
    if not pictures:
        return []
    here = Path(os.path.abspath(folder))  # noqa: PTH100 (links are kept, unlike by `resolve`)
    stated = filter(os.path.isfile, (above / RATE_FILE for above in (here, *here.parents)))
    return [*(folder / name for name in sorted(pictures, key=_natural)), *islice(stated, 1)]


def is_timed(files: list[Path]) -> bool:
    """Whether these `frame_files` state their rate."""
    return bool(files) and files[-1].name == RATE_FILE


def _natural(name: str) -> list[int | str]:
    parts = re.split("([0-9]+)", name[: name.rfind(".")].casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
