import errno
import io
import json
import os
import random
import shutil

import numpy as np
import pytest

import reelcache
from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.store import Store
from reelcache.features.store.layout import DamageError
from reelcache.features.store.parts import ArrayLayout, ShardReader, encode_array
from tests.features.stores import files_of, fill, flip_bit, part_folders, served, snapshots

IDS = "abcde"


@pytest.fixture
def store(tmp_path):
    fill(tmp_path / "store", IDS[:3])
    fill(tmp_path / "store", IDS[3:])
    return tmp_path / "store"


def stored_files(store):
    """Those of parts, snapshots and stages. The store's own zarr.json has tests of its own."""
    return {path: data for path, data in files_of(store).items() if path.parent != store}


def assert_reported_and_never_wrong(store, what):
    assert not reelcache.verify(store)["ok"], what
    served(store, IDS)


@pytest.mark.parametrize("flips", [1, pytest.param(60, marks=pytest.mark.long)])
def test_a_flipped_bit_in_any_file_is_reported_and_gives_no_wrong_row(store, flips):
    chance = random.Random(0)
    for path, data in stored_files(store).items():
        for position in [0, len(data) - 1, *(chance.randrange(len(data)) for _ in range(flips))]:
            flip_bit(path, position, chance.randrange(8))
            assert_reported_and_never_wrong(store, (path, position))
            path.write_bytes(data)
    assert reelcache.verify(store)["ok"]


