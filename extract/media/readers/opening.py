"""Chooses a file's reader by its content."""

import os
from pathlib import Path

from reelcache.extract.media.pictures import picture_format
from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.readers.stills import AnimationReader, FolderReader
from reelcache.extract.media.readers.stream import StreamReader


def open_reader(path: Path) -> Reader:
    return _reader_of(path)(path)


def may_have_sound(path: Path) -> bool:
    return _reader_of(path) is StreamReader


def _reader_of(path: Path) -> type[FolderReader | AnimationReader | StreamReader]:
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises where it may not look)
        return FolderReader
    return AnimationReader if picture_format(path) else StreamReader
