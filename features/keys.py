"""Item keys: the hash of exactly what a stage reads of an item."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from json.encoder import encode_basestring_ascii as quoted

from reelcache.features.annotations import Box
from reelcache.features.common.hashing import DIGEST_LENGTH, digest_json


def text_keys(question: str, candidates: Sequence[str | None]) -> list[str]:
    """`digest_json([question, candidate])` of each, written out because texts are so many."""
    start = f"[{quoted(question)},"
    texts = [f"{start}{'null' if text is None else quoted(text)}]" for text in candidates]
    return [sha256(text.encode()).hexdigest()[:DIGEST_LENGTH] for text in texts]


def media_key(
    sources: Sequence[str],
    digests: Mapping[str, str],
    box: Box | None = None,
    start: float | None = None,
    end: float | None = None,
) -> str | None:
    """None if the item lacks a file that a stage with these `sources` reads."""
    read = [_digest_read(source, digests) for source in sources]
    if None in read:
        return None
    segment = [] if start is None and end is None else [float(start or 0), end and float(end)]
    return digest_json([read, box if "image" in sources else None, *segment])


def _digest_read(source: str, digests: Mapping[str, str]) -> str | None:
    """A picture or sound that was published apart is preferred to the video's own."""
    role = source if source in digests else "video"
    # A file that an earlier release decoded wrongly has a second digest, for its pictures.
    return (source != "audio" and digests.get(f"{role}.picture")) or digests.get(role)
