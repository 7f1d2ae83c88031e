import csv
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest

from reelcache.features.annotations import MediaFiles
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import read_pickle
from reelcache.features.datasets import read_questions, read_source
from tests.features.published import (
    NEXTQA_HEADER,
    nextqa_rows,
    touch,
    write_causal_vidqa,
    write_json,
    write_nextqa,
    write_pacs,
    write_rows,
)


def test_published_nextqa_has_its_known_sizes(shared):
    source = read_source(shared / "nextqa", shared / "videos")
    annotations = source.annotations
    assert Counter(q.split for q in annotations.questions.values()) == {"val": 4996, "test": 8564}
    assert (annotations.kind, len(annotations.media)) == ("nextqa", 1570)
    assert source.files == {"6037747123": MediaFiles(shared / "videos" / "6037747123.mp4")}
    assert any("none" in question.choices for question in annotations.questions.values())


@pytest.mark.parametrize(
    "path", ["4010069381.mp4", "0101/4010069381.mp4", "NExTVideo/0101/4010069381.MP4"]
)
def test_nextqa_videos_are_found_flat_or_mapped_below_the_folder(tmp_path, path):
    write_nextqa(tmp_path / "dataset" / "nextqa", val=["4010069381", "7"])
    touch(tmp_path, path, "._4010069381.mp4", "4010069381.wav")
    source = read_source(tmp_path)
    assert source.files == {"4010069381": MediaFiles(tmp_path / path)}
    assert source.annotations.media["4010069381"].path == path


def test_the_map_settles_between_two_videos_of_one_name(tmp_path):
    write_nextqa(tmp_path, val=["5"])
    touch(tmp_path, "v/0001/5.mp4", "v/0002/5.mp4")
    with pytest.raises(UsageError, match=r"any of v/0001/5\.mp4, v/0002/5\.mp4"):
        read_source(tmp_path)
    write_json(tmp_path / "map_vid_vidorID.json", {"5": "0002/5"})
    assert read_source(tmp_path).files["5"].video == tmp_path / "v/0002/5.mp4"


def test_circulating_nextqa_copies_read_as_the_original(tmp_path):
    rows = nextqa_rows(["4010069381", "4882821564"])
    copies = {
        "original": [NEXTQA_HEADER, *rows],
        "indexed": [["", *NEXTQA_HEADER], *([n, *row] for n, row in enumerate(rows))],
        "texts": [
            ["video_id", *NEXTQA_HEADER[1:]],
            *([*row[:5], row[8 + row[5]], *row[6:]] for row in rows),
        ],
        "floats": [NEXTQA_HEADER, *([f"{r[0]}.0", *r[1:5], f"{r[5]}.0", *r[6:]] for r in rows)],
    }
    original, *others = (
        read_questions(write_rows(tmp_path / name / "val.csv", copy)).annotations
        for name, copy in copies.items()
    )
    assert original.questions["4882821564_1"].answer == 3
    assert original.questions["4882821564_1"].split == "val"
    assert others == [original] * 3


def test_text_answers_of_the_real_val_file_differ_only_where_a_choice_repeats(shared, tmp_path):
    with (shared / "nextqa" / "val.csv").open() as file:
        header, *rows = csv.reader(file)
    write_rows(tmp_path / "val.csv", [header, *([*r[:5], r[8 + int(r[5])], *r[6:]] for r in rows)])
    original = read_questions(shared / "nextqa" / "val.csv").annotations.questions
    for id, question in read_questions(tmp_path).annotations.questions.items():
        assert question.choices[question.answer] == question.choices[original[id].answer]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, "4.01007E+09", "row 3: a spreadsheet has rounded"),
        (5, 5, "row 3: answer 5 is out of range"),
        (6, 0, "row 3: question 1_0 is also in val.csv, row 2"),
        (7, "XY", "row 3: its type is 'XY'"),
        (12, "", "row 3: it has 4 choices"),
    ],
)
def test_a_bad_nextqa_row_is_named(tmp_path, column, value, message):
    rows = nextqa_rows(["1"])
    rows[1][column] = value
    with pytest.raises(UsageError, match=message):
        read_questions(write_rows(tmp_path / "val.csv", [NEXTQA_HEADER, *rows]))


