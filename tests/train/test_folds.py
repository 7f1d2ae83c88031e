"""Cross-validation, near copies, and the comparison of stages."""

import csv
import json
import tracemalloc

import numpy as np
import pytest

import reelcache
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.cli.training import print_result
from reelcache.train.data.splits import Fold
from reelcache.train.leakage import near_copies
from reelcache.train.runs import Run
from tests.extract import models
from tests.extract.seeded import pictures, write_media
from tests.train.labels import train, write_labelled
from tests.train.pairs import in_process


def clips(count=60, **fields):
    """Each field is a function of the clip's number."""
    fields = {"label": lambda n: "abc"[n % 3], "split": lambda n: "", **fields}
    rows = [
        Question(f"c{n}", text="", media=(f"c{n}",), **{k: f(n) for k, f in fields.items()})
        for n in range(count)
    ]
    return Annotations("classification", {q.id: Media(q.id) for q in rows}, {q.id: q for q in rows})


def stage(signal=8.0, recording=lambda n: n):
    """Clips show their class and their recording, with a little noise of their own."""

    def row(question):
        n = int(question.id[1:])
        shared, own = (
            np.random.default_rng(s).normal(size=64) for s in ([1, recording(n)], [2, n])
        )
        return {"features": (signal * np.eye(64)[n % 3] + shared + own / 10).astype("f2")[None]}

    return row


def store_of(tmp_path, annotations, **stages):
    return write_labelled(tmp_path / "store", annotations, stages or {"appearance": stage()})


def test_small_data_reports_every_row_once_and_finds_the_wrong_labels(tmp_path, capsys):
    store = store_of(tmp_path, clips(label=lambda n: "abc"[(n + (n in (4, 30))) % 3]))
    result = train(store, tmp_path / "run", report=True)
    assert (result["count"], result["folds"], result["accuracy"]) == (60, 5, 96.67)
    ids = [question.id for question in Run.open(tmp_path / "run").scored().questions]
    assert sorted(ids) == sorted(f"c{n}" for n in range(60))
    with (tmp_path / "run/mistakes.csv").open(encoding="utf-8-sig") as file:
        listed = sorted((r["id"], r["label"], r["prediction"]) for r in csv.DictReader(file))
    assert listed == [("c30", "b", "a"), ("c4", "c", "b")]
    assert {mistake["id"] for mistake in result["likely_wrong_labels"]} == {"c4", "c30"}
    assert "Likely wrong labels" in (tmp_path / "run/report.html").read_text()
    print_result(result)
    assert "on 60 items in 5 folds" in capsys.readouterr().out

    assert train(store, tmp_path / "run") == result
    assert reelcache.evaluate(tmp_path / "run")["accuracy"] == 96.67
    kept = reelcache.evaluate(tmp_path / "run", split="train")
    assert kept["count"] == 60 and "TRAINED" in kept["warnings"][0]
    assert train(store, tmp_path / "one", folds=0)["count"] < 30


def test_the_majority_class_of_folds_is_never_below_chance(tmp_path):
    result = train(store_of(tmp_path, clips(12)), tmp_path / "run")
    assert result["baselines"] == {"chance": 33.33, "majority": 33.33}


def test_given_splits_are_kept_unless_folds_are_asked_for(tmp_path):
    store = store_of(tmp_path, clips(split=lambda n: "train" if n < 45 else "test"))
    assert train(store, tmp_path / "one")["count"] == 15
    assert train(store, tmp_path / "all", folds=3)["count"] == 60
    for wrong in ({"folds": 1}, {"folds": 61}, {"folds": 3, "report_split": "test"}):
        with pytest.raises(UsageError, match="folds"):
            train(store, tmp_path / "wrong", **wrong)


def test_a_group_is_never_judged_by_its_own_clips(tmp_path):
    """Only the recording tells the class, so all that can be learned is a leak."""
    stages = {"appearance": stage(0, lambda n: n % 30)}
    leaky = train(store_of(tmp_path / "a", clips(120), **stages), tmp_path / "a/run")
    assert leaky["accuracy"] > 95 and leaky["near_copies"]["count"] > 110
    annotations = clips(120, group=lambda n: f"r{n % 30}")
    grouped = train(store_of(tmp_path / "b", annotations, **stages), tmp_path / "b/run")
    assert grouped["accuracy"] < 60 and grouped["near_copies"]["count"] == 0


