import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.rows import Absent
from reelcache.features.tasks.metrics import score_predictions
from reelcache.features.tasks.predictions import read_predictions
from reelcache.pipelines.training import evaluate, train_model
from reelcache.train.inference import predict
from reelcache.train.runs.folder import Run
from tests.train.pairs import (
    QUICK,
    in_process,
    object_row,
    pair_annotations,
    text_row,
    train,
    write_pairs,
)

MODEL = "cfpacr+late-fusion"
OWN_SCORER = """
from pathlib import Path
from torch import nn
from reelcache.train.pacs.scorers import Scorer, object_vector

Path(__file__).with_suffix(".ran").touch()

class Own(Scorer):
    @classmethod
    def inputs(cls, setup):
        return {"seen": object_vector("audio" if "audio" in setup.modalities else "motion")}

    def __init__(self, setup, shapes):
        super().__init__(setup, shapes)
        self.out = nn.Linear(shapes["seen"][0], 1)

    def forward(self, batch):
        return self.out(batch["seen"]).squeeze(-1)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def finished(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(store, out, MODEL, tau=0.3)
    return out


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows_for(question):
    media = pair_annotations().media
    rows = {
        stage: {id: object_row(stage, media[id]) for id in question.media}
        for stage in ("image", "motion", "audio")
    }
    return {**rows, "text": {question.id: text_row(question)}}


def test_the_commands(store, tmp_path):
    settings = [word for key, value in QUICK.items() for word in ("--set", f"{key}={value}")]
    arguments = ["--store", store, "--dataset", "pairs", "--out", tmp_path, *settings]
    trained = json.loads(in_process("train", MODEL, *arguments, "--seeds", 2, "--json"))
    accuracies = [run["accuracy"] for run in trained["runs"]]
    assert [run["seed"] for run in trained["runs"]] == [0, 1]
    assert trained["accuracy"] == pytest.approx(np.mean(accuracies), abs=0.01)
    assert trained["deviation"] == pytest.approx(np.std(accuracies, ddof=1), abs=0.01)
    assert (tmp_path / "seed-1" / "report.html").exists()
    shown = in_process("evaluate", tmp_path, "--split", "val", "--set", "device=cpu")
    assert f"{trained['accuracy']:.2f} ± " in shown and "on 24 val questions" in shown
    assert "the backbone alone gives" in shown and "object-disjoint slice of train" in shown


def test_a_run_holds_its_scores_and_official_predictions(finished):
    run = Run.open(finished)
    questions = run.scored().questions
    official = read_predictions("pacs", finished / "predictions" / "predictions-val.json")
    assert score_predictions("pacs", questions, official)["accuracy"] == run.result["accuracy"]
    assert len(read_predictions("pacs", finished / "predictions" / "predictions-test.json")) == 12
    curve = run.analysis["tau_curve"]["report"]
    assert (curve[0], curve[3]) == (run.result["without_cf"]["accuracy"], run.result["accuracy"])
    kinds = {path.suffix for path in contents(finished) if path.name[0] != "."}
    assert kinds == {".json", ".safetensors", ".reelcache"}


def test_evaluate_repeats_the_result_and_writes_nothing(finished):
    before, result = contents(finished), evaluate(finished)
    assert result.items() <= Run.open(finished).result.items()
    assert contents(finished) == before


def test_evaluate_on_other_splits(finished, tmp_path):
    assert "TRAINED on train" in evaluate(finished, split="train")["warnings"][0]
    assert evaluate(finished, split="test", out=tmp_path)["accuracy"] is None
    assert (tmp_path / "predictions-test.json").exists()
    with pytest.raises(UsageError, match="Did you mean 'test'"):
        evaluate(finished, split="tset")


def test_a_run_keeps_its_rows_when_the_store_moves_and_changes(tmp_path):
    result = train(write_pairs(tmp_path / "store"), tmp_path / "run", epochs=6)
    (tmp_path / "store").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="--store"):
        evaluate(tmp_path / "run")
    assert train(tmp_path / "moved", tmp_path / "run", epochs=6) == result

    blank = {
        ("audio", id): {"features": np.zeros(6, "f2"), "windows": np.zeros((1, 6), "f2")}
        for id in pair_annotations().media
    }
    write_pairs(tmp_path / "moved", gaps=blank)
    evaluate(tmp_path / "run", store=tmp_path / "moved", out=tmp_path)
    original = tmp_path / "run" / "predictions" / "predictions-val.json"
    assert (tmp_path / "predictions-val.json").read_text() == original.read_text()
    with pytest.raises(UsageError, match="on other data"):
        train(tmp_path / "moved", tmp_path / "run", epochs=6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.5}, "lr=0.01 there and 0.5 here"),
        ({"seed": 1}, "seed=0 there and 1 here"),
        ({"model": "cfpacr+audioclip"}, "a run of cfpacr\\+late-fusion"),
        ({"seeds": 2}, "a single run"),
    ],
)
def test_a_folder_is_never_overwritten(store, finished, changes, message):
    before = contents(finished)
    with pytest.raises(UsageError, match=message):
        train(store, finished, **{"model": MODEL, "tau": 0.3, **changes})
    assert contents(finished) == before


def test_seeds_extend_a_folder_of_the_same_settings_only(store, tmp_path):
    two = train(store, tmp_path, seeds=2, epochs=1)
    assert train(store, tmp_path, seeds=3, epochs=1)["runs"][:2] == two["runs"]
    with pytest.raises(UsageError, match="other settings"):
        train(store, tmp_path, seed=7, epochs=2)


def test_other_files_and_other_writers_are_respected(store, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another process"):
        train(store, tmp_path)
    (tmp_path / "metrics.json").write_text("mine")
    for out in (tmp_path, tmp_path / "metrics.json", tmp_path / "metrics.json" / "run"):
        with pytest.raises(UsageError, match="--out"):
            train(store, out)
    assert (tmp_path / "metrics.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "dataset", "settings", "message"),
    [
        ("cfpacr+latefusion", "pairs", {}, "Did you mean 'cfpacr\\+late-fusion'"),
        ("cfpacr", "pairs", {}, "no model 'cfpacr'"),
        ("mcr+hga", "pairs", {}, "this dataset holds questions on two objects"),
        ("absent.py:Own", "pairs", {}, "Cannot read absent.py"),
        ("clip", "pair", {}, "Did you mean 'pairs'"),
        ("clip", "pairs", {"epoch": 1}, "Did you mean 'epochs'"),
        ("clip", "pairs", {"lr": "fast"}, "lr='fast'"),
        ("clip", "pairs", {"device": "cuda:99"}, "no device 'cuda:99'"),
        ("clip", "pairs", {"report_split": "test"}, "no labelled question"),
    ],
)
def test_wrong_calls_leave_nothing_behind(store, tmp_path, model, dataset, settings, message):
    with pytest.raises(UsageError, match=message):
        train_model(model, store, dataset, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_missing_stage_names_the_command_that_adds_it(tmp_path):
    store = write_pairs(tmp_path / "my store", stages=("image", "text"))
    command = f"reelcache extract SOURCE --store '{store}' --name pairs .*--stages audio,motion"
    with pytest.raises(UsageError, match=command):
        train(store, tmp_path / "run")


def test_gaps_stop_the_run_unless_skipped_and_counted(tmp_path):
    gaps = {
        ("audio", "object0001"): Absent("it has no sound"),
        ("image", "object0041"): "its box lies outside the frame",
    }
    store = write_pairs(tmp_path / "store", gaps=gaps)
    with pytest.raises(UsageError) as refusal:
        train(store, tmp_path / "run")
    result = train(store, tmp_path / "run", skip_missing=True)
    assert "skip_missing=true" in str(refusal.value)
    for message in (str(refusal.value), result["warnings"][0]):
        assert "4 train, 4 val questions" in message
        assert "1 without audio (it has no sound): object0001" in message
        assert "1 without image (its box lies outside the frame): object0041" in message
    assert (result["dropped"], result["count"]) == ({"train": 4, "val": 4}, 20)
    assert evaluate(tmp_path / "run")["dropped"] == {"val": 4}
    assert train(store, tmp_path / "unaffected", inputs="question,video")["dropped"] == {}


def test_a_split_that_was_never_extracted_is_left_out(tmp_path):
    ids = {id for question in pair_annotations().split("test") for id in question.media}
    store = write_pairs(tmp_path / "store", gaps={("image", id): "no file" for id in ids})
    result = train(store, tmp_path / "run")
    assert result["warnings"] == ["The test split has no features, and is left out."]


def test_rows_lost_since_training_are_not_skipped_in_silence(tmp_path):
    train(write_pairs(tmp_path / "store"), tmp_path / "run", skip_missing=True)
    shutil.rmtree(next(path for path in (tmp_path / "store").glob("audio/*/*") if path.is_dir()))
    with pytest.raises(Error, match="missing from the store"):
        evaluate(tmp_path / "run")


def test_tuned_encoders_and_random_weights_are_never_unannounced(tmp_path):
    annotations = pair_annotations("pairs")

    def store_tuned_on(split, name):
        ids = sorted(question.id for question in annotations.split(split))
        tuning = {"kind": "pairs", "split": name, "ids_digest": digest_json(ids)}
        info = {"text": {"tuned_on": {"earlier": tuning}}, "image": {"random_weights": True}}
        return write_pairs(tmp_path / split, annotations, info=info)

    with pytest.raises(UsageError, match="tuned on the answers of val"):
        train(store_tuned_on("val", "train"), tmp_path / "run")
    result = train(store_tuned_on("test", "val"), tmp_path / "run")
    assert "RANDOM weights" in result["warnings"][0] and "NAMED val" in result["warnings"][1]
    assert result["splits"] == {}
    with pytest.raises(UsageError, match="tuned on the answers of test"):
        evaluate(tmp_path / "run", split="test")


def test_two_training_questions_suffice(tmp_path):
    store = write_pairs(tmp_path / "store", pair_annotations("pairs", (2, 2, 0)))
    result = train(store, tmp_path / "run", MODEL, batch_size=3)
    assert (result["epoch"], result["tau"]) == (2, 0.25)
    assert result["selected_on"].startswith("nothing")


def test_predict_gives_the_scores_of_the_run_without_a_store(finished):
    run = Run.open(finished)
    question = run.scored().questions[0]
    answer = predict(run, question, rows_for(question))
    assert answer["scores"] == pytest.approx(run.scored().scores[0], abs=1e-5)
    shown = answer["explanation"]
    tie = np.array(shown["audiovisual"]) - 0.3 * np.array(shown["visual"])
    assert shown["debiased"] == pytest.approx(tie) and shown == run.explanations[question.id]
    silent = rows_for(question)
    silent["audio"][question.media[1]] = Absent("it has no sound")
    with pytest.raises(UsageError, match=f"has no sound.*{question.media[1]}"):
        predict(run, question, silent)


def test_predict_names_the_material_of_one_object(store, tmp_path):
    train(store, tmp_path, task="material", epochs=6)
    question = pair_annotations().split("val")[0]._replace(media=("object0041",))
    answer = predict(Run.open(tmp_path), question, rows_for(question))
    assert answer["choices"][np.argmax(answer["scores"])] == "metal"


def test_a_run_of_own_code_runs_it_only_for_who_trusts_it(store, tmp_path, monkeypatch):
    file = tmp_path / "c++" / "own.py"
    file.parent.mkdir()
    file.write_text(OWN_SCORER)
    model, out = f"cfpacr+{file}:Own", tmp_path / "run"
    with pytest.raises(UsageError, match="Did you mean 'Own'"):
        train(store, out, f"{model}s")
    accuracy = train(store, out, model)["accuracy"]
    assert evaluate(out)["accuracy"] == accuracy

    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "another user"))
    for name in [name for name in sys.modules if name.startswith("reelcache_backbone_")]:
        monkeypatch.delitem(sys.modules, name)
    file.with_suffix(".ran").unlink()
    with pytest.raises(UsageError, match="--code FILE"):
        evaluate(out)
    assert not file.with_suffix(".ran").exists()
    assert evaluate(out, code=[file])["accuracy"] == accuracy

    file.write_text(OWN_SCORER + "# edited\n")
    for call in (lambda: evaluate(out), lambda: train(store, out, model)):
        with pytest.raises(UsageError, match=r"unchanged copy|was edited"):
            call()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("run.json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "Upgrade"),
        ("run.json", lambda data: data.replace(b'"pin"', b'"pn"'), "damaged"),
        ("run.json", lambda data: data.replace(b'"width": 16', b'"width": 8'), "does not fit"),
        ("metrics.json", lambda data: data.replace(b'"accuracy"', b'"a"'), "damaged"),
        ("checkpoints/*.safetensors", lambda data: data[:-9], "Cannot read"),
    ],
)
def test_damaged_runs_get_a_message(finished, tmp_path, file, damage, message):
    [path] = shutil.copytree(finished, tmp_path / "run").glob(file)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Error, match=message):
        evaluate(tmp_path / "run")


def test_reading_a_run_needs_no_torch(finished):
    script = (
        "import sys; from reelcache.train.runs.folder import Run; "
        "Run.open(sys.argv[1]).scored().figures(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, finished]).returncode == 0


def test_the_documented_backbone_learns(store, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/own-backbone.md").read_text(encoding="utf-8")
    (tmp_path / "bilinear.py").write_text(page.split("```python\n")[2].split("```")[0])
    model = f"cfpacr+{tmp_path / 'bilinear.py'}:Bilinear"
    assert train(store, tmp_path / "run", model, epochs=10, lr=0.1)["accuracy"] == 100
