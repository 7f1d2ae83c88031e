import csv
import json
import resource
from pathlib import Path

import numpy as np
import pytest

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.predicting import predict
from reelcache.train.runs.folder import Run
from tests.features.stores import files_of, flip_bit
from tests.train.pairs import in_process
from tests.train.text_models import write_text_model

EXTRACTORS = """
import numpy as np
import reelcache
from reelcache.features.common.rows import Absent, Failure

WORDS = ("cat", "dog")

class Seen(reelcache.Extractor):
    fps: float | None = None
    inner: tuple[int, ...] = ()

    def extract(self, model, samples):
        for sample in samples:
            path = sample.item.files.video
            content = (path / "1.jpg" if path.is_dir() else path).read_bytes()
            if b"mute" in content and not self.fps:
                yield Absent("it is mute")
                continue
            vector = np.float32([b"cat" in content, b"dog" in content, len(content) / 50])
            shape = (len(content) if self.fps else 2, *self.inner, 3)
            yield {"features": vector + np.zeros(shape, "f4")} if content else Failure("empty")

class Read(reelcache.Extractor):
    reads = "text"

    def extract(self, model, samples):
        for sample in samples:
            yield {"features": np.float32([[word in sample.text.joined for word in WORDS]])}
"""
RECIPE = """
stages:
  appearance: {extractor: 'own.py:Seen', inner: [1], fps: 1}
  motion: {extractor: 'own.py:Seen'}
  text: {extractor: 'own.py:Read', tasks: [pairs, open, choices]}
"""
ANIMALS = ["cat", "dog"] * 6
TABLES = {
    "classification": ("label", lambda n, animal: animal),
    "labels": ("labels", lambda n, animal: f"{animal};pet"),
    "number": ("target", lambda n, animal: 100 if animal == "cat" else 300),
    "open": ("question,answer", lambda n, animal: f"what is it,{animal}"),
    "choices": ("question,a0,a1,answer", lambda n, animal: f"which,cat,dog,{animal}"),
    "pairs": ("video2,question,answer", lambda n, animal: f"{n ^ 1}.mp4,which is a cat,{n % 2}"),
}


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Trains on files that name an animal, and leaves two more in new/."""
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(EXTRACTORS)
    Path("own.yaml").write_text(RECIPE)
    Path("new").mkdir()
    for number, animal in enumerate(ANIMALS):
        Path(f"{number}.mp4").write_text(animal + "." * number)
    Path("new/a.mp4").write_text("cat..........")  # the bytes of 10.mp4
    Path("new/=b.mp4").write_text("a dog")

    def train(task, model="probe", **settings):
        header, cells = TABLES[task]
        rows = (
            f"{n}.mp4,{'train' if n < 8 else 'val'},{cells(n, a)}" for n, a in enumerate(ANIMALS)
        )
        Path("table.csv").write_text("\n".join([f"video,split,{header}", *rows]))
        stages = ["appearance", "motion", "text"][: 3 if "question" in header else 2]
        reelcache.extract_features(
            "table.csv", "store", recipe="own.yaml", stages=stages, gpus="none"
        )
        reelcache.train_model(model, "store", "table", "run", settings=settings, report=False)

    return train


def test_a_file_outside_the_class_folders_is_predicted_but_not_trained_on(trained):
    for number, animal in enumerate(ANIMALS):
        Path("new", animal).mkdir(exist_ok=True)
        Path(f"{number}.mp4").rename(f"new/{animal}/{number}.mp4")
    reelcache.extract_features("new", "store", recipe="own.yaml", gpus="none")
    reelcache.train_model("probe", "store", "new", "run", report=False)
    rows = predict("run", "new", "said.csv", code=["own.py"], gpus="none")["predictions"]
    assert reelcache.score("new", "said.csv")["count"] == 12
    assert {row["id"]: row["prediction"] for row in rows[12:]} == {"=b.mp4": "dog", "a.mp4": "cat"}


def test_a_folder_is_labelled_and_its_features_are_kept(trained):
    trained("classification")
    command = ["predict", "run", "new", "--out", "said.csv", "--code", "own.py", "--store", "kept"]
    assert "appearance: 2 computed, 0 cached" in in_process(*command)
    Path("new/empty.mp4").write_bytes(b"")
    again = json.loads(in_process(*command, "--json", status=1))
    assert again["stages"]["appearance"]["cached"] == 2
    assert [failure["id"] for failure in again["failures"]] == ["empty.mp4"]
    dog, cat = csv.DictReader(Path("said.csv").read_text("utf-8-sig").splitlines())
    assert (dog["video"], dog["prediction"], cat["prediction"]) == ("'=b.mp4", "dog", "cat")
    assert cat["probability"] == cat["p_cat"]
    assert float(cat["p_cat"]) + float(cat["p_dog"]) == pytest.approx(1)
    shown = in_process("ask", "run", "new/a.mp4", "--code", "own.py")
    assert f"{float(cat['p_cat']):.3f}" in shown and "Answer: cat" in shown


@pytest.mark.parametrize(
    ("task", "answer", "columns"),
    [
        ("labels", ["cat", "pet"], ["p_cat", "p_dog", "p_pet"]),
        ("number", pytest.approx(100, abs=30), []),
    ],
)
def test_several_labels_and_numbers_are_written_and_said(trained, task, answer, columns):
    trained(task)
    for out in ("said.json", "said.csv") * 2:  # the second time, each replaces its own
        [_, row] = predict("run", "new", out, code=["own.py"], gpus="none")["predictions"]
    [_, written] = csv.DictReader(Path("said.csv").read_text("utf-8-sig").splitlines())
    assert row["prediction"] == answer and list(written) == ["id", "video", "prediction", *columns]
    assert written["prediction"] == ("cat;pet" if columns else str(row["prediction"]))
    asked = ["ask", "run", "new/a.mp4", "--code", "own.py"]
    assert json.loads(in_process(*asked, "--json"))["answer"] == answer
    assert f"Answer: {'cat, pet' if columns else int(row['prediction'])}" in in_process(*asked)


@pytest.mark.parametrize(
    ("task", "table", "answer"),
    [
        ("open", "video,question\nnew/a.mp4,what is it", "cat"),
        ("choices", "video,question,a0,a1\nnew/=b.mp4,which,cat,dog", "dog"),
        ("pairs", "video,video2,question\nnew/=b.mp4,new/a.mp4,which is a cat", "new/a.mp4"),
    ],
)
def test_a_table_of_questions_needs_no_answers(trained, task, table, answer):
    trained(task)
    Path("asked.csv").write_text(table)
    result = predict("run", "asked.csv", "said.json", code=["own.py"])
    [row] = json.loads(Path("said.json").read_text())
    assert [row] == result["predictions"] and row["prediction"] == answer
    assert row["choices"][np.argmax(row["probabilities"])] == answer
    with pytest.raises(UsageError, match=r"was trained on|two videos"):
        predict("run", "new", code=["own.py"])


@pytest.mark.parametrize(
    ("task", "out"),
    [("classification", "p.csv"), ("open", "p.json"), ("choices", "p.jsonl"), ("pairs", "p.csv")],
)
def test_score_reads_what_predict_writes(trained, task, out):
    trained(task)
    predict("run", "table.csv", out, code=["own.py"])
    scored = reelcache.score("table.csv", out)
    assert (scored["count"], scored["accuracy"]) == (4, Run.open("run").result["accuracy"])


def test_all_predictions_for_a_table_without_splits_are_scored(trained):
    trained("classification")
    Path("=b.mp4").write_text("a dog")
    Path("more.csv").write_text("video,label\nnew/a.mp4,dog\n=b.mp4,dog\n")
    predict("run", "more.csv", "p.csv", code=["own.py"])
    scored = reelcache.score("more.csv", "p.csv")
    assert (scored["count"], scored["accuracy"]) == (2, 50)


def test_files_that_get_no_prediction_are_named(trained, capsys):
    trained("classification")
    Path("new/still.jpg").write_text("a dog")
    predict("run", "new", code=["own.py"])
    assert "skipped: still.jpg" in capsys.readouterr().err


def test_ask_takes_a_folder_of_frames_and_no_other(trained):
    trained("classification")
    with pytest.raises(UsageError, match="`reelcache predict` takes it"):
        reelcache.ask("run", "new", code=["own.py"])
    Path("frames").mkdir()
    Path("frames/1.jpg").write_text("a dog")
    assert reelcache.ask("run", "frames", code=["own.py"])["answer"] == "dog"


def test_rows_as_long_as_their_videos_train_a_backbone_and_score_alike_later(trained):
    trained("classification", "hga", width=16, epochs=2, probe=False)
    run = Run.open("run")
    assert run.record.shapes["appearance"] == (2, 1, 3)
    scores = run.scored().scores[[q.id for q in run.scored().questions].index("10.mp4")]
    row = predict("run", "new", code=["own.py"])["predictions"][1]
    assert row["probabilities"] == pytest.approx(np.exp(scores) / np.exp(scores).sum(), abs=1e-4)


@pytest.mark.parametrize("evidence", ["captions", "captions,motion"])
def test_a_run_on_imported_captions_takes_those_of_the_new_items(trained, evidence):
    trained("classification")
    Path("words.csv").write_text("video,caption\n0.mp4,a ball\n10.mp4,the dog runs\n")
    reelcache.import_features("table.csv", "words.csv", "store", "table")
    Path("bert").mkdir()
    settings = {"lm": str(write_text_model(Path("bert").resolve())), "evidence": evidence}
    settings |= {"epochs": 1, "probe": False, "blend": False}  # the probe reads no captions
    reelcache.train_model("lm", "store", "table", "lm", settings=settings, report=False)
    with pytest.raises(UsageError, match="with --captions"):
        predict("lm", "new", code=["own.py"])
    scored = Run.open("lm").scored()
    scores = np.exp(scored.scores[[q.id for q in scored.questions].index("10.mp4")])
    for caption, is_same in (("the dog runs", True), ("a ball", False)):
        Path("new.csv").write_text(f"video,caption\na.mp4,{caption}\n")
        row = predict("lm", "new", captions="new.csv", code=["own.py"])["predictions"][1]
        assert np.allclose(row["probabilities"], scores / scores.sum(), 0, 1e-5) == is_same


@pytest.mark.parametrize("tables", [[], ["words.csv"]], ids=["alone", "with captions"])
def test_a_run_on_subtitles_takes_those_of_the_new_items(trained, tables):
    trained("classification")
    cue = "1\n00:00:00,000 --> 00:00:00,500\n{}\n".format
    for folder in ("old", "fresh", "bert"):
        Path(folder).mkdir()
    for name, words in [("old/0", "a ball"), ("old/10", "the dog runs"), ("old/1", "")]:
        Path(f"{name}.srt").write_text(cue(words))
    Path("words.csv").write_text("video,caption\n0.mp4,a boy\n10.mp4,the ball\na.mp4,the ball\n")
    reelcache.import_features("table.csv", ["old", *tables], "store", "table")
    settings = {"lm": str(write_text_model(Path("bert").resolve())), "epochs": 1, "probe": False}
    reelcache.train_model("lm", "store", "table", "lm", settings=settings, report=False)
    with pytest.raises(UsageError, match=r"subtitles.*--captions"):
        predict("lm", "new", captions=tables, code=["own.py"])
    scored = Run.open("lm").scored()
    scores = np.exp(scored.scores[[q.id for q in scored.questions].index("10.mp4")])
    for words, is_same in (("the dog runs", True), ("a ball", False)):
        Path("fresh/a.srt").write_text(cue(words))
        row = predict("lm", "new", captions=["fresh", *tables], code=["own.py"])["predictions"][1]
        assert np.allclose(row["probabilities"], scores / scores.sum(), 0, 1e-5) == is_same


def test_rows_as_long_as_their_videos_still_train_after_export_and_import(trained):
    trained("classification")
    reelcache.export_features("store", "table", "zarr", "out")
    reelcache.import_features("table.csv", "out", "other", "table")
    settings = {"width": 16, "epochs": 1, "probe": False}
    reelcache.train_model("hga", "other", "table", "again", settings=settings, report=False)
    assert Run.open("again").record.shapes["appearance"] == (2, 1, 3)


def test_items_that_are_judged_without_a_stage_are_counted(trained):
    trained("classification", audio="motion", stages="appearance,audio")
    Path("new/mute.mp4").write_text("a mute dog")
    result = predict("run", "new", code=["own.py"])
    assert len(result["predictions"]) == 3
    assert result["warnings"] == ["1 items have no motion, and are judged without it."]


@pytest.mark.parametrize("out", ["table.csv", "nowhere/../table.csv", "said.txt"])
def test_only_earlier_predictions_are_replaced(trained, out):
    trained("classification")
    before = Path("table.csv").read_text()
    with pytest.raises(UsageError, match="--out"):
        predict("run", "new", out, code=["own.py"])
    assert Path("table.csv").read_text() == before


def test_a_run_of_lm_answers_alike_after_its_text_model_has_moved(trained):
    trained("classification", "lm", lm=str(write_text_model(Path("base"))), epochs=1, blend=False)
    shared = ["--code", "own.py", "--json"]
    commands = [
        ["evaluate", "run", *shared],
        ["ask", "run", "new/a.mp4", *shared],
        ["predict", "run", "new", "--out", "said.csv", *shared],
    ]
    before = [json.loads(in_process(*command)) for command in commands]
    Path("base").rename("moved")
    write_text_model(Path("other"), seed=1)
    keys = ("accuracy", "scores", "predictions")
    for command, old, key in zip(commands, before, keys, strict=True):
        with pytest.raises(UsageError, match="--set lm=FOLDER"):
            in_process(*command)
        with pytest.raises(UsageError, match="not those that this run was trained on"):
            in_process(*command, "--set", "lm=other")
        assert json.loads(in_process(*command, "--set", "lm=moved"))[key] == old[key]


def test_a_missing_file_fails_though_an_earlier_call_had_one_of_its_name(trained):
    trained("classification")
    Path("list.csv").write_text("video\na.mp4\n=b.mp4\n")
    predict("run", "list.csv", videos="new", store="kept", code=["own.py"])
    Path("new/a.mp4").unlink()
    result = predict("run", "list.csv", videos="new", store="kept", code=["own.py"])
    assert [row["id"] for row in result["predictions"]] == ["=b.mp4"]
    assert "no file a.mp4" in result["failures"][0]["reason"]
    assert reelcache.open("kept").datasets == []


def test_a_file_that_only_resembles_predictions_is_never_replaced(trained):
    trained("classification")
    for suffix in ("csv", "json", "jsonl"):
        for _ in range(2):
            [row, _] = predict("run", "new", f"p.{suffix}", code=["own.py"])["predictions"]
    others = {
        "a.csv": "video,label,note\na.mp4,cat,the prediction had a low probability\n",
        "b.csv": Path("p.csv").read_text().replace("p_dog", "p_dog,label"),
        "c.csv": Path("p.csv").read_text().rstrip() + ",checked\n",
        "d.json": json.dumps({"prediction": 1, "probability": 1}),
        "e.jsonl": json.dumps(row) + "\n" + json.dumps(row | {"label": "cat"}),
    }
    for name, text in others.items():
        Path(name).write_text(text)
        with pytest.raises(UsageError, match="--out"):
            predict("run", "new", name, code=["own.py"])
        assert Path(name).read_text() == text


def test_predictions_that_cannot_be_written_leave_the_earlier_ones(trained):
    trained("classification")
    predict("run", "table.csv", "p.jsonl", code=["own.py"])
    before, limits = files_of("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(reelcache.Error, match=r"p\.jsonl"):
            predict("run", "table.csv", "p.jsonl", code=["own.py"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(".") == before


def test_damage_anywhere_in_the_cache_changes_no_prediction(trained, monkeypatch):
    trained("classification")
    monkeypatch.setenv("REELCACHE_CACHE", "cache")
    right = predict("run", "new", code=["own.py"])["predictions"]
    for pattern in ("*/*/*/*/c.*", "*/*/*/zarr.json", "*/*/zarr.json", "zarr.json"):
        files = list(Path("cache/predictions").glob(pattern))
        assert files
        for file in files:
            flip_bit(file, 3)
        assert predict("run", "new", code=["own.py"])["predictions"] == right


def test_the_engines_settings_are_taken_and_checked(trained):
    trained("classification")
    settings = {"batch_size": 1, "motion.precision": "float32"}
    assert predict("run", "new", store="kept", settings=settings, code=["own.py"])["predictions"]
    assert reelcache.ask("run", "new/a.mp4", settings=settings, code=["own.py"])["answer"] == "cat"
    for wrong in ("batch_size", "precision", "clips"):
        with pytest.raises(UsageError, match=wrong):
            predict("run", "new", store="kept", settings={wrong: "0"}, code=["own.py"])


@pytest.mark.cuda
def test_a_gpu_answers_as_the_cpu_does(trained):
    trained("choices")
    Path("asked.csv").write_text("video,question,a0,a1\nnew/=b.mp4,which,cat,dog")
    on_cpu, on_gpu = (
        predict("run", "asked.csv", store=f"on-{gpus}", gpus=gpus, code=["own.py"])["predictions"][
            0
        ]
        for gpus in ("none", "0")
    )
    options = {"question": "which", "choices": ["cat", "dog"], "settings": {"device": "cuda"}}
    asked = reelcache.ask("run", "new/=b.mp4", **options, code=["own.py"])
    for answer in (on_gpu, asked):
        assert answer["probabilities"] == pytest.approx(on_cpu["probabilities"], abs=1e-2)
