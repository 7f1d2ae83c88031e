"""ls, copy, gc and erase."""

import itertools
import json
import os
import shutil
import time
from functools import partial

import pytest

import reelcache
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import StoreError, UsageError
from reelcache.features.store import DatasetWriter, Store
from reelcache.features.store.storage import LocalStorage
from tests.conftest import ROOT
from tests.features.stores import files_of, fill, flip_bit, media, part_folders, served, true_row
from tests.pipelines import toy
from tests.pipelines.toy import check_rows, true_features, write_files, write_recipe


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


def has_bytes(store, array):
    return any(array.tobytes()[:64] in content for content in files_of(store).values())


def test_gc_frees_a_datasets_rows_but_those_of_any_version_of_another(source):
    fill(source, "cq", name="third")
    pin = reelcache.open(source).dataset("third").pin()
    fill(source, "cq", name="third", version=1, replace=True)
    before = files_of(source)
    reasons = [entry["reason"] for entry in reelcache.gc(source, datasets=["clips"])["entries"]]
    assert [reason.split(" that")[0] for reason in reasons] == ["named dataset", "2 rows", "1 rows"]
    assert files_of(source) == before

    reelcache.gc(source, datasets=["clips"], yes=True)
    assert [id for id in "abcz" if has_bytes(source, true_row(id)["features"])] == [*"acz"]
    assert served(source, "az", name="other") == set("az")
    old = reelcache.open(source).dataset("third", pin)["motion"]
    assert (old["c"] == true_row("c")["features"]).all()
    assert reelcache.verify(source)["ok"]
    assert [entry["stage"] for entry in reelcache.ls(source)["fingerprints"]] == ["motion"]


def test_rows_of_no_dataset_go_only_as_orphans(source):
    store = Store.open(source)
    writer = store.part_writer("motion", store.dataset("other").stages["motion"].fingerprint)
    writer.add("of an extraction that is running", true_row("y"))
    writer.flush()
    reelcache.gc(source, datasets=["other"], yes=True)
    assert has_bytes(source, true_row("y")["features"])
    reelcache.gc(source, orphans=True, yes=True)
    assert not has_bytes(source, true_row("y")["features"])
    assert served(source, "abc") == set("abc")


def test_gc_frees_nothing_while_it_cannot_tell_what_another_dataset_uses(source):
    [snapshot] = (source / "datasets" / "other").glob("*.snapshot")
    flip_bit(snapshot, 5)
    before = files_of(source)
    with pytest.raises(StoreError, match="verify --repair"):
        reelcache.gc(source, datasets=["clips"], yes=True)
    assert files_of(source) == before
    reelcache.gc(source, datasets=["other"], yes=True)
    assert served(source, "abc") == set("abc")


def killed_copies(store, command, monkeypatch):
    """Copies of the store, on which the command was stopped before each of its changes in turn."""
    for allowed in itertools.count():
        copy, changes = shutil.copytree(store, f"{store}-{allowed}"), itertools.count(-allowed)

        def dying(change, *arguments, changes=changes):
            if next(changes) >= 0:
                raise KeyboardInterrupt
            change(*arguments)

        with monkeypatch.context() as patch:
            for name in ("write", "remove"):
                change = getattr(LocalStorage, name)
                patch.setattr(LocalStorage, name, lambda *given, f=change: dying(f, *given))
            try:
                command(copy)
            except KeyboardInterrupt:
                pass
            else:
                assert allowed > 5
                return
        yield copy


def test_a_killed_gc_loses_nothing_else_and_can_be_run_again(source, monkeypatch):
    fill(source, "q", name="third")
    audio = "audio/" + reelcache.open(source).dataset("clips").stages["audio"].fingerprint
    gc = partial(reelcache.gc, datasets=["clips", "third"], fingerprints=[audio], yes=True)
    for store in killed_copies(source, gc, monkeypatch):
        assert served(store, "az", name="other") == set("az")
        gc(store)
        assert reelcache.open(store).datasets == ["other"] and reelcache.verify(store)["ok"]
        assert served(store, "az", name="other") == set("az")
        assert [id for id in "abcqz" if has_bytes(store, true_row(id)["features"])] == [*"az"]
    with pytest.raises(UsageError, match="Did you mean 'clips'"):
        reelcache.gc(source, datasets=["clip"], yes=True)


@pytest.fixture
def extract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "clips", "abc")
    return partial(
        reelcache.extract_features, store="store", recipe=write_recipe(tmp_path), gpus="none"
    )


