"""Finds the files behind a dataset's ids, without trusting the store about where they are."""

import os
from pathlib import Path

from reelcache.features.common.digests import remembered_digests
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.store import Dataset

_WAY_OUT = "name the folder of videos with --videos"


class VideoFolder:
    """`named` is the user's word for where the videos are; the store's own is only a hint."""

    def __init__(self, data: Dataset, named: str | Path | None) -> None:
        if named is not None and not Path(named).is_dir():
            raise UsageError(f"--videos {named} is not a folder.")
        self._data, self._named = data, named

    def find(self, id: str) -> Path | Absent:
        media = self._data.annotations.media.get(id)
        hint = media and str(self._named or self._data.folder_of(id) or "")
        if not (media and media.path and hint) or "\0" in hint + media.path:
            return Absent(f"the store does not say where the file is; {_WAY_OUT}")
        # Links in a folder that the user named are the user's own.
        canonical = os.path.abspath if self._named else os.path.realpath
        folder = Path(canonical(hint))
        path = Path(canonical(folder / media.path))
        if not path.is_relative_to(folder):
            return Absent("the file lies outside the folder of videos")
        # Path's own tests raise in a forbidden folder. A folder may be a video's frames.
        if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
            return Absent(f"the file is not here; {_WAY_OUT}")
        if not self._named and not self._was_extracted(id, path):
            return Absent(f"the store holds no features of this very file; to see it, {_WAY_OUT}")
        return path

    def _was_extracted(self, id: str, path: Path) -> bool:
        """Otherwise a store could point at any private picture, and a shared page would leak it."""
        recorded = self._data.digests.get(id, {})
        return remembered_digests([path])[path] in recorded.values()
