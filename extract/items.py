"""What goes into the engine and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from reelcache.extract.media.requests import Span
from reelcache.features.annotations import Box, MediaFiles, Text
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.keys import media_key, text_keys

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


def item_key(item: MediaItem | Text, sources: Sequence[Reads]) -> str:
    """The hash of exactly what a stage with these `sources` reads of the item."""
    if isinstance(item, Text):
        return text_keys(item.question, [item.candidate])[0]
    key = media_key(sources, item.digests, item.box, *(item.span or ()))
    # An item without the file fails, and must not share that fate through a common key.
    return key or digest_json(["no file", item.id])


@dataclass(frozen=True)
class Job:
    item: MediaItem | Text
    wanted: frozenset[str]
    known: Mapping[str, Row] = field(default_factory=dict)  # cached rows of `stored_inputs`


class Outcome(NamedTuple):
    item: MediaItem | Text
    stage: str
    result: Result
