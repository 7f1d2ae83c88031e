"""ls, copy and gc."""

import json
import os
import time
from functools import partial

import pytest

import reelcache
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.store import DatasetWriter, Store
from reelcache.features.store.storage import LocalStorage
from tests.features.stores import files_of, fill, flip_bit, part_folders, served, true_row


@pytest.fixture
def source(tmp_path):
    fill(tmp_path / "source", "ab")
    fill(tmp_path / "source", "c")
    fill(tmp_path / "source", "ab", stage="audio")
    fill(tmp_path / "source", "az", name="other")
    return tmp_path / "source"


def stored_keys(store, stage="motion"):
    opened = Store.open(store)
    return {k for s, f in opened.fingerprints() if s == stage for k in opened.rows(s, f).numbers}


def relative_files(store):
    return {path.relative_to(store): data for path, data in files_of(store).items()}


def test_ls_shows_stages_sizes_and_settings(source, cli):
    listing = json.loads(cli("ls", source, "--json").stdout)
    motion = listing["datasets"]["clips"]["stages"]["motion"]
    assert (motion["items"], motion["settings"]) == (3, {"setting": 0})
    [folder] = [entry for entry in listing["fingerprints"] if entry["stage"] == "motion"]
    assert folder["datasets"] == ["clips", "other"]
    assert folder["bytes"] == sum(
        len(d) for p in part_folders(source) for d in files_of(p).values()
    )
    assert "3 items, 4×600 float16" in cli("ls", source).stdout


def test_verify_exits_with_one_on_damage_and_two_without_a_store(source, cli, tmp_path):
    assert "intact" in cli("verify", source).stdout
    flip_bit(part_folders(source, "audio")[0] / "features" / "c.0.0.0", 0)
    assert "lost: audio of a in dataset clips" in cli("verify", source, status=1).stdout
    assert "no store" in cli("verify", tmp_path / "nothing", status=2).stderr


def test_a_whole_copy_is_the_same_files_and_a_second_copies_nothing(source, tmp_path):
    assert reelcache.copy(source, tmp_path / "copy")["rows"] == 6
    assert relative_files(tmp_path / "copy") == relative_files(source)
    assert reelcache.copy(source, tmp_path / "copy")["rows"] == 0


def test_copy_merges_into_an_existing_store(source, tmp_path):
    fill(tmp_path / "copy", "bx", add=True)
    reelcache.copy(source, tmp_path / "copy")
    assert served(tmp_path / "copy", "abcx") == set("abcx")


def test_copy_resumes_wherever_it_was_stopped(source, tmp_path, monkeypatch):
    write, allowed = LocalStorage.write, 0

    def write_some(self, path, blocks):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise StoreError("unplugged")
        write(self, path, blocks)

    for writes in range(1, len(files_of(source)), 7):
        copy, allowed = tmp_path / str(writes), writes
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="unplugged"):
            patch.setattr(LocalStorage, "write", write_some)
            reelcache.copy(source, copy)
        assert served(copy, "abc") in (set(), set("abc"))
        assert not reelcache.copy(source, copy)["failures"]
        assert relative_files(copy) == relative_files(source)


def test_copy_names_damaged_rows_and_takes_the_sound_ones(source, tmp_path):
    flip_bit(part_folders(source, "audio")[0] / "features" / "c.0.0.0", 0)
    result = reelcache.copy(source, tmp_path / "copy")
    assert [failure["id"] for failure in result["failures"]] == ["a"]
    assert served(tmp_path / "copy", "ab", stage="audio") == {"b"}
    assert not reelcache.verify(tmp_path / "copy")["damage"]


def test_a_bad_sector_in_the_source_does_not_stop_a_copy(source, tmp_path, monkeypatch):
    def unreadable(self, path):
        yield b"the start"
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(LocalStorage, "blocks", unreadable)
    assert reelcache.copy(source, tmp_path / "copy")["rows"] == 6  # row by row
    assert served(tmp_path / "copy", "abc") == set("abc")


def test_copy_mends_a_repaired_destination(source, tmp_path):
    reelcache.copy(source, tmp_path / "copy")
    flip_bit(part_folders(tmp_path / "copy", "audio")[0] / "features" / "c.0.0.0", 0)
    reelcache.verify(tmp_path / "copy", repair=True)
    assert reelcache.copy(source, tmp_path / "copy")["rows"] == 1
    assert reelcache.verify(tmp_path / "copy")["ok"]


