"""Item keys, which hash exactly what a stage reads of an item, and the facts about a stage."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, TypeAlias

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from reelcache.features.annotations import Box
from reelcache.features.common.hashing import DIGEST_LENGTH, digest_json

ROLES = ("video", "image", "audio")  # of an item's files
Digests: TypeAlias = Mapping[str, Mapping[str, str]]  # of the items' files, by id and role


class StageInfo(TypedDict, total=False):
    """What the readers of a stage's rows need to know. One's own extractor may add to it."""

    labels: list[str]  # the names of a detector's classes
    pooling: str  # which of a text's vectors stands for it
    fps: float  # of imported rows at a fixed rate
    clips: str  # "auto", if a longer video has more; unlike a recipe, this outlasts an export
    random_weights: bool
    text_tower: bool  # the model also puts texts into the space of these rows
    tuned_on: dict[str, Any]  # the questions whose answers the encoder has seen
    revisions: dict[str, str]  # hub repository -> commit


def content_digest(files: Mapping[str, str]) -> str:
    """That of an item's main file. Empty if none of its files was ever found."""
    return next((files[role] for role in ROLES if role in files), "")


def text_keys(question: str, candidates: Sequence[str | None]) -> list[str]:
    """`digest_json([question, candidate])` of each, written out because texts are so many."""
    start = f"[{quoted(question)},"
    texts = [f"{start}{'null' if text is None else quoted(text)}]" for text in candidates]
    return [sha256(text.encode()).hexdigest()[:DIGEST_LENGTH] for text in texts]


def media_key(
    modalities: Sequence[str],
    digests: Mapping[str, str],
    box: Box | None = None,
    start: float | None = None,
    end: float | None = None,
) -> str | None:
    """None if the item lacks a file that a stage with these `modalities` reads."""
    read = [_digest_read(modality, digests) for modality in modalities]
    if None in read:
        return None
    segment = [] if start is None and end is None else [float(start or 0), end and float(end)]
    return digest_json([read, box if "image" in modalities else None, *segment])


def _digest_read(modality: str, digests: Mapping[str, str]) -> str | None:
    """A picture or sound that was published apart is preferred to the video's own."""
    role = modality if modality in digests else "video"
    # A file that an earlier release decoded wrongly has a second digest, for its pictures.
    return (modality != "audio" and digests.get(f"{role}.picture")) or digests.get(role)
