"""A folder for each array with one .npy file a video, as most papers' code reads them."""

import json
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from reelcache.features.annotations import Media
from reelcache.features.common.documents import loose
from reelcache.features.common.errors import some
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.media_files import without_extension
from reelcache.features.common.progress import progress
from reelcache.features.exchange.halves import to_single
from reelcache.features.exchange.outgoing import Export

_MAX_NAME_BYTES = 200


def write(export: Export) -> None:
    data = export.data
    names = _file_names(data.annotations.media)
    for stage in (stage for stage, record in data.stages.items() if record.per == "media"):
        ids = export.stored(names, stage)
        for array in export.array_names(stage).values() if ids else ():
            with progress(array, len(ids), "files") as advance:
                for id in ids:
                    path, values = export.folder / array / names[id], data[array][id]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    np.save(path, to_single(values) if values.dtype == np.float16 else values)
                    advance()
    questions = [question._asdict() for question in data.annotations.questions.values()]
    index = json.dumps({"files": names, "questions": questions}, indent=1)
    (export.folder / "index.json").write_text(index, encoding="utf-8")
    if texts := [stage for stage, record in data.stages.items() if record.per == "text"]:
        export.notes.append(f"This layout has no place for {some(texts)}. --layout zarr has.")


def _file_names(media: Mapping[str, Media]) -> dict[str, str]:
    """`a/b.mp4` becomes `a/b.npy`. Names that would clash, on any system, gain a hash of the id."""
    stems = {id: _stem(id) for id in media}
    counts = Counter(map(loose, stems.values()))
    return {
        id: f"{stem}-{digest_json(id)[:8]}.npy" if counts[loose(stem)] > 1 else f"{stem}.npy"
        for id, stem in stems.items()
    }


def _stem(id: str) -> str:
    """Ids are anyone's text, and must not lead out of the folder."""
    path, *marks = re.split(r"(#t=|@(?=[-\d.e]+,))", id, maxsplit=1)
    parts = (without_extension(path) + "".join(marks)).split("/")
    safe = (re.sub(r'[\x00-\x1f\\:*?"<>|]', "_", part) for part in parts if part.strip("."))
    cut = (part.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore") for part in safe)
    return "/".join(cut) or "_"
