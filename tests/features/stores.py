"""Small stores whose right rows follow from their ids."""

import zlib
from pathlib import Path

import numpy as np

import reelcache
from reelcache.features.annotations import Annotations, Media
from reelcache.features.store import DatasetWriter, Store


def true_row(id, version=0):
    random = np.random.default_rng([zlib.crc32(id.encode()), version])
    return {
        "features": random.normal(size=(4, 600)).astype(np.float16),
        "boxes": random.random((random.integers(0, 40), 4), np.float32),
    }


def media(ids):
    return Annotations("media", {id: Media(id, id) for id in ids})


def fill(store, ids, name="clips", stage="motion", setting=0, version=0, replace=False, add=False):
    with DatasetWriter(Store.create(store), name, media(ids), replace, add=add) as writer:
        writer.add_stage(stage, {"setting": setting})
        for id in ids:
            writer.add(stage, id, true_row(id, version))


def served(store, ids, name="clips", stage="motion", version=0):
    """The ids that can be read. Fails the test if any is read wrongly."""
    found = set()
    for id in ids:
        try:
            data = reelcache.open(store).dataset(name)
            row = {array: data[f"{stage}.{array}"][id] for array in ("features", "boxes")}
        except reelcache.Error:
            continue
        np.testing.assert_equal(row, true_row(id, version))
        found.add(id)
    return found


def files_of(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


def snapshots(store):
    return set((store / "datasets" / "clips").glob("*.snapshot"))


def part_folders(store, stage="motion"):
    return sorted(path for path in Path(store).glob(f"{stage}/*/*") if path.is_dir())


def flip_bit(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)
