"""The files here are written with h5py alone, in the layouts that the papers' loaders read."""

import pickle

import h5py
import numpy as np
import pytest

import reelcache
from reelcache.features.captions import captions_from_row
from reelcache.features.common.errors import NotFoundError, UsageError
from reelcache.features.datasets import read_questions
from reelcache.features.exchange.halves import to_half, to_single
from reelcache.pipelines.exchange import import_features
from tests.features.published import NEXTQA_HEADER, nextqa_rows, touch, write_nextqa, write_rows
from tests.features.word_pieces import word_pieces
from tests.pipelines.feature_files import (
    VIDEOS,
    bert_features,
    causal_vidqa_files,
    noise,
    write_h5,
)


@pytest.fixture
def source(tmp_path):
    return write_nextqa(tmp_path / "nextqa", val=VIDEOS, test=["77"])


@pytest.fixture
def run(tmp_path, source):
    word_pieces().save(str(tmp_path / "tokenizer.json"))

    def run(*files, source=source, **options):
        options = {"tokenizer": tmp_path} | options
        result = import_features(source, files, tmp_path / "store", "d", **options)
        return result, reelcache.open(tmp_path / "store").dataset("d")

    return run


def test_nextqa_video_features_are_joined_by_id(run, tmp_path):
    feat = noise(4, 16, 12)
    ids = np.array([VIDEOS[2], 123, VIDEOS[0], VIDEOS[1]], np.int64)
    file = write_h5(tmp_path / "app_mot_val.h5", ids=ids, feat=feat)
    result, data = run(file)
    assert np.array_equal(data["appearance"][VIDEOS[0]], feat[2, :, None, :6])
    assert np.array_equal(data["motion"].batch(VIDEOS), feat[[2, 3, 0], :, 6:])
    assert "1 ids are not in the source" in result["notes"][0]
    assert {question.split for question in data.annotations.questions.values()} == {"val"}
    assert run(file)[0]["stages"]["motion"].items() >= {"imported": 0, "cached": 3}.items()

    data = run(write_h5(tmp_path / "app_mot_test.h5", ids=[77], feat=feat[:1]))[1]
    assert (data.ids, len(data.annotations.questions)) == ([*VIDEOS, "77"], 8)


def test_hcrn_files_are_shuffled_independently(run, tmp_path):
    appearance, motion = noise(3, 8, 16, 4), noise(3, 8, 5)
    with h5py.File(tmp_path / "x_appearance_feat.h5", "w") as file:
        file["ids"] = np.array(VIDEOS, "S")
        file.create_dataset("resnet_features", data=appearance, chunks=(2, 8, 4, 4), compression=4)
    write_h5(tmp_path / "x_motion_feat.h5", ids=np.int64(VIDEOS[::-1]), resnext_features=motion)
    data = run(tmp_path)[1]
    assert np.array_equal(data["appearance"].batch(VIDEOS), appearance)
    assert np.array_equal(data["motion"].batch(VIDEOS), motion[::-1])


def test_ids_find_the_files_of_a_media_folder(run, tmp_path):
    touch(tmp_path / "clips", "a/007.mp4", "8.mkv")
    file = write_h5(tmp_path / "m.h5", ids=[8, 7], resnext_features=noise(2, 8, 4))
    data = run(file, source=tmp_path / "clips")[1]
    assert np.array_equal(data["motion"]["a/007.mp4"], noise(2, 8, 4)[1])


@pytest.mark.parametrize(("value", "reason"), [(0, "all zeros"), (np.nan, "NaN"), (1e6, "65,504")])
def test_a_bad_row_is_reported_and_never_served(run, tmp_path, value, reason):
    feat = noise(3, 16, 8)
    feat[1, :, 4:] = value
    result, data = run(write_h5(tmp_path / "app_mot_val.h5", ids=np.int64(VIDEOS), feat=feat))
    assert [failure["id"] for failure in result["failures"]] == [VIDEOS[1]]
    assert result["stages"]["motion"].items() >= {"imported": 2, "failed": 1}.items()
    with pytest.raises(NotFoundError, match=reason):
        data["motion"][VIDEOS[1]]


