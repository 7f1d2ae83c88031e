"""Exports are read here with h5py, pickle and zarr alone, as their users would."""

import csv
import json
import pickle

import h5py
import numpy as np
import pytest
import xarray
import zarr

import reelcache
from reelcache.features.annotations import Annotations, Media
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.folders import new_folder
from reelcache.features.common.rows import Absent
from reelcache.features.datasets import read_questions
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.exchange import export_features, import_features
from tests.features.published import touch, write_nextqa, write_rows
from tests.pipelines.feature_files import VIDEOS, causal_vidqa_files, noise, write_h5
from tests.pipelines.toy import write_files, write_recipe


def halves(*shape):
    return noise(*shape).astype(np.float16)


def fill(store, annotations, failed=()):
    """Text 0 is too long for NExT-QA's layout. Only the first video has sound."""
    with DatasetWriter(Store.create(store), "d", annotations) as writer:
        for stage in ("appearance", "motion", "audio"):
            writer.add_stage(stage, {"stage": stage}, info={"random_weights": stage == "motion"})
        for n, id in enumerate(annotations.media):
            if id in failed:
                writer.fail("motion", id, "broken")
            else:
                writer.add("motion", id, {"features": halves(8, 3) + n, "times": np.zeros((8, 2))})
            writer.add("appearance", id, {"features": halves(8, 16, 5) + n})
            writer.add("audio", id, Absent("silent") if n else {"features": halves(7)})
        if annotations.questions:
            writer.add_stage("text", {"stage": "text"}, "text")
        for n, text in enumerate(annotations.texts()):
            length = 6 + n % 4 if n else 45
            spans = np.int32([[1, length - 4], [length - 3, length - 1]])
            writer.add("text", text.id, {"features": halves(length, 4) + n, "spans": spans})
    return reelcache.open(store).dataset("d")


@pytest.fixture
def source(tmp_path):
    return write_nextqa(tmp_path / "source", val=VIDEOS, test=["77"])


@pytest.fixture
def data(tmp_path, source):
    return fill(tmp_path / "store", read_questions(source).annotations)


def export(tmp_path, layout):
    return export_features(tmp_path / "store", "d", layout, tmp_path / "out")


def test_nextqa_layout(cli, data, source, tmp_path):
    out = tmp_path / "out"
    arguments = ["--dataset", "d", "--layout", "nextqa", "--out", out, "--json"]
    result = json.loads(cli("export", tmp_path / "store", *arguments).stdout)
    assert len(result["files"]) == 6
    assert "From random weights" in result["notes"][-1]
    with h5py.File(out / "vid_feat" / "app_mot_val.h5") as file:
        assert (file["ids"].dtype, file["feat"].dtype) == (np.int64, np.float32)
        assert [str(id) for id in file["ids"]] == VIDEOS
        assert np.array_equal(file["feat"][..., :5], data["appearance"].batch(VIDEOS)[:, :, 8])
        assert np.array_equal(file["feat"][..., 5:], data["motion"].batch(VIDEOS))
    with h5py.File(out / "qas_bert" / "bert_ft_val.h5") as file:
        feat = file["feat"][:]
    assert (feat.shape, feat.dtype) == ((6, 5, 37, 4), np.float32)
    with (source / "val.csv").open() as file:
        row = list(csv.DictReader(file))[3]
    stored = data["text"][f"{row['video']}_{row['qid']}/2"]
    assert np.array_equal(feat[3, 2, : len(stored)], stored)
    assert not feat[3, 2, len(stored) :].any()
    long = data["text"][f"{VIDEOS[0]}_0/0"]  # its question is trimmed, and its choice kept
    assert np.array_equal(feat[0, 0], np.concatenate([long[:33], long[41:]]))
    assert read_questions(out).annotations == read_questions(source).annotations


@pytest.mark.parametrize("layout", ["nextqa", "hcrn", "causal-vidqa", "zarr"])
def test_an_export_imports_again_with_its_own_ids(tmp_path, layout):
    touch(tmp_path / "clips", "a.mp4", "a.mov", "sub/é.mp4")
    data = fill(tmp_path / "store", read_questions(tmp_path / "clips").annotations, ["a.mov"])
    assert export(tmp_path, layout)["skipped"]["motion"] == 1
    result = import_features(tmp_path / "clips", tmp_path / "out", tmp_path / "again", "d")
    again = reelcache.open(tmp_path / "again").dataset("d")
    assert again["motion"].ids == ["a.mp4", "sub/é.mp4"]
    assert result["stages"]["motion"]["missing"] == 1
    assert np.array_equal(again["motion"]["sub/é.mp4"], data["motion"]["sub/é.mp4"])
    assert again.stages["motion"].info["random_weights"] is True


