"""What goes into the engine and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from reelcache.features.annotations import Box, MediaFiles, Text
from reelcache.features.rows import Absent, Failure, Row

Reads: TypeAlias = Literal["video", "image", "audio", "text"]
Result: TypeAlias = Row | Absent | Failure


class MediaItem(NamedTuple):
    id: str
    files: MediaFiles
    digests: Mapping[str, str]  # of the files, by "video", "image" or "audio"
    box: Box | None = None

    def file(self, reads: str) -> Path | None:
        """A picture or sound that was published apart is preferred to the video's own."""
        return getattr(self.files, reads) or self.files.video

    def digest(self, reads: str) -> str | None:
        return self.digests.get(reads) or self.digests.get("video")


@dataclass(frozen=True)
class Job:
    item: MediaItem | Text
    wanted: frozenset[str]
    known: Mapping[str, Row] = field(default_factory=dict)  # cached rows of `stored_inputs`


class Outcome(NamedTuple):
    item: MediaItem | Text
    stage: str
    result: Result
