"""The files whose pictures release 0.1 misread. Their rows have had another key since.

A file is opened only if its row lies in a part that does not name its release, and only until a
version records that. The verdict goes by the file's bytes, never by a library's version.
"""

import io
import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelcache.features.annotations import Media, MediaFiles
from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import progress
from reelcache.features.keys import media_key
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.legacy.models import doubt
from reelcache.features.store.records import OPENED, SourceRecord, StageRecord

if TYPE_CHECKING:
    from reelcache.features.store.stage_rows import StageRows

_ALWAYS_MISREAD = {".avif", ".heic", ".heif", ".hif", ".mjpeg"}
_HDR_CURVES = (16, 18)  # PQ and HLG
_HEIF_OR_AVIF = rb"....ftyp(?:avi[fs]|hei[cxms]|hev[cxms]|m[is]f1)"
_OTHER_PICTURES = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF")


def mark_misread(
    source: SourceRecord,
    found: dict[str, dict[str, str]],
    files: Mapping[str, MediaFiles],
    stages: Mapping[str, StageRecord],
    rows: Mapping[str, "StageRows"],
) -> None:
    """Give each misread file a second digest, in the source and among those that were `found`.

    `rows` are of the stages that are about to run.
    """
    old = [
        (stages[name].modalities, k) for name in rows if (k := _old_keys(stages[name], rows[name]))
    ]
    items = [m for m in source.decode(Media).values() if m.id in found] if old else []
    items = [item for item in items if item.id not in source.opened]
    digests, opened, changed = dict(source.digests), dict(source.opened), set[str]()

    def has_old_row(item: Media, marks: dict[str, str]) -> bool:
        roles = source.digests[item.id] | marks
        keys = ((media_key(m, roles, item.box, item.start, item.end), known) for m, known in old)
        return any(key in known for key, known in keys)

    verdicts: dict[str, bool] = {}
    with progress("Opening", len(items), "files", transient=True) as advance:
        for item in items:
            is_in_doubt = has_old_row(item, {})
            for role in {"video", "image"} & found[item.id].keys():
                digest = found[item.id][role]
                mark = {f"{role}.picture": digest_json([digest, 1])}
                if is_in_doubt and digest not in verdicts:
                    verdicts[digest] = was_misread(getattr(files[item.id], role))
                if verdicts[digest] if is_in_doubt else has_old_row(item, mark):
                    digests[item.id] = digests[item.id] | mark
                    changed.add(item.id)
            if is_in_doubt or item.id in changed:
                opened[item.id] = True
            advance()
    source.digests, source.opened = digests, opened
    for stage, record in stages.items() if changed else ():
        if _reads_pictures(record):
            name = record.tables(stage).stored
            source.tables[name] = {i: v for i, v in source.table(name).items() if i not in changed}
    for id, roles in found.items():
        found[id] = {key: d for key, d in digests[id].items() if key.partition(".")[0] in roles}


def check_pictures(
    dataset: str, catalog: Catalog, rows: Mapping[str, "StageRows"], refuse: bool
) -> list[str]:
    """Refuses rows that 0.1 made from files which it misread. Returns the warnings."""
    in_doubt: set[str] = set()
    for stage, stage_rows in rows.items():
        if keys := _old_keys(catalog.version.stages[stage], stage_rows):
            in_doubt |= {id for id, key in catalog.keys(stage).items() if key in keys}
    ids = (
        sorted(in_doubt & catalog.media.keys() - catalog.table(OPENED, "media")) if in_doubt else []
    )
    paths = {id: Path(catalog.folder_of(id), catalog.media[id].path) for id in ids}
    found = remembered_digests(filter(os.path.isfile, paths.values()))
    wrong, unknown = set(), set()
    for id, path in paths.items():
        then, name = catalog.digests.get(id, {}), catalog.media[id].path or id
        is_here = found.get(path, "") == then.get("video")
        if was_misread(path) if is_here else path.suffix.lower() in _ALWAYS_MISREAD:
            wrong.add(name)
        elif not is_here or "image" in then:
            unknown.add(name)
    warnings = []
    if wrong:
        warnings.append(
            f"reelcache 0.1 read the pictures of these files of {dataset!r} wrongly: "
            f"{some(sorted(wrong), 3)}. Run the same `reelcache extract` again, which computes "
            "just those anew, and then train. If one is lost, remove its row, or give --prune."
        )
        if refuse:
            raise UsageError(warnings[0])
    if unknown:
        warnings.append(
            "reelcache 0.1 misread HDR, transparent and cropped videos and some pictures. These "
            f"files of {dataset!r} are not here to tell: {some(sorted(unknown), 3)}. The same "
            "`reelcache extract` checks those that it finds, and mends them if need be."
        )
    return warnings


