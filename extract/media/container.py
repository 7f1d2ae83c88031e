"""Opens a media file safely, chooses its streams and states the limits on what is read."""

import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from reelcache.extract.media import jpeg
from reelcache.features.common.errors import MediaError

MAX_HOURS = 24
MAX_PACKETS = 10_000_000  # of one stream
MAX_PIXELS = 16384 * 8192
KEPT_PIXELS = 64 * 10**6  # a short video that had to be decoded to be counted is decoded once

# FFmpeg's names. Playlists and scripts (hls, concat, sdp) are left out: they open other files.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,dv,rm,ivf,wtv,yuv4mpegpipe,"
    "h264,hevc,m4v,obu,mjpeg,"
    "wav,w64,aiff,caf,au,flac,mp3,aac,ac3,eac3,amr,wv"
)

# Recordings in these state no length, and may start, stop or be joined anywhere.
BROADCAST_FORMATS = ("mpegts", "mpeg")

# WebM keeps transparency beside the frames, where FFmpeg's own decoders do not look.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}

_LOG_LOCK = threading.RLock()

packets_read = 0  # by this process: a decoder that hangs stops counting


def note_progress() -> None:
    global packets_read
    packets_read += 1


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """Opening a pipe must not block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise MediaError(f"cannot be opened: {error.strerror}") from None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise MediaError("is not a regular file")
        if status.st_size == 0:
            raise MediaError("is empty (0 bytes)")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            yield file
    finally:
        os.close(descriptor)


def open_media(path: Path) -> InputContainer:
    """FFmpeg gets a descriptor and no name, so it cannot take the name for a URL or a pattern."""
    with open_file(path) as file:
        head = os.pread(file.fileno(), 64, 0)
        known = "mjpeg" if head.startswith(jpeg.START) else None  # FFmpeg would guess a photo
        safe = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "format_whitelist": _FORMATS}
        try:
            limits = {"max_pixels": str(MAX_PIXELS)}
            return av.open("fd:", "r", known, limits, container_options=safe)
        except av.FFmpegError:
            raise MediaError(_why_unreadable(head)) from None


def _why_unreadable(head: bytes) -> str:
    if head[4:8] == b"ftyp":
        return "is cut off or damaged: the MP4 index (moov) is missing or unreadable; copy it again"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not media; run `git lfs pull`"
    return "is not a video, sound or image in a known format, or its header is damaged"


def main_stream(container: InputContainer, kind: Literal["video", "audio"]) -> Any:
    """As the ffmpeg program chooses: the default stream, else the largest. Never a cover."""

    def rank(stream: Any) -> tuple[bool, int]:
        codec = stream.codec_context
        extent = codec and (codec.width * codec.height if kind == "video" else codec.channels)
        return Disposition.default in stream.disposition, extent or 0

    streams = [
        stream
        for stream in container.streams
        if stream.type == kind and Disposition.attached_pic not in stream.disposition
    ]
    readable = [stream for stream in streams if stream.codec_context]
    if streams and not readable:
        raise MediaError(f"has {kind} in a codec that FFmpeg cannot decode")
    return max(readable, key=rank, default=None)


def demux(container: InputContainer, *streams: Stream) -> Iterator["av.Packet[Any]"]:
    """Packets from the current position, without the empty ones that would end a decoder."""
    for packet in container.demux(*streams):
        note_progress()
        if packet.size:
            yield packet


def strict_decoder(stream: Any, separate_alpha: bool = False) -> Any:
    """The stream's decoder, made to report damage where it would conceal it."""
    codec = stream.codec_context
    if separate_alpha:
        codec = av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r")
        for tag in ("colorspace", "color_range", "color_trc", "color_primaries"):
            setattr(codec, tag, getattr(stream.codec_context, tag))
    codec.thread_count = 1  # with more, H.264 now and then fails to flag a concealed frame
    # H.264 flags the frames that it conceals. With `explode` it would also stop at harmless faults,
    # such as a clip cut from a longer one releasing a reference frame that it never had.
    checks = "crccheck" if codec.name == "h264" else "crccheck+explode"
    codec.options = {"err_detect": checks, "max_pixels": str(MAX_PIXELS)}
    return codec


def has_separate_alpha(stream: Any, first: "av.Packet[Any]") -> bool:
    """Browsers set the tag on opaque recordings too."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    tagged = tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS
    return tagged and first.has_sidedata("matroska_block_additional")


def cropping(stream: Any) -> tuple[int, ...]:
    """The pixels that a player leaves out at the top, bottom, left and right."""
    sides = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    return struct.unpack("<4I", sides)


@contextmanager
def logged(level: int) -> Iterator[list[tuple[int, str, str]]]:
    """What FFmpeg logs in this thread, as (level, component, message)."""
    with _LOG_LOCK, av.logging.Capture() as messages:
        before, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(level)
        av.logging.set_skip_repeated(False)
        try:
            yield messages
        finally:
            av.logging.set_level(before)
            av.logging.set_skip_repeated(skip_repeated)


def format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def clock_origin(container: InputContainer) -> float:
    """The timestamp, in seconds, that both picture and sound count from."""
    return (container.start_time or 0) / av.time_base


def check_duration(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise MediaError(
            f"lasts {seconds / 3600:,.0f} hours; the limit is {MAX_HOURS}, so split it"
        )


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_large(f"frames of {width}×{height}")


def too_large(what: str) -> MediaError:
    return MediaError(
        f"has {what}; the limit is {MAX_PIXELS // 10**6} million pixels, so scale it down"
    )


def damaged(seconds: float, what: str = "is damaged") -> MediaError:
    return MediaError(f"{what} near {max(seconds, 0):.1f} s; copy it again or re-encode it")


@contextmanager
def ffmpeg_errors() -> Iterator[None]:
    """Turn whatever else FFmpeg raises into a `MediaError`."""
    try:
        yield
    except av.FFmpegError as error:
        raise MediaError(f"cannot be decoded: {error.strerror}") from None


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Reasons hold no path, as they go into shared stores. A direct caller gets the path too."""
    try:
        with ffmpeg_errors():
            yield
    except MediaError as error:
        raise type(error)(f"{path} {error}.") from None
