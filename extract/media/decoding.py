"""Answers every request on one file, opening its picture and decoding its sound once each."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from reelcache.extract.media.audio import Soundtrack
from reelcache.extract.media.container import ffmpeg_errors
from reelcache.extract.media.gathering import Gatherer, failure
from reelcache.extract.media.packets import NoStreamError
from reelcache.extract.media.readers.opening import open_reader
from reelcache.extract.media.requests import (
    FrameRequest,
    Piece,
    Request,
    SoundRequest,
    Span,
)
from reelcache.features.common.errors import MediaError
from reelcache.features.common.media_files import AUDIO_EXTENSIONS
from reelcache.features.common.rows import Absent, Failure


def pieces(path: str | Path, requests: Iterable[Request]) -> Generator[Piece, None, None]:
    """The results, span by span and in bounded pieces. A bad file gives `Failure`s.

    Spans come in any order, but the pieces of one span come together and in order.
    """
    frames: dict[Span | None, list[FrameRequest]] = defaultdict(list)
    sounds: dict[Span | None, list[SoundRequest]] = defaultdict(list)
    for request in dict.fromkeys(requests):
        if isinstance(request, FrameRequest):
            frames[request.span].append(request)
        else:
            sounds[request.span].append(request)
    heard = [request for asked in sounds.values() for request in asked]
    with closing(Soundtrack(Path(path), heard)) as track:
        for piece in _frame_pieces(Path(path), frames):
            yield from _with_sound(piece, track, sounds.pop(piece.span, ()) if piece.last else ())
        for span, asked in sounds.items():
            yield from _with_sound(Piece(span, {}, True), track, asked)


def _frame_pieces(path: Path, requests: dict[Span | None, list[FrameRequest]]) -> Iterator[Piece]:
    if not requests:
        return
    with ExitStack() as stack:
        try:
            with ffmpeg_errors():
                reader = stack.enter_context(closing(open_reader(path)))
        except MediaError as error:
            result = _lack(error) if path.suffix.lower() in AUDIO_EXTENSIONS else failure(error)
            for span, asked in requests.items():
                yield Piece(span, dict.fromkeys(asked, result), True)
        else:
            yield from Gatherer(path, reader).pieces(requests)


def _with_sound(
    piece: Piece, track: Soundtrack, requests: Sequence[SoundRequest]
) -> Iterator[Piece]:
    for request in requests:
        try:
            sounds = track.cut(request)
            held = next(sounds)
            for following in sounds:
                yield Piece(piece.span, {request: held}, False)
                held = following
            piece.results[request] = held
        except MediaError as error:
            piece.results[request] = _lack(error)
    yield piece


def _lack(error: MediaError) -> Absent | Failure:
    return Absent(failure(error).reason) if isinstance(error, NoStreamError) else failure(error)