def test_the_command_exits_1_for_a_row_of_zeros(cli, source, tmp_path):
    file = write_h5(tmp_path / "m.h5", ids=[77], resnext_features=np.zeros((1, 8, 4)))
    arguments = ["import", source, file, "--store", tmp_path / "s", "--name", "d"]
    assert "failed: 77: motion: its row" in cli(*arguments, status=1).stdout


def test_bert_features_get_their_tokens_and_spans_back(run, source, tmp_path):
    questions = read_questions(source).annotations.split("val")
    feat = bert_features(questions, tokens=12)
    result, data = run(write_h5(tmp_path / "bert_ft_val.h5", feat=feat))
    assert (questions[0].text, questions[0].choices[2]) == ("why dog girl", "ball")
    id = f"{VIDEOS[0]}_0/2"
    assert np.array_equal(data["text"][id], feat[0, 2, :7])
    assert data["text.spans"][id].tolist() == [[1, 4], [5, 6]]
    assert data["text.offsets"][id].tolist() == [
        [0, 0], [0, 3], [4, 7], [8, 12], [0, 0], [13, 17], [0, 0],
    ]  # fmt: skip
    assert data["text"].lengths(data["text"].ids).max() == 12  # truncated ones agree too
    assert result["notes"] == []


def test_a_question_whose_lengths_differ_is_not_served_another_texts_rows(run, source, tmp_path):
    feat = bert_features(read_questions(source).annotations.split("val"))
    feat[0, 2, 7:9] = 1
    result, data = run(write_h5(tmp_path / "bert_ft_val.h5", feat=feat))
    assert [failure["id"] for failure in result["failures"]] == [
        f"{VIDEOS[0]}_0/{n}" for n in range(5)
    ]
    assert len(data["text"]) == 25


def test_bert_features_refuse_a_reordered_csv(run, source, tmp_path):
    feat = bert_features(read_questions(source).annotations.split("val"))
    write_rows(source / "val.csv", [NEXTQA_HEADER, *nextqa_rows(VIDEOS)[::-1]])
    with pytest.raises(UsageError, match="in another order"):
        run(write_h5(tmp_path / "bert_ft_val.h5", feat=feat))


def test_lengths_that_fit_no_text_are_taken_only_without_a_tokenizer(run, tmp_path):
    file = write_h5(tmp_path / "bert_ft_val.h5", feat=noise(6, 5, 37, 4))
    with pytest.raises(UsageError, match="--tokenizer none"):
        run(file)
    result, data = run(file, tokenizer="none")
    assert data.arrays("text") == ["features"]
    assert "cannot be checked" in result["notes"][0]


@pytest.mark.hub
def test_the_default_tokenizer_is_berts(tmp_path):
    row = [1, 9, 9, 9, "why did the boy move", 0, 0, "CW", "unwrap it", *"abcd"]
    source = write_rows(tmp_path / "val.csv", [NEXTQA_HEADER, row])
    feat = noise(1, 5, 37, 4)
    feat[0, 0, 12:] = feat[0, 1:, 9:] = 0
    import_features(source, write_h5(tmp_path / "bert_ft_val.h5", feat=feat), tmp_path / "s", "d")
    data = reelcache.open(tmp_path / "s").dataset("d")
    assert data["text.spans"]["1_0/0"].tolist() == [[1, 6], [7, 11]]
    assert data["text.tokens"]["1_0/0"][[0, -1]].tolist() == [101, 102]


def test_causal_vidqa_with_tags_and_dependency_matrices(run, tmp_path):
    files = causal_vidqa_files(tmp_path / "causal")
    result, data = run(
        files.root / "visual_feature", files.root / "text_feature", source=files.root
    )
    first, second = files.videos
    assert list(data.stages) == ["tags", "appearance", "motion", "text", "parses"]
    assert result["failures"] == result["notes"] == []
    assert np.array_equal(data["appearance"][first], files.appearance[1])
    assert np.array_equal(data["motion"][first], files.motion[1])
    assert [bytes(name).rstrip(b"\0") for name in data["tags.names"][first]] == [
        b"cup_1",
        b"person_1",
    ]
    assert data["tags"].gaps([second])[second].reason == "it has no tags"

    text = data.annotations.questions[f"{first}_3"].texts[1]
    assert text.joined == "Why is [person_1] ball sits? The red cat."
    assert np.array_equal(data["text"][text.id], files.text[first][6 + 5 * 3 + 1, :17])
    assert data["text.spans"][text.id].tolist() == [[1, 11], [12, 16]]
    pairs = [
        (text.joined[a:b], text.joined[c:d]) for a, b, c, d in data["parses"][text.id].tolist()
    ]
    assert pairs[:4] == [("Why", "Why"), ("is", "Why"), ("[", "is"), ("person", "[")]