def test_published_pacs_with_its_traps(shared):
    source = read_source(shared / "pacs")
    questions, media = source.annotations.questions, source.annotations.media
    assert Counter((q.split, q.type, q.answer) for q in questions.values()) == {
        ("train", "qa", 0): 5553,
        ("train", "qa", 1): 5491,
        ("train", "material", 0): 1725,
        ("train", "material", 1): 1735,
        ("val", "qa", 0): 601,
        ("val", "qa", 1): 591,
        ("val", "material", 0): 223,
        ("val", "material", 1): 221,
        ("test", "qa", None): 1164,
        ("test", "material", 0): 224,
        ("test", "material", 1): 221,
    }
    assert len(media) == 1526
    assert media["object0000"].box == (628 / 1280, 291 / 720, 1079 / 1280, 659 / 720)
    assert media["object1457"].labels == ("",)
    pairs = {question.media for question in questions.values()}
    assert {("object0034", "object0068"), ("object0068", "object0034")} <= pairs
    listed = json.loads((shared / "pacs/json/questions.json").read_bytes())
    qa = [question for question in questions.values() if question.type == "qa"]
    assert sum(q.text != listed[q.id.partition("/")[2]]["question"] for q in qa) == 53
    assert "23 objects have no source video" in source.notes[0]
    assert "285 train, 49 val, 21 test" in source.notes[0]


def test_pacs_files_come_from_the_published_folders(tmp_path):
    write_pacs(tmp_path)
    touch(tmp_path, "videos/object0000.mp4", "midframes/object0000.png")
    touch(tmp_path, "audio44100/object0001.wav", "frame_with_box/object0002.png")
    expected = {
        "object0000": MediaFiles(
            tmp_path / "videos/object0000.mp4", tmp_path / "midframes/object0000.png"
        ),
        "object0001": MediaFiles(audio=tmp_path / "audio44100/object0001.wav"),
    }
    assert read_source(tmp_path).files == read_source(tmp_path / "json").files == expected
    assert list(read_source(tmp_path, tmp_path / "videos").files) == ["object0000"]


def test_pacs_boxes_outside_the_frame_are_named(tmp_path):
    file = write_pacs(tmp_path) / "json" / "objects.json"
    objects = json.loads(file.read_text())
    objects["object0000"]["bounding_box"] = [640, 0, 1400, 720]
    objects["object0001"]["bounding_box"] = [1300, 0, 1400, 720]
    write_json(file, objects)
    source = read_source(tmp_path)
    assert source.annotations.media["object0000"].box == (0.5, 0, 1, 1)
    assert source.notes[0].endswith("clipped to it (1): object0000.")
    assert source.notes[1].endswith("outside the frame (1): object0001.")


def test_pacs_test_labels_are_the_users_to_give(tmp_path):
    write_pacs(tmp_path)
    id = "object0002_object0003/question0001"
    assert read_source(tmp_path).annotations.questions[id].answer is None
    labels = write_json(tmp_path / "l.json", {"object0002_object0003": {"question0001": 1}})
    assert read_source(tmp_path, labels=labels).annotations.questions[id].answer == 1
    labels.rename(tmp_path / "json" / "test_labels.json")
    assert read_source(tmp_path).annotations.questions[id].answer == 1
    write_json(labels, {"object0003_object0002": {"question0001": {"label": 1}}})
    with pytest.raises(UsageError, match="not a row of the test split"):
        read_source(tmp_path, labels=labels)


