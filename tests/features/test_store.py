import json
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import reelcache
from reelcache.features.common.errors import AbsentError, UsageError
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import DatasetWriter, Store, part_writer
from reelcache.features.store.parts import DTYPES
from tests.features.stores import files_of, fill, media, part_folders, served, true_row


def write(store, rows, name="d"):
    with DatasetWriter(Store.create(store), name, media(rows)) as writer:
        writer.add_stage("s", {})
        for id, row in rows.items():
            writer.add("s", id, row if isinstance(row, Absent | dict) else {"features": row})
    return reelcache.open(store).dataset(name)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=12) | st.just([5] * 9),
    inner=st.sampled_from([(), (1,), (3, 5), (700,)]),
    dtype=st.sampled_from(sorted(DTYPES)),
    part_rows=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_direct_reads_and_zarr_both_give_what_was_written(
    tmp_path_factory, lengths, inner, dtype, part_rows, seed
):
    store, random = tmp_path_factory.mktemp("store"), np.random.default_rng(seed)
    rows = {
        str(i): random.integers(0, 99, (n, *inner)).astype(dtype) for i, n in enumerate(lengths)
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part_writer, "PART_ROWS", part_rows)
        feature = write(store, rows)["s"]

    ids = random.choice(list(rows), 20).tolist()
    batch = feature.batch(ids)
    assert batch.dtype == dtype
    assert feature.lengths(ids).tolist() == [len(rows[id]) for id in ids]
    for padded, id in zip(batch, ids, strict=True):
        np.testing.assert_array_equal(padded[: len(rows[id])], rows[id])
        assert not padded[len(rows[id]) :].any()
    np.testing.assert_array_equal(feature.concatenated(ids), np.concatenate([rows[i] for i in ids]))

    by_zarr = {}
    for folder in part_folders(store, "s"):
        group = zarr.open(folder, mode="r")
        manifest, values = group.attrs["part"], group["features"][:]
        offsets = manifest["arrays"][0]["offsets"]
        items = np.split(values, offsets[1:-1]) if offsets else values
        by_zarr |= dict(zip(manifest["keys"], items, strict=True))
    for id, key in reelcache.open(store).dataset("d").keys("s").items():
        np.testing.assert_array_equal(by_zarr[key], rows[id])


def test_large_rows_are_read_rightly_by_several_threads(tmp_path):
    rows = {str(i): np.full((8, 16, 2048), i, np.float16) for i in range(24)}
    ids = np.random.default_rng(0).permutation(list(rows)).tolist()
    np.testing.assert_array_equal(write(tmp_path, rows)["s"].batch(ids), [rows[id] for id in ids])


def test_a_batchs_memory_is_reused_only_once_no_view_of_it_is_left(tmp_path):
    feature = write(tmp_path, {str(i): np.full((8, 2**18), i, np.float16) for i in range(2)})["s"]
    view = feature.batch("0")[0, 1:].T
    address = view.ctypes.data - 2**19
    assert feature.batch("1").ctypes.data != address
    assert not view.any()
    del view
    assert feature.batch("1").ctypes.data == address


def test_zeros_are_stored_but_absent_and_unknown_ids_raise(tmp_path):
    feature = write(tmp_path, {"zero": np.zeros(3, "f2"), "mute": Absent("it has no sound")})["s"]
    assert feature["zero"].tolist() == [0, 0, 0]
    assert feature.ids == ["zero"]
    with pytest.raises(AbsentError, match="no sound"):
        feature.batch(["zero", "mute"])
    with pytest.raises(KeyError, match="'other' has no s"):
        feature["other"]
    with pytest.raises(reelcache.Error, match="Ids are text"):
        feature[12]
    gaps = feature.gaps(["zero", "mute", "other"])
    assert {id: type(gap) for id, gap in gaps.items()} == {"mute": Absent, "other": Failure}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused(tmp_path, dtype, value):
    with pytest.raises(UsageError, match="not finite"):
        write(tmp_path, {"a": np.array([1, value], dtype)})
    largest = np.array([np.finfo(dtype).max, np.finfo(dtype).min], dtype)
    np.testing.assert_array_equal(write(tmp_path, {"a": largest})["s"]["a"], largest)


@pytest.mark.parametrize(
    "second",
    [np.ones((2, 4), "f2"), np.ones((2, 3), "f4"), {"other": np.ones((2, 3), "f2")}],
)
def test_a_row_unlike_those_already_stored_is_refused(tmp_path, second):
    write(tmp_path, {"a": np.ones((2, 3), "f2")})
    with pytest.raises(UsageError, match="the stage's are"):
        write(tmp_path, {"b": second})


@pytest.mark.parametrize(
    "row", [np.array(["text"]), np.ones(2, ">f4"), np.array(1.0), {"../up": np.ones(1)}, {}]
)
def test_rows_that_are_not_plain_arrays_are_refused(tmp_path, row):
    with pytest.raises(UsageError, match="Cannot store s of 'a'"):
        write(tmp_path, {"a": row})


