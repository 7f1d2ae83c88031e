"""What goes into the engine and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from reelcache.extract.media.requests import Span
from reelcache.features.annotations import Box, Media, MediaFiles, Text
from reelcache.features.common.rows import Absent, Failure, Row

Reads: TypeAlias = Literal["video", "image", "audio", "text"]
Result: TypeAlias = Row | Absent | Failure
Computed: TypeAlias = Mapping[str, Any] | Absent | Failure  # a result that may still hold tensors


class MediaItem(NamedTuple):
    id: str
    files: MediaFiles
    digests: Mapping[str, str]  # of the files, by "video", "image" or "audio"
    box: Box | None = None
    span: Span | None = None  # of a segment

    def file(self, reads: str) -> Path | None:
        """A picture or sound that was published apart is preferred to the video's own."""
        return getattr(self.files, reads) or self.files.video


def span_of(media: Media) -> Span | None:
    return None if media.start is None and media.end is None else (media.start or 0.0, media.end)


@dataclass(frozen=True)
class Job:
    item: MediaItem | Text
    wanted: frozenset[str]
    known: Mapping[str, Row] = field(default_factory=dict)  # cached rows of `stored_inputs`


class Outcome(NamedTuple):
    item: MediaItem | Text
    stage: str
    result: Result