def test_causal_vidqa_tokens_of_another_text_fail_that_row(run, tmp_path):
    files = causal_vidqa_files(tmp_path / "causal")
    path = files.root / "text_feature" / "token_org.pkl"
    spellings = pickle.loads(path.read_bytes())
    spellings[files.videos[0]][0][6] = ["quite", "other", "words"]
    path.write_bytes(pickle.dumps(spellings))
    result, data = run(files.root / "text_feature", source=files.root)
    assert {failure["id"] for failure in result["failures"]} == {f"{files.videos[0]}_0/0"}
    assert len(data["text"]) == 59


@pytest.mark.long
def test_imports_train_the_backbones_while_mcr_says_what_it_lacks(run, tmp_path):
    files = causal_vidqa_files(tmp_path / "causal")
    for split, video in zip(("train", "valid"), files.videos, strict=True):
        (files.root / "split" / f"{split}.pkl").write_bytes(pickle.dumps([video]))
    run(files.root, source=files.root)
    settings = {"epochs": 1, "width": 8, "word_width": 8, "holdout": 0, "device": "cpu"}
    options = {"store": tmp_path / "store", "dataset": "d", "settings": settings, "report": False}
    assert reelcache.train_model("igv+b2a", out=tmp_path / "a", **options)["count"] == 6
    with pytest.raises(UsageError, match="objects"):
        reelcache.train_model("mcr+b2a", out=tmp_path / "b", **options)


BAD_FILES = {
    "None of the ids": {"ids": [1], "feat": noise(1, 2, 4)},
    "one id for each of its 2 rows": {"ids": [77], "feat": noise(2, 2, 4)},
    "rows 0 and 1 both have the id 77": {"ids": [77, 77], "feat": noise(2, 2, 4)},
    "float32, which has rounded": {"ids": np.float32(VIDEOS[:1]), "feat": noise(1, 2, 4)},
    "do not halve": {"ids": [77], "feat": noise(1, 2, 5)},
    "feature maps": {"ids": [77], "feat": noise(1, 2, 4, 7, 7)},
    "has 5 rows, and the source has 6 val, 2 test": {"feat": noise(5, 5, 37, 4)},
    "Put its idx2vid.pkl beside it": {"resnet_features": noise(1, 2, 4)},
    "holds pictures, which is none of the layouts": {"pictures": noise(2, 2)},
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_file_that_does_not_fit_is_refused_before_anything_is_written(run, tmp_path, message):
    with pytest.raises(UsageError, match=message):
        run(write_h5(tmp_path / "features_val.h5", **BAD_FILES[message]))
    assert not (tmp_path / "store").exists()


def test_a_cut_off_download_is_refused(run, tmp_path):
    file = write_h5(tmp_path / "a.h5", ids=[77], feat=noise(1, 16, 400))
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(UsageError, match=r"Cannot read .*a\.h5 as HDF5"):
        run(file)


def test_features_of_another_shape_need_replace(run, tmp_path):
    narrow = write_h5(tmp_path / "a.h5", ids=[77], feat=noise(1, 2, 4))
    wide = write_h5(tmp_path / "b.h5", ids=[77], feat=noise(1, 2, 6))
    with pytest.raises(UsageError, match="different kinds of appearance"):
        run(narrow, wide)
    run(narrow)
    with pytest.raises(UsageError, match="--replace"):
        run(wide)
    assert run(wide, replace=True)[1]["motion"].shape == (2, 3)


def test_the_fast_casts_are_numpys_bit_for_bit():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)])
    singles = halves.astype(np.float32)
    assert to_single(halves).tobytes() == singles.tobytes()
    ties = (singles[1:] + singles[:-1]) / 2
    extremes = np.float32([65519.99, 65520, -1e30, np.inf, 1e-40])
    values = np.concatenate(
        [singles, extremes, *(np.nextafter(ties, to) for to in (-1e9, ties, 1e9))]
    )
    with np.errstate(over="ignore"):
        assert to_half(values).tobytes() == values.astype(np.float16).tobytes()
    assert values.dtype == np.float32


