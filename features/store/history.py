"""A dataset's snapshots, and what its name resolves to."""

from collections.abc import Collection, Mapping

from reelcache.features.common.errors import UsageError, some
from reelcache.features.store.layout import DamageError, dataset_folder, is_digest
from reelcache.features.store.merging import merge
from reelcache.features.store.snapshots import Contents, Snapshot
from reelcache.features.store.storage import Storage

_SET_ASIDE = ".damaged"


class History:
    """The snapshots under one name, as they were when listed."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.storage, self.name, self.folder = storage, name, dataset_folder(name)
        self.snapshots: dict[str, Snapshot] = {}
        self.damaged: dict[str, DamageError] = {}
        self._sizes = storage.sizes(self.folder)
        for file, size in sorted(self._sizes.items()):
            if is_digest(file):
                try:
                    self.snapshots[file] = Snapshot(storage, f"{self.folder}/{file}", size)
                except DamageError as error:
                    self.damaged[file] = error

    def __bool__(self) -> bool:
        return bool(self.snapshots or self.damaged)

    @property
    def heads(self) -> list[str]:
        return _heads(self.snapshots)

    @property
    def ancestors(self) -> set[str]:
        """Every snapshot that a later one has taken in."""
        return set().union(*(snapshot.ancestors for snapshot in self.snapshots.values()))

    @property
    def missing(self) -> list[str]:
        """Ancestors whose files are gone."""
        gone = self.ancestors - self._sizes.keys()
        return sorted(name for name in gone if name + _SET_ASIDE not in self._sizes)

    def check_tables(self, names: Collection[str]) -> None:
        """Read these snapshots whole, and count those that fail among the damaged."""
        for name in list(names):
            try:
                self.snapshots[name].check()
            except DamageError as error:
                del self.snapshots[name]
                self.damaged[name] = error

    def set_aside(self, name: str) -> None:
        """Keep a damaged snapshot's bytes, under a name that readers pass over."""
        path = f"{self.folder}/{name}"
        blocks = self.storage.blocks(path) if name in self._sizes else []
        self.storage.write(path + _SET_ASIDE, blocks)
        self.storage.remove(path)

    def resolve(self, heads: Collection[str]) -> tuple[Contents, list[str]]:
        """The union of these snapshots, and what they disagree on."""
        snapshots = [self.snapshots[name] for name in sorted(heads)]
        if len(snapshots) < 2:
            return snapshots[0].contents() if snapshots else Contents(), []
        common = frozenset.intersection(*(snapshot.ancestors for snapshot in snapshots))
        base, _ = self.resolve(_heads({n: s for n, s in self.snapshots.items() if n in common}))
        return merge([snapshot.contents() for snapshot in snapshots], base)

    def require_sound_heads(self) -> None:
        """A damaged snapshot that may be a head must not let its parent's stale rows through."""
        for name in self.damaged.keys() - self.ancestors:
            raise self.damaged[name]

    def current(self, pinned: Collection[str] | None = None) -> tuple[list[str], Contents]:
        """The heads, or the pinned snapshots, and their union. Raises rather than guess."""
        if pinned is None:
            self.require_sound_heads()
        for name in pinned or ():
            if name in self.damaged:
                raise self.damaged[name]
            if name not in self.snapshots:
                raise UsageError(
                    f"Dataset {self.name!r} in {self.storage.location} has no snapshot {name}. "
                    "Use the store that the run was trained on, or a whole copy of it."
                )
        heads = self.heads if pinned is None else list(pinned)
        contents, conflicts = self.resolve(heads)
        if conflicts:
            raise self.conflict_error(conflicts)
        return heads, contents

    def conflict_error(self, conflicts: list[str]) -> UsageError:
        return UsageError(
            f"The versions of dataset {self.name!r} disagree on {some(conflicts)}. "
            "Settle it with --replace: `reelcache extract` with the source and settings to keep."
        )


def _heads(snapshots: Mapping[str, Snapshot]) -> list[str]:
    taken_in = set().union(*(snapshot.ancestors for snapshot in snapshots.values()))
    return sorted(snapshots.keys() - taken_in)
