import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.training import evaluate
from reelcache.train.data.splits import check_roles, make_splits
from reelcache.train.loop.fitting import NonFiniteError, score
from reelcache.train.loop.schedule import epoch_batches, learning_rate, rate_shares
from reelcache.train.pacs.models import Cfpacr
from reelcache.train.runs.folder import Run
from reelcache.train.settings import TrainSettings
from tests.train.pairs import built, outcome, pair_annotations, stopped_after, train, write_pairs

RESUMED = {"model": "cfpacr+late-fusion", "epochs": 3, "rebalance": 0.5, "decay_every": 1}
RESUMED |= {"form": "paper"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def unbroken(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(store, out, **RESUMED)
    return out


@pytest.mark.parametrize("writes", range(15))
def test_a_run_stopped_at_any_write_resumes_to_the_same_bits(store, unbroken, tmp_path, writes):
    with stopped_after(writes):
        train(store, tmp_path, **RESUMED)
    train(store, tmp_path, **RESUMED, memory_gb=0)
    assert outcome(tmp_path) == outcome(unbroken)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    losses = EventAccumulator(str(tmp_path)).Reload().Scalars("loss/total")
    expected = [(e["epoch"], pytest.approx(e["loss"])) for e in Run.open(unbroken).history]
    assert [(event.step, event.value) for event in losses] == expected


@pytest.mark.long
def test_a_run_killed_within_an_epoch_resumes_to_the_same_bits(store, unbroken, tmp_path):
    script = f"""
import itertools, os, torch
from reelcache.train.loop.steps import Stepper
from tests.train.pairs import train
torch.set_num_threads({torch.get_num_threads()})
steps, step = itertools.count(), Stepper.step
Stepper.step = lambda *given: os.kill(os.getpid(), 9) if next(steps) == 7 else step(*given)
train({str(store)!r}, {str(tmp_path)!r}, **{RESUMED!r})
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    [first] = Run.open(tmp_path).history
    train(store, tmp_path, **RESUMED)
    assert Run.open(tmp_path).history[0] == first  # its seconds too: it was not trained again
    assert outcome(tmp_path) == outcome(unbroken)


def test_another_seed_gives_another_run(store, unbroken, tmp_path):
    train(store, tmp_path, **RESUMED, seed=1)
    assert outcome(tmp_path)[0] != outcome(unbroken)[0]


@pytest.mark.parametrize("spoiled", ["loss", "weights"])
def test_a_non_finite_step_stops_the_run_and_keeps_the_last_good_epoch(
    store, unbroken, tmp_path, monkeypatch, spoiled
):
    losses = Cfpacr.losses

    def spoil(network, batch, epoch):
        found = losses(network, batch, None)
        if epoch == 1 and len(batch["answer"]) < 16:  # the epoch's last step
            zero = (network.d - network.d.detach()).sum()
            found["kl"] = zero / 0 if spoiled == "loss" else zero.sqrt()
        return found

    monkeypatch.setattr(Cfpacr, "phase", lambda _, epoch: epoch)
    monkeypatch.setattr(Cfpacr, "losses", spoil)
    with pytest.raises(NonFiniteError, match=rf"epoch 2: the .*{spoiled}.*epoch-001.* is kept"):
        train(store, tmp_path, **RESUMED)
    assert all(np.isfinite(w).all() for w in load_file(Run.open(tmp_path).weights_path).values())
    assert evaluate(tmp_path)["warnings"] == ["The run stopped after 1 of 3 epochs."]


def test_the_best_epoch_is_kept_and_not_the_last(store, tmp_path, monkeypatch):
    accuracies = iter([10, 30, 20])
    with monkeypatch.context() as patch:
        patch.setattr("reelcache.train.scored.Scored.accuracy", lambda _: next(accuracies, 0))
        assert train(store, tmp_path / "three", epochs=3)["epoch"] == 2
        accuracies = iter([10, 30])
        train(store, tmp_path / "two", epochs=2)
    assert outcome(tmp_path / "three")[0] == outcome(tmp_path / "two")[0]


def test_reported_labels_never_reach_the_model(unbroken, tmp_path):
    annotations = pair_annotations()
    for question in annotations.split("val"):
        annotations.questions[question.id] = question._replace(answer=1 - question.answer)
    train(write_pairs(tmp_path / "store", annotations), tmp_path / "run", **RESUMED)
    flipped, original = outcome(tmp_path / "run"), outcome(unbroken)
    assert flipped[:2] == original[:2] and flipped[3] == original[3]
    assert flipped[2]["accuracy"] == pytest.approx(100 - original[2]["accuracy"])


@given(st.integers(2, 200), st.integers(2, 70))
def test_an_epoch_has_every_row_once_and_no_batch_of_one(count, size):
    batches = epoch_batches(count, size, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert all(2 <= len(batch) <= size + 1 for batch in batches)


def test_weights_steer_the_draw():
    weights = np.repeat([3.0, 1.0], 2000)
    drawn = np.concatenate(epoch_batches(4000, 64, np.random.default_rng(0), weights))
    assert (drawn < 2000).mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"decay_every": 2}, [8, 8, 4, 4, 2, 2, 1]),
        ({"decay_after": (1, 4)}, [8, 4, 4, 4, 2, 2, 2]),
        ({"patience": 1}, [8, 8, 8, 8, 4, 4, 4]),
    ],
)
def test_schedules(schedule, rates):
    history = [{"accuracy": accuracy} for accuracy in (1, 5, 5, 4, 3, 6)]
    settings = TrainSettings(lr=8, **schedule)
    assert [learning_rate(settings, history[:done]) for done in range(7)] == rates


def rows(**sizes):
    return [
        Question(f"{split}{n}", split, "?", (f"{split}{n // 2}",), ("a", "b"), 0)
        for split, size in sizes.items()
        for n in range(size)
    ]


def test_the_slice_shares_no_video_with_the_rest():
    splits = make_splits(rows(train=400, val=4), TrainSettings(), "val", lambda q: q.media)
    assert 20 <= len(splits.select) <= 60 and len(splits.train) + len(splits.select) == 400
    assert not {q.media for q in splits.train} & {q.media for q in splits.select}
    assert "video-disjoint slice of train" in splits.selected_on


def test_one_training_video_is_not_sliced():
    splits = make_splits(rows(train=2, val=1), TrainSettings(), "val", lambda q: q.media)
    assert (len(splits.train), splits.selected_on) == (2, "nothing: the last epoch is kept")


@pytest.mark.parametrize(
    ("sizes", "settings", "reported"),
    [
        ({"train": 2, "val": 1, "test": 1}, {}, "val"),
        ({"train": 2, "test": 1}, {}, "test"),
        ({"train": 2, "val": 1, "test": 1}, {"select_split": "val"}, "test"),
        ({"val": 1, "test": 2}, {"train_split": "test"}, "val"),
    ],
)
def test_the_reported_split_has_no_other_role(sizes, settings, reported):
    assert check_roles(rows(**sizes), TrainSettings(**settings)) == reported


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ({"val": 1, "test": 2}, {}, "--set train_split=NAME"),
        ({"train": 2}, {}, "No labelled split is left"),
        ({"train": 2, "val": 1}, {"select_split": "val", "report_split": "val"}, "of its own"),
        ({"train": 2, "val": 1}, {"report_split": "train"}, "of its own"),
    ],
)
def test_roles_that_cannot_be_filled(sizes, settings, message):
    with pytest.raises(UsageError, match=message):
        check_roles(rows(**sizes), TrainSettings(**settings))


def test_the_rate_rises_and_then_falls_across_epochs():
    settings = TrainSettings(epochs=2, warmup=0.25, anneal=True)
    shares = np.concatenate([rate_shares(settings, epoch, 4) for epoch in range(2)])
    assert shares == pytest.approx([1 / 2, 1, 6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7, 1 / 7])
    assert rate_shares(TrainSettings(), 3, 2).tolist() == [1, 1]


def test_batches_of_like_lengths_still_hold_every_row():
    lengths = np.arange(400) % 4
    batches = epoch_batches(400, 10, np.random.default_rng(0), None, lengths)
    assert sorted(np.concatenate(batches)) == list(range(400))
    firsts = [lengths[batch[0]] for batch in batches]
    assert all(len(set(lengths[batch])) == 1 for batch in batches) and firsts != sorted(firsts)


def test_scoring_by_length_puts_the_rows_back(store):
    network = built(store, "late-fusion", {})[0]
    rows = built(store, "late-fusion", {}, as_batches=True)
    plain, by_length = (score(network, rows, "pacs", 1, n) for n in (None, np.arange(9) % 4))
    np.testing.assert_allclose(by_length.scores, plain.scores, atol=1e-5)