def test_causal_vidqa_has_six_items_a_video_in_file_order(tmp_path):
    videos = ["z_a_000001_000011", "-b_000005_000015"]
    write_causal_vidqa(tmp_path / "data", valid=videos, test=["t_1_2"])
    touch(tmp_path, f"dataset/{videos[1]}/{videos[1]}.mp4")
    source = read_source(tmp_path)
    val = source.annotations.split("val")
    assert [q.id for q in val] == [f"{video}_{item}" for video in videos for item in range(6)]
    assert [q.answer for q in val[:6]] == [0, 1, 2, 3, 4, 0]
    assert val[3].text == val[2].text and val[3].choices != val[2].choices
    assert {q.answer for q in source.annotations.split("test")} == {None}
    assert list(source.files) == [videos[1]]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_split_file_that_names_code_is_refused_unrun(tmp_path):
    write_causal_vidqa(tmp_path, valid=["a"])
    (tmp_path / "split/valid.pkl").write_bytes(pickle.dumps([MakesFolder(tmp_path / "ran")]))
    with pytest.raises(UsageError, match=r"valid\.pkl is not a pickle of plain data.*mkdir"):
        read_source(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_are_read(tmp_path, protocol):
    matrix = np.arange(6.0).reshape(2, 3)
    arrays = [matrix, matrix.T, matrix.astype(">i2"), np.array(["ab", "c"])]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps((arrays, np.int64(7)), protocol))
    found, number = read_pickle(tmp_path / "a.pkl")
    assert [np.asarray(array).tolist() for array in found] == [a.tolist() for a in arrays]
    assert number == 7


def test_python_2s_pickles_of_weights_are_read(tmp_path):
    """As in detectron2's zoo: an OrderedDict of arrays whose bytes are a Python 2 `str`."""
    dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNtb"
    start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array = start + b"(K\x01K\x01\x85" + dtype + b"\x89U\x04\x00\x00\xc0\xbftb"
    (tmp_path / "a.pkl").write_bytes(
        b"\x80\x02ccollections\nOrderedDict\n]((U\x01w" + array + b"le\x85R."
    )
    assert np.asarray(read_pickle(tmp_path / "a.pkl")["w"]).tolist() == [-1.5]


def test_a_media_folder_holds_its_media_and_no_litter(tmp_path):
    root = tmp_path / "clips"
    wanted = ["A.MP4", "a.mkv", "a.wav", "deep/er/b.mov", "folder.mp4/c.webm"]
    litter = ["._a.mkv", ".DS_Store", "__MACOSX/a.mkv", ".trash/d.mp4", "Thumbs.db", "notes.txt"]
    touch(root, *wanted, *litter, "../elsewhere/e.mp4")
    (root / "link.mp4").symlink_to(root / "a.mkv")
    (root / "dead.mp4").symlink_to(root / "gone")
    (root / "again").symlink_to(root / "deep")
    (root / "deep" / "loop").symlink_to(root)
    (root / "more").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(root / "pipe.mp4")
    source = read_source(root)
    ids = sorted([*wanted, "link.mp4", "dead.mp4", "more/e.mp4"])
    assert list(source.annotations.media) == ids
    assert source.files == {id: MediaFiles(root / id) for id in ids}
    assert "notes.txt, pipe.mp4" in source.notes[0]


def test_a_name_that_is_not_utf8_gets_an_id_that_is(tmp_path):
    try:
        touch(tmp_path, os.fsdecode(b"caf\xe9.mp4"), "café.mp4")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    files = read_source(tmp_path).files
    assert set(files) == {"caf\\xe9.mp4", "café.mp4"}
    assert all(found.video.exists() for found in files.values())


def test_class_labels_named_train_csv_leave_a_media_folder_one(tmp_path):
    touch(tmp_path, "a.mp4")
    write_rows(tmp_path / "train.csv", [["file", "label"], ["a.mp4", "cat"]])
    source = read_source(tmp_path)
    assert source.annotations.kind == "media"
    assert "train.csv has no column video" in source.notes[0]


def test_paths_that_hold_nothing_say_so(tmp_path):
    with pytest.raises(UsageError, match="no file or folder"):
        read_source(tmp_path / "absent")
    touch(tmp_path, "questions.csv")
    with pytest.raises(UsageError, match=r"no media files.*give its path: .*questions\.csv"):
        read_source(tmp_path)
