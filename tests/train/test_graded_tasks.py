"""Several labels an item, and numbers: from training to `score` and the report."""

import json
from itertools import permutations

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import reelcache
from benchmarks.evidence import intervals
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.measures import precision_points
from reelcache.pipelines.cli.training import print_result
from reelcache.train.runs import Run
from tests.train.labels import train, write_labelled
from tests.train.text_models import write_text_model

NAMES = ("<b>dog", "rain", "speech")
SMALL = {"epochs": 12, "batch_size": 16, "width": 16, "block_chunks": 2, "block_width": 4}


def causes(id):
    return np.random.default_rng(int(id[1:-4])).normal(size=3)


def generated(folder, kind, scale=1.0, split=True):
    """The first three features decide the labels, or the number. Returns the store and a table."""
    questions = {}
    for number in range(100):
        x = causes(id := f"c{number}.mp4")
        labels = tuple(name for name, value in zip(NAMES, x, strict=True) if value > 0.3)
        truth = {"labels": labels} if kind == "labels" else {"target": scale * (50 + x[0] - x[1])}
        side = ("train" if number < 70 else "val") * split
        questions[id] = Question(id, side, "", (id,), **truth)

    def showing(*shape):
        def row(question):
            noise = np.random.default_rng(int(question.id[1:-4]) + 999).normal(0, 0.2, (*shape, 8))
            return {"features": (np.pad(causes(question.id), (0, 5)) + noise).astype("f2")}

        return row

    annotations = Annotations(kind, {id: Media(id, id) for id in questions}, questions)
    stages = {"appearance": showing(4, 2), "motion": showing(4)}
    task = TASKS[kind]
    cells = [
        (q.id, q.split, json.dumps(q.labels) if kind == "labels" else q.target)
        for q in questions.values()
    ]
    write_csv(folder / "table.csv", ["video", "split", *task.answer_columns], cells)
    return write_labelled(folder / "store", annotations, stages), folder / "table.csv"


@pytest.mark.parametrize("seed", range(5))
def test_map_is_scikit_learns_also_with_ties(seed):
    rng = np.random.default_rng(seed)
    has = rng.random((40, 4)) < 0.3
    scores = (has + rng.normal(size=has.shape)).round(seed % 2)
    expected = 100 * average_precision_score(has, scores)
    assert precision_points(scores, has).mean() == pytest.approx(expected)


def test_chance_is_the_mean_map_of_all_rankings():
    units = [[Question(str(n), "", "", (), labels=("a",) * (n < 2))] for n in range(5)]
    has = np.arange(5) < 2
    mean = np.mean([average_precision_score(has, order) for order in permutations(range(5))])
    assert TASKS["labels"].metric.chance(units, ["a"]) == pytest.approx(100 * mean)


@pytest.mark.parametrize("model", ["probe", "hga"])
def test_several_labels_are_learned_scored_and_reported(tmp_path, model, capsys):
    store, table = generated(tmp_path, "labels")
    result = train(store, tmp_path / "run", model, True, **(SMALL if model == "hga" else {}))
    scored = Run.open(tmp_path / "run").scored()
    has = [[name in q.labels for name in NAMES] for q in scored.questions]
    assert result["map"] == round(100 * average_precision_score(has, scored.scores), 2) > 85
    assert result["baselines"]["chance"] < result["interval"][0] < result["map"]
    assert "accuracy" not in result and ("probe" in result["baselines"]) == (model != "probe")
    rescored = reelcache.score(table, tmp_path / "run/predictions/predictions-val.json")
    assert (rescored["map"], rescored["classes"]) == (result["map"], result["classes"])
    assert reelcache.evaluate(tmp_path / "run")["map"] == result["map"]
    page = (tmp_path / "run/report.html").read_text()
    assert "mAP on val" in page and "<b>dog" not in page and "Accuracy" not in page
    print_result(result)
    assert f"mAP {result['map']:.2f}% on 30 val items" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "scale"), [("probe", 1e-4), ("probe", 1e6), ("hga", 1e6)])
def test_a_number_is_learned_in_any_unit(tmp_path, model, scale):
    store, table = generated(tmp_path, "number", scale)
    result = train(store, tmp_path / "run", model, True, **(SMALL if model == "hga" else {}))
    file = tmp_path / "run/predictions/predictions-val.json"
    rows = json.loads(file.read_text()).values()
    errors = [abs(row["prediction"] - row["answer"]) for row in rows]
    assert result["mae"] == pytest.approx(np.mean(errors), rel=1e-4)
    assert result["interval"][0] < result["mae"] < result["interval"][1]
    assert 0 < result["mae"] < result["baselines"]["median"] / 2
    assert result["verdict"].startswith(
        ("probe beats the training median", "hga does not beat the p")
    )
    assert reelcache.score(table, file)["mae"] == pytest.approx(result["mae"], rel=1e-4)
    assert result["near_copies"]["count"] == 0  # though three numbers decide all features
    assert "MAE on val" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("kind", ["labels", "number"])
def test_lm_beats_the_simplest_rival(tmp_path, kind, gpu):
    (tmp_path / "bert").mkdir()
    settings = {"lm": str(write_text_model(tmp_path / "bert")), "epochs": 8, "lr": 3e-3}
    settings["device"] = gpu
    result = train(generated(tmp_path, kind)[0], tmp_path / "run", "lm", probe=False, **settings)
    assert result["verdict"] in ("lm beats chance.", "lm beats the training median.")