def test_copying_a_dataset_or_a_stage_takes_no_other_rows(source, tmp_path):
    reelcache.copy(source, tmp_path / "one", datasets=["other"])
    assert reelcache.open(tmp_path / "one").datasets == ["other"]
    assert served(tmp_path / "one", "az", name="other") == set("az")
    assert len(stored_keys(tmp_path / "one")) == 2

    reelcache.copy(source, tmp_path / "two", stages=["audio"])
    assert list(reelcache.open(tmp_path / "two").dataset("clips").stages) == ["audio"]
    assert not stored_keys(tmp_path / "two")


def test_splits_can_be_copied_one_by_one(tmp_path):
    splits = {"a": "train", "b": "val", "c": "test"}
    questions = {
        id: Question(id, split, "why", (id, "a"), answer=0, origin="pairs.csv")
        for id, split in splits.items()
    }
    annotations = Annotations("pairs", {id: Media(id) for id in splits}, questions)
    with DatasetWriter(Store.create(tmp_path / "source"), "clips", annotations) as writer:
        writer.add_stage("motion", {})
        for id in splits:
            writer.add("motion", id, true_row(id))
    for split in ("train", "val"):
        reelcache.copy(tmp_path / "source", tmp_path / "copy", splits=[split])
    assert list(reelcache.open(tmp_path / "copy").dataset("clips").annotations.questions) == [*"ab"]
    assert served(tmp_path / "copy", "abc") == set("ab")
    assert len(stored_keys(tmp_path / "copy")) == 2
    with pytest.raises(UsageError, match="Did you mean 'val'"):
        reelcache.copy(tmp_path / "source", tmp_path / "copy", splits=["valid"])


def test_copy_refuses_a_conflict_before_touching_the_destination(source, tmp_path):
    fill(tmp_path / "copy", "a", setting=1, version=1)
    before = files_of(tmp_path / "copy")
    with pytest.raises(UsageError, match="Nothing was copied"):
        reelcache.copy(source, tmp_path / "copy")
    assert files_of(tmp_path / "copy") == before
    reelcache.copy(source, tmp_path / "copy", replace=True)
    assert served(tmp_path / "copy", "abc") == set("abc")


def age(folder, hours):
    then = time.time() - hours * 3600
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (then, then))


def test_gc_removes_only_abandoned_parts_and_only_when_told(source):
    fill(source, "q", name="third")
    old, recent, *_ = part_folders(source)
    for part in (old, recent):
        (part / "zarr.json").unlink()
    (source / "motion" / "notes").mkdir()
    age(source, 25)
    age(recent / "boxes", 23)
    before = files_of(source)

    listed = reelcache.gc(source)["entries"]
    assert [entry["path"] for entry in listed] == [str(old.relative_to(source))]
    assert files_of(source) == before
    reelcache.gc(source, yes=True)
    assert files_of(source) == {p: d for p, d in before.items() if not p.is_relative_to(old)}
    assert (source / "motion" / "notes").exists()


def test_gc_keeps_a_fingerprint_that_a_dataset_uses(source):
    named = "motion/" + reelcache.open(source).dataset("clips").stages["motion"].fingerprint[:12]
    with pytest.raises(UsageError, match="'other' uses"):
        reelcache.gc(source, datasets=["clips"], fingerprints=[named], yes=True)
    reelcache.gc(source, datasets=["other"], yes=True)
    assert reelcache.open(source).datasets == ["clips"]
    assert served(source, "abc") == set("abc")

    fill(source, "a", setting=1, version=1, replace=True)
    reelcache.gc(source, fingerprints=[named], yes=True)
    assert len(stored_keys(source)) == 1
    assert served(source, "ab", stage="audio") == set("ab")
    assert reelcache.verify(source)["ok"]


def test_ls_shows_each_way_in_which_a_stages_rows_were_made(source, cli):
    store = Store.open(source)
    fingerprint = store.dataset("clips").stages["audio"].fingerprint
    for ids, size in (("x", 3), ("yz", 5), ("w", 5)):
        writer = store.part_writer("audio", fingerprint, partial(dict, batch_size=size))
        for id in ids:
            writer.add(id, true_row(id))
        writer.flush()
    shown = cli("ls", source).stdout
    assert "1 rows made with: batch_size=3" in shown and "3 rows made with: batch_size=5" in shown
    assert f"reelcache={reelcache.__version__}" in shown
    assert cli("--version").stdout == f"reelcache {reelcache.__version__}\n"
