"""Chooses a file's reader by its content."""

from pathlib import Path

from reelcache.extract.media.readers.interface import Reader
from reelcache.extract.media.readers.stream import StreamReader


def open_reader(path: Path) -> Reader:
    return StreamReader(path)