def test_erase_takes_a_video_from_every_stage_segment_dataset_and_version(extract, tmp_path, cli):
    store, table = tmp_path / "store", tmp_path / "clips" / "cuts.csv"
    extract("clips")
    shutil.copy("clips/a.mp4", "clips/twin.mp4")
    table.write_text("video,start,end\ntwin.mp4,0,5\ntwin.mp4,5,9\nb.mp4,0,5\n")
    extract(table)
    table.write_text("video,start,end\nb.mp4,0,5\n")
    extract(table)
    (tmp_path / "clips" / "twin.mp4").unlink()
    reelcache.copy(store, "backup")
    (tmp_path / "run").mkdir()
    reelcache.open(store).dataset("cuts").protect(tmp_path / "run")
    rows = [true_features(b"a"), -true_features(b"a"), true_features(b"a", 3.0)]
    before, command = files_of(store), ["erase", store, "--dataset", "clips", "--id", "a.mp4"]
    shown = cli(*command).stdout
    assert "twin.mp4#t=5,9" in shown and str(tmp_path / "run") in shown and "backups" in shown
    assert files_of(store) == before and all(has_bytes(store, row) for row in rows)

    assert list(json.loads(cli(*command, "--yes", "--json").stdout)["rows"].values()) == [3] * 3
    assert reelcache.verify(store)["ok"]
    assert extract("clips")["stages"]["bytes"].items() >= {"computed": 0, "absent": 1}.items()
    reelcache.gc(store, orphans=True, yes=True)
    reelcache.copy("backup", store)
    assert not any(has_bytes(store, row) for row in rows)
    assert check_rows(store) == {"b.mp4", "c.mp4"}
    with pytest.raises(reelcache.Error, match="it was erased"):
        reelcache.open(store).dataset("clips")["other"]["a.mp4"]


def test_copy_brings_no_row_of_an_erased_video_under_any_stage(extract):
    extract("clips", stages=["bytes"])
    reelcache.copy("store", "laptop")
    twin = {"twin.extractor": f"{toy.__file__}:Bytes"}  # the same rows, under another name
    extract("clips", store="laptop", stages=["other"])
    extract("clips", store="another", stages=["twin"], settings=twin)
    reelcache.erase("store", files=["clips/a.mp4"], yes=True)
    for origin in ("laptop", "another"):
        assert not reelcache.copy(origin, "store")["failures"]
    assert not any(has_bytes("store", true_features(b"a", scale)) for scale in (1.0, 3.0))
    assert has_bytes("store", true_features(b"b", 3.0)) and reelcache.verify("store")["ok"]


def test_an_id_that_stood_for_two_files_is_refused_and_each_can_be_named(extract, tmp_path):
    extract("clips", stages=["bytes"])
    (tmp_path / "clips" / "a.mp4").write_bytes(b"another person")
    extract("clips", stages=["bytes"])
    with pytest.raises(UsageError, match="several files") as refusal:
        reelcache.erase("store", datasets=["clips"], ids=["a.mp4"], yes=True)
    reelcache.erase(
        "store", digests=[str(refusal.value).split("--digest ")[1].split()[0]], yes=True
    )
    assert not has_bytes("store", true_features(b"a"))
    assert has_bytes("store", true_features(b"another person"))
    reelcache.erase("store", files=["clips/a.mp4"], yes=True)
    assert not has_bytes("store", true_features(b"another person"))
    for wrong in ({}, {"ids": ["b.mp4"]}, {"datasets": ["clips"], "ids": ["d"]}, {"files": ["d"]}):
        with pytest.raises(UsageError):
            reelcache.erase("store", **wrong, yes=True)


def test_a_killed_erase_of_imported_rows_can_be_run_again(source, monkeypatch):
    erase = partial(reelcache.erase, datasets=["clips"], ids=["a"], yes=True)
    for store in killed_copies(source, erase, monkeypatch):
        assert served(store, "bc") == set("bc")
        erase(store)
        assert not has_bytes(store, true_row("a")["features"])
        assert served(store, "abc") == set("bc") and served(store, "az", name="other") == {"z"}
        assert reelcache.verify(store)["ok"]


def test_an_imported_row_that_another_video_has_too_stays_until_both_are_named(tmp_path):
    with DatasetWriter(Store.create(tmp_path), "clips", media("ab")) as writer:
        writer.add_stage("captions", {})
        for id in "ab":
            writer.add("captions", id, true_row("a dog"))
    result = reelcache.erase(tmp_path, datasets=["clips"], ids=["a"], yes=True)
    assert (result["rows"], result["shared_with"]) == ({}, ["b in clips"])
    reelcache.erase(tmp_path, datasets=["clips"], ids=["a", "b"], yes=True)
    assert not has_bytes(tmp_path, true_row("a dog")["features"])


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_video_can_be_erased_from_a_released_store(release, tmp_path):
    store = shutil.copytree(ROOT / "tests" / "fixtures" / release / "store", tmp_path / "store")
    before = reelcache.open(store).dataset("choices")["motion"]
    first, *others = before.ids
    row, kept = before[first], before.batch(others)
    reelcache.erase(store, datasets=["choices"], ids=[first], yes=True)
    after = reelcache.open(store).dataset("choices")["motion"]
    assert not has_bytes(store, row) and (after.batch(others) == kept).all()
    assert reelcache.verify(store)["ok"]


@pytest.mark.parametrize("number", [1, 2])
def test_ls_gives_each_datasets_format(number, tmp_path):
    fixture = ROOT / "tests" / "fixtures" / f"format-{number}" / "store"
    store = shutil.copytree(fixture, tmp_path / "store")
    assert reelcache.ls(store)["format"] == number
    fill(store, "a", name="new")
    datasets = reelcache.ls(store)["datasets"]
    assert (datasets["choices"]["format"], datasets["new"]["format"]) == (number, 3)
