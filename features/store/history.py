"""A dataset's snapshots, and what its name resolves to."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import canonical_json
from reelcache.features.store.layout import DamageError, dataset_folder, is_digest
from reelcache.features.store.legacy import format_2
from reelcache.features.store.legacy.format_1 import OldSnapshot, write_notices
from reelcache.features.store.merging import Merge
from reelcache.features.store.records import Version
from reelcache.features.store.snapshots import (
    FORMAT,
    SUFFIX,
    Snapshot,
    write_snapshot,
    write_tables,
)
from reelcache.features.store.storage import Storage, map_reads
from reelcache.features.store.tables import Tables

_SET_ASIDE = ".damaged"
_FURTHER_PARENTS = 4  # earlier ancestors are named too, so that a lost snapshot breaks no line


class History:
    """The snapshots under one name, as they were when listed."""

    def __init__(self, storage: Storage, name: str, tables: Tables | None = None) -> None:
        """`tables` are those that an earlier listing has read."""
        self.storage, self.name, self.folder = storage, name, dataset_folder(name)
        self.tables = tables or Tables(storage, self.folder)
        self.snapshots: dict[str, Snapshot | OldSnapshot] = {}
        self.notices: list[str] = []
        self.damaged: dict[str, DamageError] = {}
        self._bases: dict[tuple[str, ...], Version] = {}
        self.sizes = storage.sizes(self.folder)
        files = sorted(file for file in self.sizes if is_digest(file.removesuffix(SUFFIX)))
        for file, read in zip(files, map_reads(storage, self._read, files), strict=True):
            if isinstance(read, DamageError):
                self.damaged[file] = read
            elif isinstance(read, OldSnapshot) and read.is_notice:
                self.notices.append(file)
            else:
                self.snapshots[file] = read

    @classmethod
    def intact(cls, storage: Storage, name: str, tables: Tables | None = None) -> "History":
        """What a writer builds on: every head is read whole, and passed over if it is damaged."""
        history, checked = cls(storage, name, tables), set[str]()
        while unchecked := set(history.heads) - checked:
            history.check_tables(unchecked)
            checked |= unchecked
        return history

    def __bool__(self) -> bool:
        return bool(self.snapshots or self.damaged)

    @property
    def heads(self) -> list[str]:
        """The snapshots that no other has taken in, those with the longest past first."""
        heads = self.snapshots.keys() - self.ancestors
        return sorted(heads, key=lambda name: (-self.snapshots[name].depth, name))

    @property
    def ancestors(self) -> set[str]:
        return set().union(*(snapshot.parents for snapshot in self.snapshots.values()))

    @property
    def missing(self) -> list[str]:
        """Ancestors whose files are gone."""
        gone = self.ancestors - self.sizes.keys()
        return sorted(name for name in gone if name + _SET_ASIDE not in self.sizes)

    def check_tables(self, names: Collection[str]) -> None:
        """Read these snapshots whole, and count those that fail among the damaged."""
        for name in list(names):
            try:
                self.snapshots[name].check()
            except DamageError as error:
                del self.snapshots[name]
                self.damaged[name] = error

    def set_aside(self, name: str) -> None:
        """Keep a damaged file's bytes, under a name that readers pass over."""
        path = f"{self.folder}/{name}"
        blocks = self.storage.blocks(path) if name in self.sizes else []
        self.storage.write(path + _SET_ASIDE, blocks)
        self.storage.remove(path)

    def every_version(self) -> Iterator[Version]:
        """Each snapshot's, oldest first, and then that of several heads."""
        oldest_first = sorted(self.snapshots, key=lambda name: self.snapshots[name].depth)
        for names in [[name] for name in oldest_first] + [self.heads] * (len(self.heads) > 1):
            yield self.resolve(names)[0]
            self.tables.forget()

    def resolve(self, heads: Sequence[str]) -> tuple[Version, list[str]]:
        """The merge of these snapshots, and what they disagree on."""
        new = [s for name in heads if isinstance(s := self.snapshots[name], Snapshot)]
        if not (first := next((s for s in new if s.format == FORMAT), None)):
            return format_2.resolve(heads, self.snapshots)
        merge, others = Merge(), [name for name in heads if name != first.name]
        return self.merged(first.version(), [first.name], others, merge), merge.conflicts

    def merged(
        self, version: Version, made_from: Iterable[str], heads: Sequence[str], merge: Merge
    ) -> Version:
        """A version that follows on some snapshots, merged with each of some others in turn."""
        old = [name for name in heads if self.snapshots[name].format < FORMAT]
        groups = [[name] for name in heads if name not in old] + [old] * bool(old)
        past = self.past(made_from) if groups else set()
        for group in groups:
            (theirs, conflicts), their_past = self.resolve(group), self.past(group)
            merge.conflicts += [] if merge.force else conflicts
            if (common := tuple(self._latest(past & their_past))) not in self._bases:
                self._bases[common] = self.resolve(common)[0]  # which may be a merge too
            version, past = merge.versions(version, theirs, self._bases[common]), past | their_past
        return version

    def past(self, names: Iterable[str]) -> set[str]:
        """These snapshots and their ancestors. A partial copy counts as what it was made from."""
        seen, copies, waiting = set[str](), set[str](), list(names)
        while waiting:
            if (name := waiting.pop()) not in seen and (snapshot := self.snapshots.get(name)):
                waiting += snapshot.parents | snapshot.copy_of
                copies.update([name] if snapshot.copy_of else [])
            seen.add(name)
        return seen - copies

    def _latest(self, past: set[str]) -> list[str]:
        """The snapshots that stand for this past. A partial copy does for one that is not here."""
        latest, covered = [], set[str]()
        for snapshot in sorted(self.snapshots.values(), key=lambda s: (-s.depth, bool(s.copy_of))):
            own = snapshot.copy_of or {snapshot.name}
            if own <= past and not own <= covered:
                latest.append(snapshot.name)
                covered |= self.past([snapshot.name])
        return latest

    def require_intact_heads(self) -> None:
        """A damaged snapshot that may be a head must not let its parent's stale rows through."""
        for name in self.damaged.keys() - self.ancestors:
            raise self.damaged[name]

    def current(self, pinned: Sequence[str] | None = None) -> tuple[list[str], Version]:
        """The heads, or the pinned snapshots, and their union. Raises rather than guess."""
        if pinned is None:
            self.require_intact_heads()
        for name in pinned or ():
            if name in self.damaged:
                raise self.damaged[name]
            if name not in self.snapshots:
                raise UsageError(
                    f"Dataset {self.name!r} in {self.storage.location} has no snapshot {name}. "
                    "Use the store that the run was trained on, or a whole copy of it."
                )
        heads = self.heads if pinned is None else list(pinned)
        version, conflicts = self.resolve(heads)
        if conflicts:
            raise self.conflict_error(conflicts)
        return heads, version

    def conflict_error(self, conflicts: list[str]) -> UsageError:
        return UsageError(
            f"The versions of dataset {self.name!r} disagree on {some(conflicts)}. "
            "Settle it with --replace: `reelcache extract` with the source and settings to keep."
        )

    def append(self, version: Version) -> None:
        """Write a version that takes in every head, unless it would add nothing."""
        heads = [self.snapshots[name] for name in self.heads]
        new = [head for head in heads if isinstance(head, Snapshot)]
        write_notices(self.storage, self.folder, {*self.heads} - {head.name for head in new})
        contents = write_tables(version, self.tables, new[0].tables if new else {})
        if [canonical_json(contents)] != [canonical_json(h.contents) for h in new] or heads != new:
            earlier = {name for head in heads for name in head.parents if name in self.snapshots}
            nearest = sorted(earlier, key=lambda name: (-self.snapshots[name].depth, name))
            parents = sorted([*self.heads, *nearest[:_FURTHER_PARENTS]])
            depth = max((head.depth + 1 for head in heads), default=0)
            write_snapshot(
                self.storage, self.folder, contents=contents, parents=parents, depth=depth
            )

    def add_partial_copy(self, part: Version, origin: "History") -> None:
        """Write some of another store's version as a further head, which names its ancestors."""
        earlier = [s for s in self.snapshots.values() if isinstance(s, Snapshot) and s.copy_of]
        previous = max(earlier, key=lambda snapshot: snapshot.depth).tables if earlier else {}
        write_snapshot(
            self.storage,
            self.folder,
            contents=write_tables(part, self.tables, previous),
            parents=[],
            depth=max(origin.snapshots[name].depth for name in origin.heads),
            copy_of=sorted(origin.past(origin.heads)),
        )

    def _read(self, file: str) -> Snapshot | OldSnapshot | DamageError:
        path = f"{self.folder}/{file}"
        try:
            if file.endswith(SUFFIX):
                return Snapshot(self.storage, path, self.tables)
            return OldSnapshot(self.storage, path, self.sizes[file])
        except DamageError as error:
            return error