def test_hcrn_layout(data, tmp_path):
    export(tmp_path, "hcrn")
    for stage, name in [("appearance", "resnet_features"), ("motion", "resnext_features")]:
        with h5py.File(tmp_path / "out" / f"d_{stage}_feat.h5") as file:
            assert set(file) == {"ids", name}
            assert (file["ids"].dtype, file[name].dtype) == (np.int64, np.float32)
            assert np.array_equal(file[name], data[stage].batch(map(str, file["ids"])))


def test_causal_vidqa_files_come_back_as_they_went_in(tmp_path):
    files = causal_vidqa_files(tmp_path / "causal")
    import_features(files.root, files.root, tmp_path / "store", "d")
    export(tmp_path, "causal-vidqa")
    visual, textual = tmp_path / "out" / "visual_feature", tmp_path / "out" / "text_feature"
    assert pickle.loads((visual / "idx2vid.pkl").read_bytes()) == files.videos
    for stage in ("appearance", "motion"):
        with h5py.File(visual / f"{stage}_feat.h5") as file:
            assert np.array_equal(file["resnet_features"], getattr(files, stage)[::-1])
    video = files.videos[0]
    with h5py.File(visual / "ROI_text.h5") as file:
        assert list(file) == [video]
        assert np.array_equal(file[video]["person_1"], noise(4))

    lengths, (tokens, originals), graphs = (
        pickle.loads((textual / f"{name}.pkl").read_bytes())[video]
        for name in ("text_seq_length", "token_org", "bert_adj_dict")
    )
    assert lengths == files.text_seq_length[video].tolist() == [len(row) for row in tokens]
    assert "".join(tokens[0][3:8]) == "[person_1]" and "[person_1]" in originals[0]
    assert [graph.tolist() for graph in graphs] == [g.tolist() for g in files.bert_adj_dict[video]]
    with h5py.File(textual / "text_seq.h5") as file:
        original = files.text[video]
        assert np.array_equal(file[video][35, : lengths[35]], original[35, : lengths[35]])
        assert np.allclose(file[video][1, : lengths[1]], original[11:16, : lengths[1]].mean(0))
    again = import_features(files.root, tmp_path / "out", tmp_path / "store", "d")
    assert {counts["imported"] for counts in again["stages"].values()} == {0}


def test_zarr_layout_has_one_array_for_each_feature(data, source, tmp_path):
    export(tmp_path, "zarr")
    root = zarr.open(tmp_path / "out", mode="r")
    assert root["ids"][:].tolist() == data.ids
    assert np.array_equal(root["appearance"], data["appearance"].batch(data.ids))
    assert root["motion.times"].metadata.dimension_names[0] == "ids"
    assert root[root["audio"].attrs["ids"]][:].tolist() == VIDEOS[:1]
    ids = root["text+ids"][:].tolist()
    assert np.array_equal(root["text"], data["text"].concatenated(ids))
    assert np.array_equal(root["text+lengths"], data["text"].lengths(ids))

    import_features(source, tmp_path / "out", tmp_path / "again", "d")
    again = reelcache.open(tmp_path / "again").dataset("d")
    assert all(again.keys(stage) == data.keys(stage) for stage in data.stages)
    next((tmp_path / "out" / "motion.times" / "c").rglob("0/0/0")).unlink()
    with pytest.raises(UsageError, match=r"motion\.times is missing or incomplete"):
        import_features(source, tmp_path / "out", tmp_path / "again", "e")


def test_segments_come_back_from_zarr_whole_and_each_video_on_one_side(tmp_path):
    cuts = (f"{n}.mp4,{t},{t + 1},c{n % 3}" for n in range(12) for t in range(5))
    (source := tmp_path / "q.csv").write_text("\n".join(["video,start,end,label", *cuts]))
    annotations = read_questions(source).annotations
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("motion", {})
        for n, id in enumerate(annotations.media):
            writer.add("motion", id, {"features": halves(200 + n, 512) + n})
    export(tmp_path, "zarr")
    assert zarr.open(tmp_path / "out", mode="r")["motion"].nchunks > 1  # rows straddle chunks
    import_features(source, tmp_path / "out", tmp_path / "again", "d")
    data, again = (reelcache.open(tmp_path / name).dataset("d") for name in ("store", "again"))
    assert again.keys("motion") == data.keys("motion")
    train, val = (
        {question.media[0].partition("#")[0] for question in again.annotations.split(split)}
        for split in ("train", "val")
    )
    assert val and train.isdisjoint(val)