def test_any_truncated_file_is_reported_and_gives_no_wrong_row(store):
    for path, data in stored_files(store).items():
        for size in (0, len(data) // 2, len(data) - 1):
            path.write_bytes(data[:size])
            assert_reported_and_never_wrong(store, (path, size))
        path.write_bytes(data)


def test_any_file_deleted_from_a_part_is_reported_with_its_items(store):
    for path, data in (item for part in part_folders(store) for item in files_of(part).items()):
        path.unlink()
        lost = {item["id"] for item in reelcache.verify(store)["items"]}
        assert lost in ({*IDS[:3]}, {*IDS[3:]})
        assert served(store, IDS) == set(IDS) - lost
        path.write_bytes(data)


def test_damage_after_opening_raises(store):
    feature = reelcache.open(store).dataset("clips")["motion"]
    feature.batch(IDS)
    first, second = (part / "features" / "c.0.0.0" for part in part_folders(store))
    first.unlink()
    second.write_bytes(b"")
    for id in IDS:
        with pytest.raises(reelcache.Error, match="verify --repair"):
            feature[id]


def test_a_damaged_head_does_not_let_its_parent_through(tmp_path):
    fill(tmp_path, "a")
    before = snapshots(tmp_path)
    fill(tmp_path, "a", version=1)
    [head] = snapshots(tmp_path) - before
    flip_bit(head, 20)
    assert served(tmp_path, "a", version=1) == set()
    fill(tmp_path, "a", version=1)
    assert served(tmp_path, "a", version=1) == {"a"}
    assert reelcache.verify(tmp_path)["ok"]


def test_repair_uncaches_just_the_rows_of_the_bad_chunk(tmp_path):
    fill(tmp_path, IDS)
    shard = part_folders(tmp_path)[0] / "features" / "c.0.0.0"
    flip_bit(shard, 4804 + 10)  # a row is 4,800 bytes and a checksum
    result = reelcache.verify(tmp_path, repair=True)
    assert result["items"] == [{"dataset": "clips", "stage": "motion", "id": "b"}]
    assert reelcache.open(tmp_path).dataset("clips")["motion"].ids == [*"acde"]

    fill(tmp_path, IDS)
    assert served(tmp_path, IDS) == set(IDS)
    assert reelcache.verify(tmp_path)["ok"]


def test_repair_takes_rows_back_once_their_file_is_restored(tmp_path):
    fill(tmp_path, IDS)
    shard = part_folders(tmp_path)[0] / "features" / "c.0.0.0"
    flip_bit(shard, 10)
    reelcache.verify(tmp_path, repair=True)
    flip_bit(shard, 10)
    assert reelcache.verify(tmp_path, repair=True)["ok"]
    assert served(tmp_path, IDS) == set(IDS)


def test_any_damage_is_gone_after_repair_and_a_rerun(store, tmp_path):
    for number, path in enumerate(stored_files(store)):
        copy = shutil.copytree(store, tmp_path / str(number))
        flip_bit(copy / path.relative_to(store), -3)
        reelcache.verify(copy, repair=True)
        fill(copy, IDS)
        assert reelcache.verify(copy)["ok"], path
        assert served(copy, IDS) == set(IDS)


@pytest.mark.parametrize("seeds", [8, pytest.param(200, marks=pytest.mark.long)])
def test_an_interrupted_copy_counts_nothing_hollow_as_cached(store, tmp_path, seeds):
    files = list(files_of(store).items())
    for seed in range(seeds):
        chance, copy = random.Random(seed), tmp_path / str(seed)
        *whole, (cut_path, cut_data) = chance.sample(files, chance.randrange(1, len(files)))
        for path, data in [*whole, (cut_path, cut_data[: len(cut_data) // 2])]:
            (copy / path.relative_to(store)).parent.mkdir(parents=True, exist_ok=True)
            (copy / path.relative_to(store)).write_bytes(data)
        served(copy, IDS)
        fill(copy, IDS)  # writes only what it does not count as cached
        assert served(copy, IDS) == set(IDS)


def test_a_full_disk_leaves_the_store_readable_and_the_run_resumable(store, tmp_path, monkeypatch):
    fsync, room = os.fsync, 0

    def fsync_until_full(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    for writes in range(0, 20, 3):
        copy, room = shutil.copytree(store, tmp_path / str(writes)), writes
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_until_full)
            with pytest.raises(reelcache.Error, match="No space left"):
                fill(copy, "xy")
        assert served(copy, IDS + "xy") >= set(IDS)
        fill(copy, "xy")
        assert served(copy, IDS + "xy") == set(IDS + "xy")
        assert reelcache.verify(copy)["ok"]


def test_a_manifest_that_names_a_path_outside_its_part_is_never_used(tmp_path):
    fill(tmp_path / "store", "a")
    manifest = part_folders(tmp_path / "store")[0] / "zarr.json"
    metadata = json.loads(manifest.read_bytes())
    (tmp_path / "store" / "payload").write_bytes(b"x")
    files = metadata["attributes"]["part"]["files"]
    files["../../../payload"] = {"size": 1, "digest": digest_bytes(b"x")}
    metadata["attributes"]["checksum"] = "0" * 32
    metadata["attributes"]["checksum"] = digest_bytes(canonical_json(metadata))
    manifest.write_bytes(canonical_json(metadata))

    assert reelcache.copy(tmp_path / "store", tmp_path / "copy")["failures"]
    assert not (tmp_path / "copy" / "payload").exists()
    assert not Store.open(tmp_path / "store").dataset("clips")["motion"].ids


def test_a_dataset_whose_only_snapshot_was_deleted_is_reported(tmp_path):
    fill(tmp_path, "a")
    snapshots(tmp_path).pop().unlink()
    assert [entry["path"] for entry in reelcache.verify(tmp_path)["damage"]] == ["datasets/clips"]


def test_a_long_row_is_read_many_chunks_at_a_time_and_each_is_still_checked():
    rows = [np.random.default_rng(n).integers(0, 256, (n, 256), np.uint8) for n in (160, 7)]
    layout = ArrayLayout.of("a", rows)
    intact, reads = b"".join(encode_array(layout, rows)[layout.shard_path]), []

    def read(stored):
        def read_at(buffers, offset):
            reads.append(file := io.BytesIO(stored[offset:]))
            return sum(map(file.readinto, buffers))

        ShardReader(layout, read_at, "a").read_into(0, out := np.empty(rows[0].size, np.uint8))
        return out.tobytes()

    assert read(intact) == rows[0].tobytes() and len(reads) == 1
    stride = layout.chunk_bytes + 4
    for at in (3 * stride, 4 * stride - 1):  # in the data, and in the checksum
        for wrong in (bytes([intact[at] ^ 1]), bytes(4 * stride)):
            with pytest.raises(DamageError, match="chunk 3 of a"):
                read(intact[:at] + wrong + intact[at + len(wrong) :])
    with pytest.raises(DamageError, match="chunk 9 of a"):
        read(intact[: 10 * stride - 1])