def captions_of(data, id):
    return captions_from_row(data.rows("captions").read(data.keys("captions")[id]))


def test_captions_join_by_video_and_a_corrected_table_replaces_them(run, tmp_path):
    rows = [["video", "text", "start", "end", "notes"], [VIDEOS[0], "Zoë sits", "0:04", "", ""]]
    rows += [[f"0001/{VIDEOS[0]}.mp4", "a boy runs", "0", "4", ""], ["5", "other", "", "", ""]]
    table = write_rows(tmp_path / "captions.csv", rows)
    result, data = run(table, columns={"caption": "text"})
    assert captions_of(data, VIDEOS[0]) == [("a boy runs", 0, 4), ("Zoë sits", 4, None)]
    assert result["stages"]["captions"].items() >= {"imported": 1, "absent": 2}.items()
    assert "not used: notes" in result["notes"][0] and "1 ids are not" in result["notes"][1]
    _, data = run(write_rows(table, [["video", "caption"], [VIDEOS[1], "a dog"]]))
    assert (data["captions"].ids, captions_of(data, VIDEOS[1])[0].text) == ([VIDEOS[1]], "a dog")


def test_a_segment_takes_the_captions_that_overlap_it_and_no_other_folders(run, tmp_path):
    segments = [
        ["video", "start", "end"],
        ["a/1.mp4", 0, 5],
        ["a/1.mp4", 5, 9],
        ["b/2.mp4", "", ""],
    ]
    rows = [["video", "caption", "start", "end"], ["1", "early", 1, 5], ["a/1.mp4", "all", "", ""]]
    table = write_rows(tmp_path / "c.csv", [*rows, ["c/2.mp4", "another's", "", ""]])
    _, data = run(table, source=write_rows(tmp_path / "segments.csv", segments))
    assert {id: [c.text for c in captions_of(data, id)] for id in data["captions"].ids} == {
        "a/1.mp4#t=0,5": ["all", "early"],
        "a/1.mp4#t=5,9": ["all"],
    }


def test_a_caption_for_a_segments_id_goes_to_that_segment_alone(run, tmp_path):
    segments = [["video", "start", "end"], ["1.mp4", 0, 5], ["1.mp4", 2, 9], ["1.mp4", "", ""]]
    rows = [["video", "caption"], ["1.mp4#t=0,5", "first"], ["1.mp4#t=7,8", "of no segment"]]
    source = write_rows(tmp_path / "segments.csv", segments)
    result, data = run(write_rows(tmp_path / "c.csv", rows), source=source)
    assert {id: [c.text for c in captions_of(data, id)] for id in data["captions"].ids} == {
        "1.mp4#t=0,5": ["first"]
    }
    assert "1.mp4#t=7,8" in result["notes"][-1]


def test_another_source_needs_add_or_replace(run, tmp_path):
    def month(name, **options):
        source = write_rows(tmp_path / name / "q.csv", [["video", "label"], [f"{name}.mp4", "x"]])
        table = write_rows(tmp_path / "c.csv", [["video", "caption"], [name, name]])
        return run(table, source=source, **options)[1]["captions"].ids

    assert month("jan") == ["jan.mp4"]
    with pytest.raises(UsageError, match=r"--add .* --replace"):
        month("feb")
    assert month("feb", add=True) == ["jan.mp4", "feb.mp4"]
    assert month("mar", replace=True) == ["mar.mp4"]


def test_a_missing_videos_caption_never_goes_to_one_in_another_case(run, tmp_path):
    source = write_rows(tmp_path / "videos.csv", [["video"], ["aB3x.mp4"], ["other.mp4"]])
    rows = [["video", "caption"], ["Ab3X", "not here"], ["other", "here"]]
    _, data = run(write_rows(tmp_path / "c.csv", rows), source=source)
    assert data["captions"].ids == ["other.mp4"]
