"""`erase`: taking one video's rows out of a store for good."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Media
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.keys import ROLES, media_key
from reelcache.features.store.catalog import Catalog
from reelcache.features.store.history import History
from reelcache.features.store.layout import is_digest, stage_folder
from reelcache.features.store.parts import ERASED, read_parts, replace_part
from reelcache.features.store.run_references import describe_runs, read_run_references
from reelcache.features.store.store import Store

# All that a stage can read of a media item, as its keys hash it.
_MODALITIES = [each for count in (1, 2, 3) for each in combinations(sorted(ROLES), count)]
_OUT_OF_REACH = (
    "The video's own file, and your tables.",
    "Its name, digest, labels and questions in the datasets' versions, and those questions' rows. "
    "Take it out of your table and extract again; only `gc --dataset` removes earlier versions.",
    "Other stores, among them `predict`'s in the cache folder; backups, exports and pages; and on "
    "S3 the bucket's earlier versions and other machines' caches.",
    "Runs that were trained on it, with their predictions and reports.",
    "Rows of its segments or boxes that no dataset lists, which `gc --orphans` removes.",
)


def erase(
    store: str | Path,
    *,
    datasets: Sequence[str] = (),
    ids: Sequence[str] = (),
    files: Sequence[str | Path] = (),
    digests: Sequence[str] = (),
    yes: bool = False,
) -> dict[str, Any]:
    """List the rows of some videos in every stage, dataset and version. With `yes`, erase them.

    A video is named by its id in `datasets`, by its file, or by that file's digest. Its keys stay
    as absent, so that `extract` does not compute those rows again.
    """
    if bool(ids) != bool(datasets) or not (ids or files or digests):
        raise UsageError("Name the video with --dataset and --id, with --file, or with --digest.")
    if wrong := [digest for digest in digests if not is_digest(digest)]:
        raise UsageError(f"{wrong[0]!r} is not a whole digest. For a file, give --file.")
    opened = Store.open(store)
    storage = opened.storage
    for name in set(datasets) - set(opened.datasets):
        raise unknown("dataset", name, opened.datasets)
    videos = _Videos({*digests, *(remembered_digest(user_path(file)) for file in files)})
    for id in ids:
        videos.add_id(opened, datasets, id)
    keys, shared = videos.find_keys(opened)

    holding, unreadable, counts = [], [], dict[str, int]()
    for folder in (stage_folder(*pair) for pair in opened.fingerprints()):
        for path, part in read_parts(storage, folder).items():
            if not part:  # nothing tells whose rows it has
                unreadable.append(path)
            elif found := keys.intersection(part.keys):
                holding.append((part, found))
                counts[folder] = counts.get(folder, 0) + len(found)
    if yes:
        for path in unreadable:  # first, since one may be the replacement that a killed run began
            storage.remove(path)
        for part, found in holding:
            replace_part(storage, part, found, part.absent | dict.fromkeys(sorted(found), ERASED))
    references = (each for each in read_run_references(storage) if each.dataset in videos.items)
    return {
        "items": {name: sorted(found) for name, found in videos.items.items()},
        "rows": counts,
        "unreadable_parts": unreadable,
        "shared_with": sorted(shared),
        "runs": describe_runs(references),
        "out_of_reach": list(_OUT_OF_REACH),
        "erased": yes,
    }


@dataclass
class _Videos:
    """Known by their files' digests or, where features were imported without those, by name."""

    digests: set[str]
    names: set[tuple[str, str]] = field(default_factory=set)  # dataset, and `_name` of an item
    items: dict[str, set[str]] = field(default_factory=dict)  # the ids found, by dataset

    def add_id(self, store: Store, datasets: Collection[str], id: str) -> None:
        """`id` is an item's, or that of the file which some segments are of."""
        meant: dict[str, str] = {}  # digest -> the dataset and version that last had it
        names, known = set(), set[str]()
        for dataset in datasets:
            for number, catalog in enumerate(_versions(store, dataset), 1):
                known.update(catalog.media)
                for item in catalog.media.values():
                    if id in (item.id, _name(item)):
                        names.add((dataset, _name(item)))
                        files = catalog.digests.get(item.id, {})
                        if digest := next((files[role] for role in ROLES if role in files), None):
                            meant[digest] = f"{item.id} in {dataset} up to version {number}"
        if not names:
            raise unknown("item", id, known)
        if len(meant) > 1:
            options = [f"--digest {digest} ({where})" for digest, where in meant.items()]
            raise UsageError(
                f"{id} has stood for several files. In place of --id, give --file, or one or more "
                f"of: {some(options, 20)}."
            )
        self.digests.update(meant)
        self.names |= names

    def find_keys(self, store: Store) -> tuple[set[str], set[str]]:
        """The keys of their rows, and other items that have one of their imported rows too."""
        keys = {key for file in self.digests for key in _keys(Media(""), {"video": file})}
        listed: set[str] = set()
        others: dict[str, set[tuple[str, str]]] = defaultdict(set)  # by key: dataset and name
        own_names = set()
        for dataset in store.datasets:
            for catalog in _versions(store, dataset):
                own = {
                    id for id, item in catalog.media.items() if self._has(dataset, catalog, item)
                }
                for id in own:
                    self.items.setdefault(dataset, set()).add(id)
                    own_names.add(_name(catalog.media[id]))
                    keys.update(_keys(catalog.media[id], catalog.digests.get(id, {})))
                for stage, record in catalog.version.stages.items():
                    if record.per == "media" and record.lists_keys:
                        for id, key in catalog.keys(stage).items():
                            if id in own:
                                listed.add(key)
                            else:
                                others[key].add((dataset, _name(catalog.media.get(id, Media(id)))))
        # An imported row's key is its content, which unrelated videos may share, as a caption.
        shared = {
            key: users
            for key in listed - keys
            if (users := {f"{n} in {dataset}" for dataset, n in others[key] if n not in own_names})
        }
        return keys | (listed - shared.keys()), set().union(*shared.values())

    def _has(self, dataset: str, catalog: Catalog, item: Media) -> bool:
        if files := catalog.digests.get(item.id):
            return not self.digests.isdisjoint(files.values())
        return (dataset, _name(item)) in self.names


def _name(item: Media) -> str:
    """Its id, without a segment's times."""
    return item.id if item.start is None else item.id.rpartition("#t=")[0] or item.id


def _keys(item: Media, digests: Mapping[str, str]) -> Iterator[str]:
    """Under any stage, so also under those that no dataset lists."""
    for modalities in _MODALITIES:
        if key := media_key(modalities, digests, item.box, item.start, item.end):
            yield key


def _versions(store: Store, name: str) -> Iterator[Catalog]:
    """Oldest first."""
    history = History(store.storage, name)
    for error in history.damaged.values():
        raise error
    return map(Catalog, history.every_version())
