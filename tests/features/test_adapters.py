import numpy as np
import pytest

import reelcache
from reelcache.features.adapters import dask_array, torch_dataset
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.store import DatasetWriter, Store

MEDIA = {id: Media(id) for id in "abc"}
CHOICES = [
    Question("q0", "train", "?", ("b",), ("x", "y"), 1),
    Question("q1", "train", "?", ("a",), ("x", "y", "z"), 2),
    Question("q2", "test", "?", ("c",), ("x", "y")),
]


def stored(folder, kind, questions):
    """Video n is all n + 1, and text n has n + 1 tokens. Video c has no sound."""
    annotations = Annotations(kind, MEDIA, {question.id: question for question in questions})
    with DatasetWriter(Store.create(folder), "d", annotations) as writer:
        writer.add_stage("motion", {"stage": "motion"})
        writer.add_stage("audio", {"stage": "audio"})
        writer.add_stage("text", {"stage": "text"}, "text")
        for n, id in enumerate(MEDIA):
            writer.add("motion", id, {"features": np.full((2, 4), n + 1, np.float16)})
            writer.add("audio", id, Absent("silent") if id == "c" else {"features": np.ones(3)})
        for n, text in enumerate(annotations.texts()):
            writer.add("text", text.id, {"features": np.ones((n + 1, 4), np.float16)})
    return reelcache.open(folder).dataset("d")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("store"), "choices", CHOICES)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_data_loader_pads_ragged_rows_in_its_workers(data, start):
    from torch.utils.data import DataLoader

    samples = torch_dataset(data, ["motion", "text"], split="train")
    assert samples[0]["motion"][0, 0] == 2  # the parent has read before its workers start
    [batch] = DataLoader(
        samples, 2, num_workers=1, collate_fn=samples.collate, multiprocessing_context=start
    )
    assert batch["id"] == ["q0", "q1"]
    assert (batch["answer"].tolist(), batch["choices"].tolist()) == ([1, 2], [2, 3])
    assert batch["motion"][:, 0, 0].tolist() == [2, 1]
    assert batch["text.lengths"].tolist() == [[1, 2, 0], [3, 4, 5]]
    assert batch["text"].shape == (2, 3, 5, 4)
    assert (batch["text"][..., 0].sum(-1) == batch["text.lengths"]).all()


def test_gaps_are_named_or_skipped_but_never_zeros(data):
    with pytest.raises(
        UsageError, match=r"1 of 3 samples lack features:\n  1 without audio \(silent\): c"
    ):
        torch_dataset(data)
    assert [sample["id"] for sample in torch_dataset(data, skip_missing=True)] == ["q0", "q1"]
    assert torch_dataset(data, "motion", split="test")[0]["answer"] == -1
    with pytest.raises(UsageError, match="Did you mean 'motion'"):
        torch_dataset(data, "motoin")


def test_pairs_get_an_axis_and_media_are_samples_themselves(tmp_path):
    pairs = stored(tmp_path / "p", "pairs", [Question("q", "val", "?", ("b", "a"), (), 0)])
    sample = torch_dataset(pairs)[0]
    assert (sample["motion"][:, 0, 0].tolist(), sample["text"].shape) == ([2, 1], (1, 4))
    samples = torch_dataset(stored(tmp_path / "m", "media", []), "motion")
    assert [(sample["id"], sample["motion"][0, 0]) for sample in samples] == [
        ("a", 1), ("b", 2), ("c", 3),
    ]  # fmt: skip


def test_a_dask_array_reads_only_what_is_asked_for(data, monkeypatch):
    feature, read = data["motion"], []
    expected, batch = feature.batch("cab"), feature.batch
    monkeypatch.setattr(feature, "batch", lambda ids: read.append(ids) or batch(ids))
    monkeypatch.setattr("reelcache.features.adapters._CHUNK_BYTES", 16)
    array = dask_array(feature, ids="cab")
    assert (array.shape, array.dtype, read) == ((3, 2, 4), np.float16, [])
    assert np.array_equal(array[1, 0].compute(), expected[1, 0])
    assert read in ([], [["a"]])
    assert np.array_equal(array.compute(), expected)
    assert dask_array(data, "audio").sum().compute() == 6
    with pytest.raises(UsageError, match="differ in length"):
        dask_array(data["text"])


def test_rows_of_any_length_lie_end_to_end_in_a_dask_array(data, monkeypatch):
    monkeypatch.setattr("reelcache.features.adapters._CHUNK_BYTES", 64)
    text, array = data["text"], dask_array(data["text"], end_to_end=True)
    assert array.shape == (28, 4) and array.numblocks[0] > 1
    assert np.array_equal(array.compute(), text.concatenated(text.ids))


def test_labels_index_the_training_classes(tmp_path):
    rows = [("a", "train", "dog"), ("b", "train", "cat"), ("c", "val", "dog")]
    labelled = [Question(id, split, "", (id,), label=label) for id, split, label in rows]
    data = stored(tmp_path, "classification", labelled)
    samples = torch_dataset(data, "motion", split="val")
    assert (samples.classes, samples[0]["label"]) == (["cat", "dog"], 1)
    assert [sample["label"] for sample in torch_dataset(data, "motion")] == [1, 0, 1]


def test_a_feature_is_an_array_of_its_rows(data):
    assert np.asarray(data["motion"], "f4")[:, 0, 0].tolist() == [1, 2, 3]
    with pytest.raises(UsageError, match="differ in length"):
        np.asarray(data["text"])


def test_samples_have_several_labels_or_a_number(tmp_path):
    rows = [Question(id, "train", "", (id,)) for id in "abc"]
    tagged = [rows[0]._replace(labels=("x", "y")), rows[1]._replace(labels=("y",)), rows[2]]
    samples = torch_dataset(stored(tmp_path / "1", "labels", tagged), "motion")
    assert [samples[n]["labels"].tolist() for n in range(3)] == [[1, 1], [0, 1], [-1, -1]]
    rated = [rows[0]._replace(target=0.0), rows[1]._replace(target=2.5), rows[2]]
    samples = torch_dataset(stored(tmp_path / "2", "number", rated), "motion")
    np.testing.assert_array_equal([samples[n]["target"] for n in range(3)], [0, 2.5, np.nan])