def test_a_buffer_may_be_reused_after_it_is_added(tmp_path):
    buffer = np.zeros(3, np.float32)
    with DatasetWriter(Store.create(tmp_path), "d", media("ab")) as writer:
        writer.add_stage("s", {})
        for value, id in enumerate("ab"):
            buffer[:] = value
            writer.add("s", id, {"features": buffer})
    assert reelcache.open(tmp_path).dataset("d")["s"].batch("ab")[:, 0].tolist() == [0, 1]


def test_the_widest_row_makes_a_part_of_under_twenty_files(tmp_path):
    write(tmp_path, {id: {f"a{i}": np.ones(len(id)) for i in range(9)} for id in ("a", "bb")})
    assert len(files_of(part_folders(tmp_path, "s")[0])) == 19


def test_reading_creates_and_changes_nothing(tmp_path):
    with pytest.raises(UsageError, match="no store"):
        reelcache.open(tmp_path / "mistyped")
    assert not (tmp_path / "mistyped").exists()
    fill(tmp_path, "ab")
    before = files_of(tmp_path)
    assert served(tmp_path, "ab") == {"a", "b"}
    reelcache.ls(tmp_path), reelcache.verify(tmp_path), reelcache.gc(tmp_path)
    assert files_of(tmp_path) == before


def test_a_store_is_not_made_among_other_files(tmp_path):
    (tmp_path / "holiday.mp4").write_bytes(b"mine")
    with pytest.raises(UsageError, match=r"holiday\.mp4"):
        Store.create(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    fill(tmp_path, "a")
    metadata = json.loads((tmp_path / "zarr.json").read_text())
    metadata["attributes"]["reelcache"]["format"] = 2
    (tmp_path / "zarr.json").write_text(json.dumps(metadata))
    for use in (reelcache.open, Store.create):
        with pytest.raises(UsageError, match=r"format 2.*Upgrade"):
            use(tmp_path)


def test_mistyped_names_get_the_nearest_right_one(tmp_path):
    fill(tmp_path, "a")
    store = reelcache.open(tmp_path)
    with pytest.raises(reelcache.Error, match="Did you mean 'clips'"):
        store.dataset("clip")
    with pytest.raises(reelcache.Error, match="Did you mean 'motion'"):
        store.dataset("clips")["moton"]
    with pytest.raises(reelcache.Error, match=r"Did you mean 'motion\.boxes'"):
        store.dataset("clips")["motion.box"]


@settings(max_examples=20)
@given(name=st.text(min_size=1, max_size=12) | st.sampled_from(["..", "../x", "A", "a%41", "=41"]))
def test_any_dataset_name_stays_inside_the_store(tmp_path_factory, name):
    outer = tmp_path_factory.mktemp("names")
    fill(outer / "store", "a", name=name)
    assert reelcache.open(outer / "store").datasets == [name]
    assert [path.name for path in outer.iterdir()] == ["store"]
    assert len(list((outer / "store" / "datasets").iterdir())) == 1


def test_a_link_cannot_lead_a_write_out_of_the_store(tmp_path):
    fill(tmp_path / "store", "a")
    (tmp_path / "home").mkdir()
    (tmp_path / "store" / "audio").symlink_to(tmp_path / "home")
    with pytest.raises(reelcache.Error, match="link out of the store"):
        fill(tmp_path / "store", "a", stage="audio")
    assert not list((tmp_path / "home").iterdir())


def test_a_dataset_survives_pickling(tmp_path):
    fill(tmp_path, "ab")
    data = reelcache.open(tmp_path).dataset("clips")
    data["motion"]["a"]
    copy = pickle.loads(pickle.dumps(data))
    np.testing.assert_array_equal(copy["motion"]["b"], true_row("b")["features"])


def test_the_lowest_part_wins_unless_another_is_pinned(tmp_path):
    fill(tmp_path, "a")
    store = Store.open(tmp_path)
    data = store.dataset("clips")
    pin, [key], [first] = data.pin(), data.keys("motion").values(), part_folders(tmp_path)
    writer = store.part_writer("motion", data.stages["motion"].fingerprint)
    writer.add(key, true_row("a", version=1))
    writer.flush()
    [second] = set(part_folders(tmp_path)) - {first}
    second.rename(second.with_name("0"))

    assert served(tmp_path, "a", version=1) == {"a"}
    np.testing.assert_equal(store.dataset("clips", pin)["motion"]["a"], true_row("a")["features"])


def test_reading_and_listing_never_import_torch(tmp_path):
    fill(tmp_path, "a")
    program = (
        "import sys, reelcache, reelcache.pipelines.cli\n"
        "reelcache.open(sys.argv[1]).dataset('clips')['motion']['a']; reelcache.ls(sys.argv[1])\n"
        "assert not {'torch', 'zarr', 'dask'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_a_finished_row_is_written_in_time_though_no_other_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr(part_writer, "PART_SECONDS", 0.05)
    store = Store.create(tmp_path)
    writer = store.part_writer("s", "f")
    for key in "ab":
        writer.add(key, {"features": np.ones(2)})
        deadline = time.monotonic() + 30
        while key not in store.rows("s", "f"):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert {part.provenance["reelcache"] for part in store.rows("s", "f").parts} == {
        reelcache.__version__
    }
