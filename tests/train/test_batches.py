import weakref

import numpy as np
import pytest
import torch

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.store import DatasetWriter, Store
from reelcache.train.data.batches import Batches
from reelcache.train.data.plan import resampled
from reelcache.train.interface import Input
from reelcache.train.loop import machine

QUESTIONS = [
    Question("q0", "train", "why", ("a",), ("x", "yy"), 1),
    Question("q1", "train", "how", ("b",), ("xxx", "y", "zzzz"), 2),
    Question("q2", "train", "who", ("a",), ("xx", "y"), 0),
]
INPUTS = {
    "motion": Input(("motion",)),
    "mean": Input(("motion",), convert=lambda _, row: row.mean(0)),
    "text": Input(("text",), per="text", ragged=True),
    "tags": Input(("tags",), ragged=True, may_be_absent=True),
    "tag_count": Input(
        ("text", "tags"),
        per="text",
        ragged=True,
        may_be_absent=True,
        convert=lambda _, text, tags: np.full(len(text), len(tags), np.int32),
    ),
}
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    store = Store.create(tmp_path_factory.mktemp("store"))
    annotations = Annotations(
        "choices", {id: Media(id) for id in "ab"}, {q.id: q for q in QUESTIONS}
    )
    with DatasetWriter(store, "d", annotations) as writer:
        for stage, reads in (("motion", "media"), ("tags", "media"), ("text", "text")):
            writer.add_stage(stage, {"generated": stage}, reads)
        writer.add("motion", "a", {"features": np.float16([[1, 2], [3, 4]])})
        writer.add("motion", "b", {"features": np.float16([[5, 6], [7, 8]])})
        writer.add("tags", "a", Absent("no tags"))
        writer.add("tags", "b", {"features": np.float16([[9], [8]])})
        for number, text in enumerate(annotations.texts(), 1):
            writer.add(
                "text", text.id, {"features": np.full((len(text.candidate), 1), number, "f2")}
            )
    return store.dataset("d")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("budget", "streamed"), [(0, 5), (30, 2), (1e6, 0)])
def test_a_batch_is_the_same_wherever_its_tables_lie(data, device, budget, streamed):
    batches = Batches(QUESTIONS, INPUTS, data, data.stages, torch.device(device))
    batches.keep_on_device(budget)
    assert len(batches.streamed) == streamed
    [batch] = batches.load([np.array([1, 2])], with_answers=True)
    assert batch["answer"].tolist() == [2, 0]
    assert batch["valid"].tolist() == [[True, True, True], [True, True, False]]
    assert batch["media"].tolist() == [1, 0]
    assert batch["motion"].tolist() == [[[5, 6], [7, 8]], [[1, 2], [3, 4]]]
    assert batch["mean"].tolist() == [[6, 7], [2, 3]]
    assert batch["text.lengths"].tolist() == [[3, 1, 4], [2, 1, 2]]
    assert batch["text"][:, :, :4, 0].tolist() == [
        [[3, 3, 3, 0], [4, 0, 0, 0], [5, 5, 5, 5]],
        [[6, 6, 0, 0], [7, 0, 0, 0], [6, 6, 0, 0]],
    ]
    assert batch["tags"][:, :2, 0].tolist() == [[9, 8], [0, 0]]
    assert batch["tags.lengths"].tolist() == [2, 0]
    assert batch["tag_count"][:, 0, :4].tolist() == [[2, 2, 2, 0], [0, 0, 0, 0]]
    assert (batch["text"].dtype, batch["tag_count"].dtype) == (torch.float32, torch.int64)


def test_rows_that_are_all_absent_keep_their_width(data):
    inputs, shapes = {"tags": INPUTS["tags"]}, {"tags": (1,)}
    batches = Batches(QUESTIONS[:1], inputs, data, data.stages, torch.device("cpu"), shapes)
    assert next(batches.in_order(1))["tags"].shape == (1, 1, 1)


def test_scoring_batches_hold_no_labels(data):
    batches = Batches(QUESTIONS, INPUTS, data, data.stages, torch.device("cpu"))
    assert [batch["answer"].tolist() for batch in batches.in_order(2)] == [[-1, -1], [-1]]


def test_rows_of_unequal_shape_are_refused_where_a_model_needs_them_equal(data):
    inputs = {"text": Input(("text",), per="text")}
    batches = Batches(QUESTIONS, inputs, data, data.stages, torch.device("cpu"))
    with pytest.raises(UsageError, match="q0/1 differs"):
        batches.keep_on_device(1e6)


def test_batches_free_their_tables_at_once_and_share_a_gather_while_it_is_held(data):
    """The next fold or seed takes its budget from what is free."""
    batches = Batches(QUESTIONS, INPUTS, data, data.stages, torch.device("cpu"))
    batches.keep_on_device(1e6)
    first, second = (next(batches.draw([np.array([0])], True))[1] for _ in range(2))
    assert first is second  # CUDA graphs are found by it
    alive = weakref.ref(batches)
    del batches, first, second
    assert alive() is None


def test_the_budget_respects_a_container_cap(monkeypatch):
    cpu = torch.device("cpu")
    assert machine.feature_budget(cpu, 2) == 2e9
    assert machine.feature_budget(cpu, None) > 0
    monkeypatch.setattr(machine, "_cgroup_caps", lambda: [1])
    assert machine.feature_budget(cpu, None) == 0


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0.0, 3, 6], [1, 5]), ([4.0], [4, 4]), ([1.0, 3, 5, 9], [2, 7]), ([7, 8, 9, 10], [8, 10])],
)
def test_resampling_takes_the_mean_of_equal_spans(row, expected):
    assert resampled(np.array(row)[:, None], 2)[:, 0] == pytest.approx(expected)


def test_an_input_may_be_made_from_the_annotations_alone():
    inputs = {"letters": Input((), "text", lambda text: np.ones(len(text.candidate), int), True)}
    [batch] = Batches(QUESTIONS, inputs, {}, {}, torch.device("cpu")).in_order(3)
    assert batch["letters"].sum(-1).tolist() == [[1, 2, 1], [3, 1, 4], [2, 1, 2]]