def test_published_folds_are_used_and_an_unlearnable_class_is_no_wrong_label(tmp_path):
    annotations = clips(fold=lambda n: str(n // 15), label=lambda n: "abc"[n % 3] if n else "0")
    store = store_of(tmp_path, annotations)
    result = train(store, tmp_path / "run")
    assert result["by_fold"] == {"0": 93.33, "1": 100, "2": 100, "3": 100}
    assert result["likely_wrong_labels"] == []
    with pytest.raises(UsageError, match="--folds 4"):
        train(store, tmp_path / "other", folds=5)


def test_a_network_and_its_probe_share_the_folds(tmp_path):
    def frames(question):
        return {"features": np.tile(stage(1)(question)["features"], (2, 1, 1))}

    stages = {"appearance": frames, "motion": lambda q: {"features": frames(q)["features"][:, 0]}}
    store = store_of(tmp_path, clips(), **stages)
    network = train(store, tmp_path / "blind", "blind", folds=3, epochs=1)
    assert network["count"] == 60
    assert network["baselines"]["probe"] == train(store, tmp_path / "probe", folds=3)["accuracy"]


@pytest.mark.parametrize("signal", [0, 4, 40])
def test_clips_of_one_recording_are_near_copies_and_those_of_one_class_are_not(tmp_path, signal):
    annotations = clips(split=lambda n: "train" if n < 42 else "val")
    made = stage(signal, lambda n: n - 42 if n >= 42 and n % 2 else n)
    result = train(store_of(tmp_path, annotations, appearance=made), tmp_path / "run")
    copies, scored = result["near_copies"], Run.open(tmp_path / "run").scored()
    assert copies["examples"] == {f"c{n}": f"c{n - 42}" for n in range(43, 60, 2)}
    assert copies["count"] == 9
    assert copies["accuracy_without"] == round(100 * scored.correct[::2].mean(), 2)
    assert "9 of the 18 reported rows have a near copy" in result["warnings"][0]


def test_near_copies_of_long_recordings_are_found_in_little_memory(tmp_path):
    made = stage(recording=lambda n: 1 if n == 49 else n)

    def two_megabytes(question):
        return {"features": made(question)["features"].repeat(2**14 * (question.id != "c0"), 0)}

    annotations = clips()
    data = Store.open(store_of(tmp_path, annotations, appearance=two_megabytes)).dataset("clips")
    rows = list(annotations.questions.values())
    tracemalloc.start()
    try:
        copies = near_copies(data.stages, data, [Fold("", rows[:42], rows[42:])])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert copies.originals == {"c49": "c1"}  # though the row of c0 is empty
    assert peak < 50e6


def test_compare_ranks_the_stages_on_the_same_folds(tmp_path):
    stages = {"noise": stage(0), "sharp": stage(8), "twin": stage(7)}
    store = store_of(tmp_path, clips(66, split=lambda n: "train" if n < 60 else "test"), **stages)
    result = reelcache.compare(store, "clips", out=tmp_path / "page.html")
    *best, worst = result["stages"]
    assert result["count"] == 60 and [row["accuracy"] for row in best] == [100, 100]
    assert worst["stage"] == "noise" and worst["gain"]["interval"][1] < 0
    assert worst["gain"]["points"] == pytest.approx(worst["accuracy"] - 100)
    assert result["verdict"] == "sharp is level with twin."
    close = store_of(tmp_path / "close", clips(), first=stage(3), second=stage(2.5))
    assert reelcache.compare(close, "clips")["verdict"].endswith("over second may be luck.")
    assert (tmp_path / "page.html").read_text().count("image/svg+xml") == 2
    with pytest.raises(UsageError, match="sharp"):
        reelcache.compare(store, "clips", stages=["shrap"])
    with pytest.raises(UsageError, match="2 or more"):
        reelcache.compare(store, "clips", folds=1)


def test_compare_leaves_test_out_of_published_folds_and_says_when_they_split_a_group(tmp_path):
    fields = {"fold": lambda n: str(n // 15), "group": lambda n: f"r{n % 44}"}
    store = store_of(tmp_path, clips(split=lambda n: "train" if n < 45 else "test", **fields))
    result = reelcache.compare(store, "clips")
    assert (result["count"], result["folds"], result["overlap"]["count"]) == (45, 3, 2)
    assert result["warnings"][0].startswith("2 of the 45 val questions share a video or a group")


def test_a_sweep_in_folds_chooses_nothing_since_it_reports_every_row(tmp_path):
    store = store_of(tmp_path, clips(), noise=stage(0), sharp=stage(8))
    rows = [{"model": "probe", "settings": {"folds": 3}, "grid": {"stages": ["noise", "sharp"]}}]
    (tmp_path / "plan.yaml").write_text(json.dumps({"dataset": "clips", "rows": rows}))
    result = reelcache.sweep(tmp_path / "plan.yaml", store, tmp_path / "out", report=False)
    assert [row.get("chosen") for row in result["rows"]] == [None, None]
    assert "without folds" in result["warnings"][0]
    assert "reported on all rows, in 3 folds" in (tmp_path / "out/table.md").read_text()


def test_the_probe_beside_a_network_reads_as_many_clips_as_it_does(tmp_path):
    """The class is the middle of three clips, which two clips average away."""

    def frames(question):
        bump_C11 = np.array([-1, 2, -1], "f2")[:, None, None]
        return {"features": bump_C11 * stage()(question)["features"]}

    store, annotations = tmp_path / "store", clips(split=lambda n: "train" if n < 42 else "val")
    with DatasetWriter(Store.create(store), "clips", annotations) as writer:
        writer.add_stage("appearance", {}, info={"fps": 1})
        for id, question in annotations.questions.items():
            writer.add("appearance", id, frames(question))
    beside = [
        train(store, tmp_path / f"blind{n}", "blind", epochs=1, clips=n)["baselines"]["probe"]
        for n in (3, 2)
    ]
    assert beside[0] > 90 > beside[1]


@pytest.mark.parametrize("column", ["label", "labels", "target"])
def test_from_videos_to_folds_beside_zero_shot_and_on_to_predictions(tmp_path, monkeypatch, column):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "cache"))
    cells = {"label": ("dog", "ball"), "labels": ("dog;ball", "ball"), "target": (-1.5, 4)}[column]
    for n in range(6):
        write_media(tmp_path / f"{n}.mkv", np.stack([pictures(n)[0, :32, :32]] * 4))
    rows = [f"{n}.mkv,{cells[n % 2]}" for n in range(6)]
    (tmp_path / "t.csv").write_text("\n".join([f"video,{column}", *rows]))
    settings = {"appearance.model": models.clip(), "precision": "float32"}
    reelcache.extract_features(
        "t.csv", "store", name="clips", stages=["appearance"], settings=settings
    )
    result, metric = (
        train("store", "run", folds=3),
        {"label": "accuracy", "labels": "map", "target": "mae"}[column],
    )
    assert reelcache.score("t.csv", "run/predictions/predictions-val.json")[
        metric
    ] == pytest.approx(result[metric], rel=1e-4)
    [compared] = reelcache.compare("store", "clips", folds=3)["stages"]
    assert compared[metric] == result[metric]
    assert compared.get("zero-shot") == result["baselines"].get("zero-shot")
    if column == "target":
        assert list(result["baselines"]) == ["median"]
    else:
        reelcache.predict("zero-shot", "t.csv", "zero.csv", settings=settings)
        assert result["baselines"]["zero-shot"] == reelcache.score("t.csv", "zero.csv")[metric]
        assert "over_zero_shot" in result
    seen = reelcache.evaluate("run", split="train")[metric]
    for file in ("said.csv", "said.json", "said.jsonl"):
        reelcache.predict("run", "t.csv", file, store="store")
        assert reelcache.score("t.csv", file)[metric] == pytest.approx(seen, rel=1e-3, abs=1e-5)
    assert "95% interval" in in_process("score", "t.csv", "said.csv")
    answer = reelcache.ask("run", "0.mkv", out="a.html")["answer"]
    assert isinstance(answer, {"label": str, "labels": list, "target": float}[column])