def _old_keys(record: StageRecord, rows: "StageRows") -> set[str]:
    parts = filter(doubt, rows.parts) if _reads_pictures(record) else ()
    return {key for part in parts for key in part.keys if rows.serves(part, key)}


def _reads_pictures(record: StageRecord) -> bool:
    """Format 1 did not record the modalities."""
    extractor = record.identity.get("extractor")
    is_sound = record.modalities == ["audio"] or extractor in ("audio", "log_mel")
    return record.origin == "extracted" and record.per == "media" and not is_sound


def was_misread(path: Path) -> bool:
    """Of most files this reads the header alone. An earlier release has decoded them all."""
    import av
    from PIL import Image, UnidentifiedImageError

    bad_data = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, struct.error)
    with suppress(*bad_data, av.FFmpegError, Image.DecompressionBombError), path.open("rb") as file:
        if re.match(_HEIF_OR_AVIF, file.read(12), re.DOTALL):  # one tile, or unturned
            return True
        with suppress(UnidentifiedImageError):
            return _picture_differs(Image.open(file, formats=_OTHER_PICTURES), path.read_bytes())
        file.seek(0)
        with av.open(file, container_options={"protocol_whitelist": "none"}) as container:
            return _video_differs(container)
    return False


def _video_differs(container: Any) -> bool:
    from av.stream import Disposition

    def rank(stream: Any) -> tuple[bool, int]:
        codec = stream.codec_context
        return Disposition.default in stream.disposition, codec.width * codec.height

    streams = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
    if not (stream := max((s for s in streams if s.codec_context), key=rank, default=None)):
        return False
    codec = stream.codec_context
    if codec.color_trc in _HDR_CURVES or any(codec.coded_side_data.get("frame_cropping", b"")):
        return True
    if not codec.format or not (
        first := next((p for p in container.demux(stream) if p.size), None)
    ):
        return False
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and first.has_sidedata("matroska_block_additional"):
        return True
    if len(codec.format.components) in (2, 4) and not codec.format.has_palette:
        return True
    if codec.format.components[0].bits <= 8:
        return False
    codec.thread_count = 1  # broadcasts announce HLG only beside their frames, of 10 bits
    return any(f.color_trc in _HDR_CURVES for f in [*codec.decode(first), *codec.decode(None)])


def _picture_differs(image: Any, data: bytes) -> bool:
    from PIL import Image, ImageSequence

    if image.format == "GIF":  # frames before any extension block ran together, or kept a delay
        return bool(re.search(rb"^,.*,|,,!|,!+,,", bytes(_gif_blocks(data))))
    following = re.search(rb"(?s)\xff\xd9.{0,1024}?(\xff\xd8\xff)", data)
    if image.format == "JPEG" and following:  # Motion JPEG, which was read as its first frame
        with suppress(OSError):
            if Image.open(io.BytesIO(data[following.start(1) :])).size == image.size:
                return True
    across, down = image.info.get("jfif_density") or image.info.get("aspect") or (1, 1)
    wide, high = image.info.get("dpi") or (1, 1)
    if image.format != "BMP" and (across != down or wide != high):
        return True
    if image.format == "PNG" and re.search(rb"(?s)\0\0\0\x04cICP.[\x10\x12]", data[: 2**14]):
        return True
    sizes = [page.size for page in ImageSequence.Iterator(image)] if image.format == "TIFF" else []
    if sizes and sizes[0] in sizes[1:]:
        return True
    frames = ImageSequence.Iterator(image) if image.has_transparency_data else ()
    return any(frame.convert("RGBA").getchannel("A").getextrema()[0] != 255 for frame in frames)


def _gif_blocks(data: bytes) -> Iterator[int]:
    """The first byte of each block: `!` for an extension and `,` for a frame."""

    def palette_bytes(at: int) -> int:
        flags = int.from_bytes(data[at : at + 1])
        return 6 << (flags & 7) if flags & 128 else 0

    at = 13 + palette_bytes(10)
    while at < len(data) and data[at] in b"!,":
        yield data[at]
        at += 2 if data[at] in b"!" else 11 + palette_bytes(at + 9)
        while at < len(data) and data[at]:
            at += data[at] + 1
        at += 1