def test_empty_rows_survive_the_zarr_layout(tmp_path):
    touch(tmp_path, "clips/a.mp4", "clips/b.mp4")
    annotations = read_questions(tmp_path / "clips").annotations
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("detections", {})
        for id, count in [("a.mp4", 0), ("b.mp4", 2)]:
            writer.add("detections", id, {"scores": np.ones(count), "boxes": np.ones((0, 4))})
    export(tmp_path, "zarr")
    import_features(tmp_path / "clips", tmp_path / "out", tmp_path / "again", "d")
    again = reelcache.open(tmp_path / "again").dataset("d")
    assert again["detections"].lengths(again.ids).tolist() == [0, 2]
    assert again["detections.boxes"].shape == (0, 4)


def test_an_import_keeps_the_paths_that_an_extraction_found(source, tmp_path):
    write_files(source / "videos", ["77"])
    reelcache.extract_features(source, tmp_path / "store", name="d", recipe=write_recipe(tmp_path))
    before = reelcache.open(tmp_path / "store").dataset("d")
    tags = write_h5(tmp_path / "ROI_text.h5", **{"77/cup_1": noise(4)})
    import_features(source, tags, tmp_path / "store", "d")
    data = reelcache.open(tmp_path / "store").dataset("d")
    assert data.annotations.media["77"].path == "videos/77.mp4"
    assert data["tags"].ids == ["77"] and data.annotations == before.annotations
    assert all(data.keys(stage) == before.keys(stage) for stage in before.stages)


