"""Answers every request on one file, decoding its picture and its sound once each."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from reelcache.extract.media.audio import read_sounds
from reelcache.extract.media.container import ffmpeg_errors
from reelcache.extract.media.decord_reader import DecordReader
from reelcache.extract.media.picture import Canvas
from reelcache.extract.media.reader import Reader
from reelcache.extract.media.requests import (
    Decoded,
    FrameRequest,
    Frames,
    Request,
    Sound,
    SoundRequest,
)
from reelcache.extract.media.survey import NoStreamError
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.datasets.files import AUDIO_EXTENSIONS

_READERS: dict[str, Callable[[Path], Reader]] = {"pyav": Reader, "decord": DecordReader}


def decode(path: str | Path, requests: Iterable[Request]) -> Decoded:
    """A result for each request. A bad file gives `Failure`s, never an exception."""
    path, distinct = Path(path), list(dict.fromkeys(requests))
    frames = [request for request in distinct if isinstance(request, FrameRequest)]
    sounds = [request for request in distinct if isinstance(request, SoundRequest)]
    results = _answer(sounds, partial(read_sounds, path, sounds), may_lack=True)
    for name, open_reader in _READERS.items():
        group = [request for request in frames if request.decoder == name]
        read = partial(_read_frames, open_reader, path, group)
        results |= _answer(group, read, may_lack=path.suffix.lower() in AUDIO_EXTENSIONS)
    return results


def _answer(
    requests: Sequence[Request], read: Callable[[], Sequence[Frames | Sound]], may_lack: bool
) -> Decoded:
    try:
        with ffmpeg_errors():
            return dict(zip(requests, read() if requests else (), strict=True))
    except MediaError as error:
        absent = may_lack and isinstance(error, NoStreamError)
        return dict.fromkeys(requests, (Absent if absent else Failure)(f"the file {error}"))


def _read_frames(
    open_reader: Callable[[Path], Reader], path: Path, requests: Sequence[FrameRequest]
) -> list[Frames]:
    with closing(open_reader(path)) as reader:
        results, painters = [], []
        for request in requests:
            indices_CF = request.sampling(len(reader.times)).astype(np.int32)
            distinct_U = np.unique(indices_CF)
            canvas = Canvas(reader.geometry, len(distinct_U), request.size, request.filter)
            painters.append((canvas, {index: at for at, index in enumerate(distinct_U.tolist())}))
            positions_CF = np.searchsorted(distinct_U, indices_CF)
            times_CF = reader.times[indices_CF]
            results.append(
                Frames(canvas.pixels, positions_CF, indices_CF, times_CF, reader.geometry.size)
            )
        wanted = np.unique(np.concatenate([frames.indices.ravel() for frames in results]))
        for index, stored_HWC in reader.read(wanted):
            for canvas, positions in painters:
                if index in positions:
                    canvas.paint(positions[index], stored_HWC)
        return results