@pytest.mark.parametrize(("kind", "metric", "sign"), [("labels", "map", 1), ("number", "mae", -1)])
def test_a_sweep_ranks_by_their_metric(tmp_path, kind, metric, sign):
    store, _ = generated(tmp_path, kind)
    settings = SMALL | {"epochs": 6, "holdout": 0.2, "probe": False}
    rows = [{"model": "hga", "grid": {"lr": [1e-9, 3e-3]}}]
    plan = {"title": "Rates", "dataset": "clips", "seeds": [1], "settings": settings, "rows": rows}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    result = reelcache.sweep(tmp_path / "plan.yaml", store, tmp_path / "out", report=False)
    untrained, trained = result["rows"]
    assert sign * trained[metric] > sign * untrained[metric]
    assert trained["selection_accuracy"] > 0
    assert trained["chosen"] and "chosen" not in untrained
    assert "ccuracy" not in (tmp_path / "out/table.md").read_text()


def test_score_reads_a_list_without_a_header(tmp_path):
    (tmp_path / "truth.txt").write_text("a.mp4 1\nb.mp4 -3\n")
    (tmp_path / "p.json").write_text('{"a.mp4": 2, "b.mp4": -1}')
    result = reelcache.score(tmp_path / "truth.txt", tmp_path / "p.json", header="video,target")
    assert result["mae"] == 1.5


def test_intervals_cover_the_truth():
    covered = intervals.graded_coverages(draws=25, large=3000)
    assert np.mean([share for share, _ in covered.values()]) >= 93, covered


def test_the_epoch_with_the_least_error_is_chosen(tmp_path):
    store, _ = generated(tmp_path, "number")
    settings = SMALL | {"epochs": 4, "holdout": 0.3, "probe": False}
    result = train(store, tmp_path / "run", "hga", **settings)
    errors = [-epoch["accuracy"] for epoch in Run.open(tmp_path / "run").history]
    assert 0 < errors[result["epoch"] - 1] == min(errors) < max(errors)


@pytest.mark.parametrize(("kind", "metric"), [("labels", "map"), ("number", "mae")])
def test_they_are_cross_validated_over_seeds(tmp_path, kind, metric):
    store, _ = generated(tmp_path, kind, split=False)
    result = reelcache.train_model("probe", store, "clips", tmp_path / "run", folds=3, seeds=2)
    assert result["count"] == 100
    assert result["map"] > 90 if metric == "map" else result["mae"] < 0.3


@pytest.mark.parametrize(
    ("model", "settings"), [("igv+hga", {}), ("hga", {"blend": True}), ("hga", {"loss": "hinge"})]
)
def test_what_needs_one_right_answer_is_refused(tmp_path, model, settings):
    with pytest.raises(UsageError, match="need one right answer"):
        train(generated(tmp_path, "number")[0], tmp_path / "run", model, **settings)


@pytest.mark.parametrize(
    ("truth", "name", "text", "value"),
    [
        ("target\na.mp4,1\nb.mp4,-3", "p.csv", "id,prediction\na.mp4,2\nb.mp4,-1", 1.5),
        ("target\na.mp4,1\nb.mp4,-3", "p.json", '{"a.mp4": 2, "b.mp4": -1}', 1.5),
        ("target\na.mp4,1\nb.mp4,-3", "p.json", '{"a.mp4": NaN, "b.mp4": -1}', None),
        ("target\na.mp4,1\nb.mp4,-3", "p.csv", "id,prediction\na.mp4,\nb.mp4,-1", None),
        ("labels\na.mp4,x;y\nb.mp4,y", "p.csv", "id,prediction\na.mp4,x;y\nb.mp4,", 100),
        ("labels\na.mp4,x;y\nb.mp4,y", "p.json", '{"a.mp4": ["y"], "b.mp4": ["y"]}', 75),
        ("labels\na.mp4,x;y\nb.mp4,y", "p.csv", "id,prediction,p_x\na.mp4,,.1\nb.mp4,,.2", 75),
        ("labels\na.mp4,x;y\nb.mp4,y", "p.csv", "id,prediction,P X\na.mp4,x,.6\nb.mp4,,.2", None),
        ("labels\na.mp4,x;y\nb.mp4,y", "p.json", '{"a.mp4": [0.1, 0.2], "b.mp4": []}', None),
    ],
)
def test_score_reads_files_made_elsewhere(tmp_path, truth, name, text, value):
    (tmp_path / "truth.csv").write_text(f"video,{truth}")
    (tmp_path / name).write_text(text)
    if value is None:
        with pytest.raises(UsageError, match="the entry for a"):
            reelcache.score(tmp_path / "truth.csv", tmp_path / name)
    else:
        result = reelcache.score(tmp_path / "truth.csv", tmp_path / name)
        assert result.get("map", result.get("mae")) == value


@pytest.mark.parametrize(("kind", "metric"), [("labels", "map"), ("number", "mae")])
def test_they_train_in_folds_on_cuda(tmp_path, gpu, kind, metric):
    store, settings = generated(tmp_path, kind)[0], SMALL | {"epochs": 2, "folds": 2}
    settings |= {"probe": False, "dropout_scale": 0, "precision": "float32", "batch_size": 64}
    on_gpu, on_cpu = (
        train(store, tmp_path / device, "hga", device=device, **settings) for device in (gpu, "cpu")
    )
    assert on_gpu["count"] == 100 and on_gpu[metric] == pytest.approx(on_cpu[metric], rel=0.02)
