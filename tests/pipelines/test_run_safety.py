"""Nothing leaks between splits, and a run harms nothing around it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import reelcache
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.datasets import task_of
from reelcache.features.store import Dataset, Store
from reelcache.train.data.splits import make_splits
from reelcache.train.experiment import Experiment
from reelcache.train.leakage import seen_digests
from reelcache.train.pacs.models import Alone
from reelcache.train.runs.folder import Run
from reelcache.train.settings import TrainSettings
from tests.conftest import ROOT
from tests.train import labels, pairs


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return pairs.write_pairs(tmp_path_factory.mktemp("store"))


def edited(annotations, change):
    questions = {id: change(int(id[1:]), q) for id, q in annotations.questions.items()}
    return replace(annotations, questions=questions)


@pytest.mark.parametrize("tie", ["bytes", "group"])
def test_the_slice_keeps_copies_and_groups_together(tmp_path, monkeypatch, tie):
    clips = labels.labelled_clips(train=90)
    if tie == "group":
        clips = edited(clips, lambda number, q: q._replace(group=str(number // 3)))
    else:
        digests = {id: {"video": f"digest {int(id[1:]) // 3}"} for id in clips.media}
        monkeypatch.setattr(Dataset, "digests", digests)
    stages = {"appearance": lambda q: labels.showing(q, (2, 1, 8)), "motion": labels.showing}
    store = Store.open(labels.write_labelled(tmp_path, clips, stages))
    data = store.dataset("clips")
    rows = task_of("classification").numbered(clips.questions.values(), labels.CLASSES)
    splits = make_splits(rows, TrainSettings(holdout=0.3), "val", data.split_groups)
    sides = [{int(q.id[1:]) // 3 for q in side} for side in (splits.train, splits.select)]
    assert len(sides[1]) > 3 and not sides[0] & sides[1]


@pytest.mark.parametrize(("objects", "slices"), [(200, False), (900, True)])
def test_an_epoch_is_chosen_only_on_enough_questions(tmp_path, objects, slices):
    store = pairs.write_pairs(tmp_path, pairs.pair_annotations("pairs", (objects, 3, 0)))
    record = Experiment("late-fusion", Store.open(store), "pairs", {}).record(0)
    assert ("slice" in record.selected_on) == slices
    assert record.settings["anneal"] and record.settings["holdout"] == 0.1 * slices


def test_a_given_split_that_shares_groups_is_also_scored_without_them(tmp_path):
    def change(number, question):
        group = "one person" if number in (0, 30, 31, 32, 33) else ""
        return question._replace(group=group)

    def misleading(question):
        return labels.showing(question._replace(label="roar") if question.id == "c34" else question)

    clips = edited(labels.labelled_clips(), change)
    store = labels.write_labelled(tmp_path / "store", clips, {"appearance": misleading})
    result = labels.train(store, tmp_path / "run")
    assert (result["accuracy"], result["overlap"]["accuracy_without"]) == (91.67, 87.5)
    [warning] = reelcache.evaluate(tmp_path / "run")["warnings"]
    assert warning.startswith("4 of the 12 val questions share") and warning.endswith("87.50%.")
    assert result["warnings"] == [warning]


@pytest.mark.parametrize("renamed", [False, True])
def test_an_encoder_is_refused_on_a_question_that_it_saw(tmp_path, renamed):
    now = pairs.pair_annotations("pairs")
    moved = now.split("val")[0]._replace(text="Which of these two is made of glass?")
    now.questions[moved.id] = moved
    then = moved._replace(id="old", media=now.split("train")[0].media) if renamed else moved

    def store_tuned_on(name, questions):
        tuning = {"kind": "pairs", "split": "train", "seen": seen_digests(questions, now)}
        return pairs.write_pairs(tmp_path / name, now, info={"text": {"tuned_on": tuning}})

    with pytest.raises(UsageError, match="tuned on the answers of val"):
        pairs.train(store_tuned_on("grown", [*now.split("train"), then]), tmp_path / "run")
    assert pairs.train(store_tuned_on("same", now.split("train")), tmp_path / "run")["count"] == 24


def test_an_encoder_of_version_0_1_is_refused_once_its_questions_are_no_split(tmp_path):
    now = pairs.pair_annotations("pairs")
    ids = sorted(question.id for question in now.split("train"))

    def store_tuned_on(ids):
        info = {"tuned_on": {"kind": "pairs", "split": "train", "ids_digest": digest_json(ids)}}
        return pairs.write_pairs(tmp_path / str(len(ids)), now, info={"text": info})

    with pytest.raises(UsageError, match="tune-text` again"):
        pairs.train(store_tuned_on(ids[1:]), tmp_path / "run")
    assert pairs.train(store_tuned_on(ids), tmp_path / "run")["count"] == 24


def test_resuming_never_writes_through_links(store, tmp_path):
    out, precious = tmp_path / "run", tmp_path / "precious"
    pairs.train(store, out)
    precious.write_text("mine")
    for path in [path for path in out.rglob("*") if path.is_file() and path.name != "run.json"]:
        path.unlink()
        if path.name not in ("result.json", "metrics.json"):
            path.symlink_to(precious)
    (out / ".lock").unlink(missing_ok=True)
    (out / ".lock").symlink_to(precious)
    pairs.train(store, out)
    assert precious.read_text() == "mine"

    (out / "result.json").unlink()
    (out / "scores").rename(tmp_path / "elsewhere")
    (out / "scores").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="scores is a link"):
        pairs.train(store, out)


def test_an_edited_sweep_is_checked_first_and_its_reports_follow_it(store, tmp_path):
    def sweep(*rows):
        (tmp_path / "plan.yaml").write_text(f"rows: [{', '.join(rows)}]")
        settings = {"epochs": 1, "probe": False}
        reelcache.sweep(
            tmp_path / "plan.yaml", store, out, dataset="pairs", settings=settings, gpus="none"
        )
        return next(out.glob("runs/b-*/seed-0/report.html")).read_text()

    out, first = tmp_path / "out", "{name: A, model: probe}"
    (out / "runs").mkdir(parents=True)
    (tmp_path / "precious").write_text("mine")
    for name in ("table.md", "table.csv"):
        (out / name).symlink_to(tmp_path / "precious")
    assert "Baseline: probe" not in sweep(first, "{name: B, model: probe}")
    assert "Baseline: probe" in sweep(first, "{name: B, model: probe, baseline: A}")
    assert (tmp_path / "precious").read_text() == "mine"
    with pytest.raises(UsageError, match=r"row 'B'.*other settings"):
        sweep("{name: New, model: clip}", "{name: B, model: probe, settings: {stages: image}}")
    assert not list(out.glob("runs/new-*"))


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_names_the_cause(tmp_path, monkeypatch, allocate):
    row = {"features": np.zeros(6, "f2"), "windows": np.zeros((500, 6), "f2")}
    store = pairs.write_pairs(tmp_path / "store", gaps={("audio", "object0005"): row})
    monkeypatch.setattr(Alone, "losses", lambda *_: allocate(2**58))
    with pytest.raises(Error, match=r"out of memory\. The audio of .*object0005.* is 500 long"):
        pairs.train(store, tmp_path / "run", "token-transformer", holdout=0)


def test_rows_that_are_known_to_be_wrong_are_refused(tmp_path, monkeypatch):
    store = pairs.write_pairs(tmp_path / "store")
    pairs.train(store, tmp_path / "before")

    def check_rows(data, stages, refuse=True):
        if refuse and "audio" in stages:
            raise UsageError("Run `extract` again.")
        return ["Then train anew."] * ("audio" in stages)

    monkeypatch.setattr(Dataset, "check_rows", check_rows)
    with pytest.raises(UsageError, match="extract` again"):
        pairs.train(store, tmp_path / "after")
    assert "train anew" in reelcache.evaluate(tmp_path / "before")["warnings"][0]


def test_a_rerun_keeps_unnamed_settings_and_notices_a_dropped_one(store, tmp_path, monkeypatch):
    def train(**settings):
        return reelcache.train_model(
            "clip", store, "pairs", tmp_path, settings=settings, report=False
        )

    result = train(epochs=1, probe=False)
    monkeypatch.setattr("reelcache.train.pacs.backbones.Clip.defaults", {"lr": 0.5})
    assert train(epochs=1) == result
    with pytest.raises(UsageError, match="epochs=1 there and 30 here"):
        train()


def test_an_unfinished_run_of_format_1_resumes_as_that_version_would_have(tmp_path):
    """Version 0.1 wrote the folder, and gave these losses when it was not stopped."""
    old = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1-unfinished", tmp_path / "old")
    settings = {"epochs": 3, "width": 4, "lr": 0.01, "device": "cpu"}
    result = reelcache.train_model(
        "cfpacr+late-fusion", old / "store", "pairs", old / "run", settings=settings, report=False
    )
    losses = [epoch["loss"] for epoch in Run.open(old / "run").history]
    assert losses == pytest.approx([1.347895, 1.202735, 1.119595], abs=1e-4)
    assert (result["accuracy"], result["tau"]) == (91.67, 0.6)