def test_nothing_is_overwritten_and_a_failed_export_leaves_nothing(data, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'nextqa'"):
        export(tmp_path, "next-qa")
    files = (tmp_path / "store" / "text").rglob("features/*")
    [shard] = (file for file in files if file.name != "zarr.json")
    shard.write_bytes(b"\x55" + shard.read_bytes()[1:])
    with pytest.raises(Error, match="damaged"):
        export(tmp_path, "nextqa")
    assert not (tmp_path / "out").exists()
    touch(tmp_path, "out/precious")
    with pytest.raises(UsageError, match="not empty"):
        export(tmp_path, "hcrn")


def test_a_missing_stage_names_the_command_that_adds_it(tmp_path):
    with DatasetWriter(
        Store.create(tmp_path / "store"), "d", Annotations("media", {"a": Media("a")})
    ):
        pass
    with pytest.raises(UsageError, match="extract --stages appearance"):
        export(tmp_path, "nextqa")


def test_zarr_text_rows_follow_their_words_into_an_edited_table(tmp_path):
    header = ["qid", "video", "question", "a0", "a1", "answer", "split"]
    rows = [["q", "a", "Why?", "yes", "no", 0, "val"], ["r", "b", "Who?", "he", "she", 0, "val"]]
    table = write_rows(tmp_path / "q.csv", [header, *rows])
    annotations = read_questions(table).annotations
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("text", {}, "text")
        for n, text in enumerate(annotations.texts()):
            writer.add("text", text.id, {"features": np.full((1, 1), n + 1, np.float16)})
    export(tmp_path, "zarr")
    opened = xarray.open_zarr(tmp_path / "out").sel(questions="r")
    assert (opened["question"], opened["video"], opened["split"]) == ("Who?", "b", "val")
    assert opened["choices"].values.tolist() == ["he", "she"]
    rows[0][3:5], rows[1][4] = ["no", "yes"], "they"
    import_features(write_rows(table, [header, *rows]), tmp_path / "out", tmp_path / "again", "d")
    text = reelcache.open(tmp_path / "again").dataset("d")["text"]
    assert {id: text[id].item() for id in text.ids} == {"q/0": 2, "q/1": 1, "r/0": 3}


@pytest.fixture
def labelled(tmp_path):
    """Row n has n + 1 steps, as at a fixed rate."""
    rows = [["../x/a.mp4", "dog", "train"], ["b.mp4", "cat", "train"], ["B.mov", "dog", "val"]]
    table = write_rows(tmp_path / "labels.csv", [["video", "label", "split"], *rows])
    annotations = read_questions(table).annotations
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("appearance", {})
        writer.add_stage("audio", {"audio": 1})
        for n, id in enumerate(annotations.media):
            writer.add("appearance", id, {"features": np.full((n + 1, 2), n + 1, np.float16)})
            writer.add("audio", id, {"features": np.full((2, 2), n + 1, np.float16)})


def test_xarray_finds_labels_and_splits_beside_the_features(labelled, tmp_path):
    export(tmp_path, "zarr")
    opened = xarray.open_zarr(tmp_path / "out").load()
    train = opened.isel(ids=opened["split"] == "train")
    assert (train["label"].values.tolist(), train["answer"].values.tolist()) == (
        ["dog", "cat"],
        [1, 0],
    )
    assert train["audio"].values[:, 0, 0].tolist() == [1, 2]
    assert opened["appearance"].values[:, 0].tolist() == [1, 2, 2, 3, 3, 3]


def test_each_video_gets_an_npy_file_of_its_own_inside_the_folder(labelled, tmp_path):
    export(tmp_path, "npy")
    index = json.loads((tmp_path / "out" / "index.json").read_text())
    rows = [np.load(tmp_path / "out" / "appearance" / name) for name in index["files"].values()]
    assert [(row.dtype, len(row), row[0, 0]) for row in rows] == [
        (np.float32, n, n) for n in (1, 2, 3)
    ]
    assert index["files"]["../x/a.mp4"] == "x/a.npy"
    assert [row["label"] for row in index["questions"]] == ["dog", "cat", "dog"]


def test_an_item_in_no_class_is_unlabelled_beside_the_others(tmp_path):
    touch(tmp_path / "clips", "cat/a.mp4", "dog/b.mp4", "stray.mp4")
    fill(tmp_path / "store", read_questions(tmp_path / "clips").annotations)
    export(tmp_path, "zarr")
    answers = xarray.open_zarr(tmp_path / "out")["answer"]
    assert answers.dims == ("ids",) and answers.sel(ids="stray.mp4") == -1


@pytest.mark.parametrize("motion_fps", [1, None])
@pytest.mark.parametrize("layout", ["nextqa", "hcrn", "causal-vidqa"])
def test_rows_at_a_fixed_rate_are_averaged_into_the_layouts_clips(tmp_path, layout, motion_fps):
    touch(tmp_path / "clips", "1.mp4", "2.mp4")
    annotations = read_questions(tmp_path / "clips").annotations
    clips = 4 if not motion_fps else 16 if layout == "nextqa" else 8
    ramp_T1 = np.arange(1, 2 * clips + 1, dtype=np.float16)[:, None]
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("appearance", {}, info={"fps": 1})
        writer.add_stage("motion", {"motion": 1}, info={"fps": motion_fps})
        for id, row_T1 in [("1.mp4", ramp_T1), ("2.mp4", ramp_T1[2:3])]:
            writer.add("appearance", id, {"features": row_T1[:, None]})
            writer.add("motion", id, {"features": row_T1 if motion_fps else ramp_T1[:clips]})
    export(tmp_path, layout)
    import_features(tmp_path / "clips", tmp_path / "out", tmp_path / "again", "d")
    again = reelcache.open(tmp_path / "again").dataset("d")
    assert again["appearance"].shape == (clips, 1 if layout == "nextqa" else 16, 1)
    means = [[1.5 + 2 * clip for clip in range(clips)], [3] * clips]
    assert again["appearance"].batch(again.ids).mean((2, 3)).tolist() == means
    motion = means if motion_fps else [[1, 2, 3, 4]] * 2
    assert again["motion"].batch(again.ids)[..., 0].tolist() == motion


def test_a_killed_export_is_cleared_and_a_running_one_is_not(labelled, tmp_path):
    touch(tmp_path, "out/.unfinished/half.npy", "out/.unfinished.lock")
    export(tmp_path, "npy")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "appearance",
        "audio",
        "index.json",
    }
    with new_folder(tmp_path / "busy"), pytest.raises(UsageError, match="Another command"):
        export_features(tmp_path / "store", "d", "npy", tmp_path / "busy")
