import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.datasets import read_annotations, read_questions
from reelcache.features.datasets.splitting import split_notes, with_splits
from tests.features.published import write_rows


def sides(folder, rows, contents):
    for name, content in contents.items():
        (folder / name).write_text(str(content))
    source = read_questions(write_rows(folder / "t.csv", rows))
    return [question.split for question in source.annotations.questions.values()]


def test_bytes_decide_a_split_and_names_do_not(tmp_path):
    contents = {f"{copy}{n}.mp4": n for copy in "ab" for n in range(30)}
    found = sides(tmp_path, [["video", "label"], *([name, "x"] for name in contents)], contents)
    assert found[:30] == found[30:] and 3 <= found[:30].count("val") <= 9
    renamed = {f"c{n}.mp4": n for n in range(30)}
    rows = [["video", "label"], *([name, "x"] for name in renamed)]
    assert sides(tmp_path, rows, renamed) == found[:30]


def test_a_given_split_that_shares_bytes_or_a_group_says_so(tmp_path):
    rows = [["video", "label", "split", "group"]]
    rows += [["a.mp4", "x", "train", ""], ["b.mp4", "x", "val", ""]]
    rows += [["c.mp4", "x", "train", "Ann"], ["d.mp4", "x", "val", "ann"]]
    digests = {
        f"{name}.mp4": {"video": digest} for name, digest in zip("abcd", "0012", strict=True)
    }
    notes = split_notes(read_annotations(write_rows(tmp_path / "t.csv", rows)).annotations, digests)
    assert notes[-1].endswith("(2): b.mp4, group ann.")


def test_a_made_split_says_that_folds_take_its_place(tmp_path):
    rows = [["video", "label"], *([f"{n}.mp4", "xy"[n % 2]] for n in range(10))]
    [note] = split_notes(read_annotations(write_rows(tmp_path / "t.csv", rows)).annotations, {})
    assert "to val. Cross-validation" in note


@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from(["", "", "g", "h", "i"]))))
def test_no_file_and_no_group_is_on_both_sides(rows):
    """Each row is a box or a segment of its file."""
    questions = [Question(str(n), "", "", (str(n),), group=g) for n, (_, g) in enumerate(rows)]
    digests = {str(n): {"video": f"{file:x}"} for n, (file, _) in enumerate(rows)}
    annotations = Annotations(
        "media", {id: Media(id) for id in digests}, {q.id: q for q in questions}
    )
    split = with_splits(annotations, digests)
    train, val = (
        {x for q in split.split(name) for x in rows[int(q.id)]} for name in ("train", "val")
    )
    assert train & val <= {""} and bool(train) == bool(rows)


def test_a_copy_of_a_video_with_a_given_split_follows_it():
    rows = [Question(str(n), "test" * (n < 10), "", (str(n),)) for n in range(30)]
    digests = {str(n): {"video": str(n % 20)} for n in range(30)}
    annotations = Annotations("media", {id: Media(id) for id in digests}, {q.id: q for q in rows})
    tested = with_splits(annotations, digests).split("test")
    assert [int(q.id) for q in tested] == [*range(10), *range(20, 30)]


@pytest.mark.parametrize(
    ("names", "split"),
    [
        (["val.csv"], "val"),
        (["train.csv"], ""),
        (["train.csv", "val.csv"], "train"),
        (["test_run.csv", "train_other.csv"], ""),
        (["Test_action.csv", "Train_action.csv"], "test"),
    ],
)
def test_a_file_named_alone_keeps_the_split_of_its_name(tmp_path, names, split):
    for name in names:
        write_rows(tmp_path / name, [["video", "label"], ["a", "x"]])
    assert read_annotations(tmp_path / names[0]).annotations.questions["a"].split == split
