import shutil

import numpy as np
import pytest

import reelcache
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.store import DatasetWriter, Store
from tests.features.stores import files_of, fill, served, snapshots, true_row


def merge_into(target, *stores):
    for store in stores:
        shutil.copytree(store, target, dirs_exist_ok=True)


def test_more_items_and_stages_extend_a_name_and_change_no_file(tmp_path):
    fill(tmp_path, "ab")
    before = files_of(tmp_path)
    fill(tmp_path, "bc")
    fill(tmp_path, "a", stage="audio")
    assert reelcache.open(tmp_path).dataset("clips").ids == ["a", "b", "c"]
    assert served(tmp_path, "abc") == set("abc")
    assert served(tmp_path, "abc", stage="audio") == {"a"}
    assert before.items() <= files_of(tmp_path).items()


def test_adding_nothing_writes_nothing(tmp_path):
    fill(tmp_path, "ab")
    before = files_of(tmp_path)
    fill(tmp_path, "ab")
    assert files_of(tmp_path) == before


def test_other_settings_need_replace_and_old_snapshots_stay_readable(tmp_path):
    fill(tmp_path, "ab")
    pin = reelcache.open(tmp_path).dataset("clips").pin()
    with pytest.raises(UsageError, match=r"setting: 0 → 1.*--replace"):
        fill(tmp_path, "ab", setting=1, version=1)
    fill(tmp_path, "a", setting=1, version=1, replace=True)
    assert served(tmp_path, "ab", version=1) == {"a"}
    old = reelcache.open(tmp_path).dataset("clips", pin)
    np.testing.assert_array_equal(old["motion"]["b"], true_row("b")["features"])


def test_sources_that_were_added_apart_merge_into_their_union(tmp_path):
    for ids in ("ab", "bc", "d"):
        fill(tmp_path / ids, ids, add=True)
        merge_into(tmp_path / "all", tmp_path / ids)
    ids = reelcache.open(tmp_path / "all").dataset("clips").ids
    assert sorted(ids) == [*"abcd"]
    assert served(tmp_path / "all", ids) == set(ids)


def test_a_change_on_one_side_of_a_fork_wins_over_what_the_other_inherited(tmp_path):
    left, right = tmp_path / "left", tmp_path / "right"
    fill(left, "ab")
    merge_into(right, left)
    fill(left, "a", version=1)
    fill(right, "c")
    merge_into(left, right)
    assert served(left, "a", version=1) == {"a"}
    assert served(left, "bc") == {"b", "c"}


def test_a_replacement_wins_over_a_copy_that_went_on_with_the_old_settings(tmp_path):
    left, right = tmp_path / "left", tmp_path / "right"
    fill(left, "a")
    merge_into(right, left)
    fill(left, "a", setting=1, version=1, replace=True)
    fill(right, "b")
    merge_into(left, right)
    assert served(left, "ab", version=1) == {"a"}


@pytest.mark.parametrize(("setting", "cause"), [(1, "settings of stage motion"), (0, "item a")])
def test_heads_that_conflict_are_refused_until_replace(tmp_path, setting, cause):
    left, right = tmp_path / "left", tmp_path / "right"
    fill(left, "a")
    fill(right, "a", setting=setting, version=1)
    merge_into(left, right)
    with pytest.raises(UsageError, match=cause):
        reelcache.open(left).dataset("clips")
    with pytest.raises(UsageError, match="--replace"):
        fill(left, "a")
    fill(left, "a", replace=True)
    assert served(left, "a") == {"a"}


def test_a_lost_snapshot_in_the_middle_does_not_revive_its_parent(tmp_path):
    fill(tmp_path, "a")
    first = snapshots(tmp_path)
    fill(tmp_path, "a", version=1)
    [middle] = snapshots(tmp_path) - first
    fill(tmp_path, "b")
    middle.unlink()
    assert served(tmp_path, "a", version=1) == {"a"}
    assert [entry["path"] for entry in reelcache.verify(tmp_path)["damage"]] == [
        f"datasets/clips/{middle.name}"
    ]


def ask_about(store, questions, stage="text"):
    rows = {
        id: Question(id, "train", text, (video,), ("yes", "no"), 0, origin="questions.csv")
        for id, (video, text) in questions.items()
    }
    annotations = Annotations("choices", {v: Media(v) for v, _ in questions.values()}, rows)
    with DatasetWriter(Store.create(store), "clips", annotations) as writer:
        writer.add_stage(stage, {}, per="text")
        for text in annotations.texts():
            writer.add(stage, text.id, true_row(text.joined))
    return reelcache.open(store).dataset("clips")


def test_a_row_deleted_from_its_file_leaves_the_dataset(tmp_path):
    ask_about(tmp_path, {"1": ("a", "why"), "2": ("b", "how")})
    data = ask_about(tmp_path, {"1": ("a", "why")})
    assert list(data.annotations.questions) == ["1"]
    assert data["text"].ids == ["1/0", "1/1"]


def test_a_reworded_question_loses_the_rows_of_stages_that_were_not_rerun(tmp_path):
    ask_about(tmp_path, {"1": ("a", "why"), "2": ("a", "how")})
    data = ask_about(tmp_path, {"1": ("a", "why not"), "2": ("a", "how")}, stage="parses")
    assert data["text"].ids == ["2/0", "2/1"]


def test_a_stage_added_on_one_fork_is_not_served_for_what_the_other_reworded(tmp_path):
    left, right = tmp_path / "left", tmp_path / "right"
    ask_about(left, {"1": ("a", "why"), "2": ("a", "how")})
    merge_into(right, left)
    ask_about(left, {"1": ("a", "why not"), "2": ("a", "how")})
    ask_about(right, {"1": ("a", "why"), "2": ("a", "how")}, stage="parses")
    merge_into(left, right)
    data = reelcache.open(left).dataset("clips")
    assert data["parses"].ids == ["2/0", "2/1"]
    np.testing.assert_array_equal(data["text"]["1/0"], true_row("why not yes")["features"])
