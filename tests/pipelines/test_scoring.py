import csv
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.evidence import intervals
from reelcache.features.annotations import Question
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.datasets import read_questions, task_of
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.features.tasks.predictions import read_predictions, read_scores, write_predictions
from reelcache.pipelines.scoring import score
from tests.features.published import (
    write_causal_vidqa,
    write_json,
    write_nextqa,
    write_pacs,
    write_rows,
)


def test_published_hga_predictions_give_the_official_figures(shared, cli):
    file = shared / "nextqa" / "HGA-bert-ft-h256-val.json"
    result = json.loads(cli("score", shared / "nextqa", file, "--json").stdout)
    assert (result["accuracy"], result["count"]) == (49.74, 4996)
    assert {
        group: (value, result["counts"][group]) for group, value in result["groups"].items()
    } == {
        "causal": (46.26, 2607),
        "temporal": (50.74, 1612),
        "descriptive": (59.33, 777),
        "CW": (46.99, 1924),
        "CH": (44.22, 683),
        "TN": (49.53, 949),
        "TC": (52.49, 663),
        "DC": (44.07, 177),
        "DL": (72.54, 295),
        "DO": (55.41, 305),
    }


@pytest.fixture
def nextqa(tmp_path):
    """Its val answers are 0, 1, 2, 3."""
    return write_nextqa(tmp_path / "nextqa", val=["1", "2"], test=["3"])


def test_labels_come_from_the_annotations_and_torch_is_not_imported(nextqa, tmp_path):
    lying = {id: {"prediction": 1, "answer": 1} for id in ("1_0", "1_1", "2_0", "2_1")}
    file = write_json(tmp_path / "p.json", lying)
    command = [sys.executable, "-X", "importtime", "-m", "reelcache", "score", nextqa, file]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Accuracy 25.00% on 4 val questions")
    assert "numpy" in result.stderr and " torch" not in result.stderr


def test_the_split_is_the_one_that_the_file_answers(nextqa, tmp_path):
    file = write_json(tmp_path / "p.json", {"3_0": 0, "3_1": [0.1, 0.9, 0, 0, 0]})
    assert score(nextqa, file).items() >= {"split": "test", "accuracy": 100}.items()
    with pytest.raises(UsageError, match="missing for 4 of 4 questions: 1_0"):
        score(nextqa, file, split="val")
    with pytest.raises(UsageError, match="Did you mean 'test'"):
        score(nextqa, file, split="tset")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"3_0": 0}', "missing for 1 of 2 questions: 3_1"),
        ('{"3_0": 0, "3_1": 0, "9_9": 0}', "unknown questions: 9_9"),
        ('{"3_0": 0, "3_1": 5}', "3_1 is 5, but its choices count from 0 to 4"),
        ('{"3_0": 0, "3_1": true}', "entry for 3_1 is true"),
        ('{"3_0": 0, "3_1": {"answer": 1}}', "entry for 3_1"),
        ('{"3_0": 0, "3_1": [NaN, 1, 0, 0, 0]}', "finite scores"),
        ('{"3_0": 0, "3_1": 1, "3_1": 2}', "'3_1' occurs twice"),
        ('{"3_0": 0,', "not valid JSON.*line 1"),
        ("[0, 1]", "one JSON object"),
    ],
)
def test_a_bad_prediction_file_is_named_with_its_cause(nextqa, tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(UsageError, match=rf"p\.json.*{message}"):
        score(nextqa, tmp_path / "p.json")


def test_causal_vidqa_needs_answer_and_reason_both_right():
    """TranSTR's counts by item, overlapping so as to give its published figures."""
    types = ["descriptive", "explanatory", "predictive_answer", "predictive_reason"]
    types += ["counterfactual_answer", "counterfactual_reason"]
    starts, counts = [0, 0, 0, 878, 0, 992], [3998, 4117, 3535, 3529, 3724, 3543]
    questions, predictions = [], {}
    for video in range(5429):
        for item, type in enumerate(types):
            questions.append(Question(f"{video}_{item}", "test", "", (f"{video}",), (), 1, type))
            predictions[f"{video}_{item}"] = int(0 <= video - starts[item] < counts[item])
    result = score_predictions("causal-vidqa", questions, predictions)
    assert result["accuracy"] == 62.18
    assert list(result["groups"].values())[:4] == [73.64, 75.83, 48.94, 50.32]
    assert result["groups"]["predictive_reason"] == 65.0


def test_causal_vidqa_files_keep_the_official_order_and_read_back(tmp_path):
    videos = ["z_a_000001_000011", "-b_000005_000015"]
    root = write_causal_vidqa(tmp_path / "data", valid=videos)
    questions = read_questions(root).annotations.split("val")
    scores = {q.id: np.eye(5)[4 if q.id == f"{videos[0]}_3" else q.answer] for q in questions[::-1]}
    plain, submission = write_predictions("causal-vidqa", questions, scores, tmp_path, "val")
    assert list(json.loads(plain.read_text())) == [question.id for question in questions]
    answers = json.loads(zipfile.ZipFile(submission).read("answer.json"))
    assert answers[videos[1]] == json.loads((root / "QA" / videos[1] / "answer.json").read_text())
    assert score(root, plain) == score(root, submission)
    assert score(root, plain)["accuracy"] == 87.5


def test_pacs_files_hold_scores_by_pair_and_answer_one_task(tmp_path):
    root = write_pacs(tmp_path)
    qa, material = read_questions(root).annotations.split("val")
    [file] = write_predictions("pacs", [qa], {qa.id: [0.25, 0.5]}, tmp_path, "val")
    assert json.loads(file.read_text()) == {"object0001_object0000": {"question0001": [0.25, 0.5]}}
    assert read_scores(file) == {qa.id: [0.25, 0.5]}
    assert score(root, file)["groups"] == {"qa": 100}
    write_predictions("pacs", [material], {material.id: [0.25, 0.5]}, tmp_path, "val")
    assert score(root, file)["groups"] == {"material": 0}
    write_json(file, {"object0002_object0003": {"question0001": [1, 0]}})
    with pytest.raises(UsageError, match=r"no labels.*--labels"):
        score(root, file)


def test_padding_is_ignored_and_other_scores_must_be_finite(tmp_path):
    questions = [Question("q", "test", "?", ("v",), ("a", "b"))]
    [file] = write_predictions("choices", questions, {"q": [1, 2, -np.inf]}, tmp_path, "test")
    assert json.loads(file.read_text()) == {"q": {"prediction": 1, "answer": -1}}
    assert read_predictions("choices", file) == {"q": 1}
    with pytest.raises(Error, match="not finite"):
        write_predictions("choices", questions, {"q": [np.nan, 2]}, tmp_path, "test")


def test_intervals_resample_whole_videos():
    """Half right: 1.96 standard errors are 9.8 points for 100 videos, and 3.1 for 1,000."""

    def interval(per_video, **options):
        rows = [Question(f"{n}", "val", "", (f"{n // per_video}",), (), 0) for n in range(1000)]
        return bootstrap_interval("choices", rows, half_right, **options)

    half_right = {f"{n}": int(n < 500) for n in range(1000)}
    assert interval(10) == pytest.approx((40.2, 59.8), abs=1)
    assert interval(1) == pytest.approx((46.9, 53.1), abs=0.4)
    assert interval(1, baseline=half_right) == pytest.approx((-0.37, 0.37), abs=0.03)
    worse = half_right | {f"{n}": 1 for n in range(900, 1000)}
    assert interval(1, baseline=worse) == pytest.approx((8.1, 12), abs=0.3)
    assert interval(1, baseline=[worse, half_right]) == pytest.approx((4, 6), abs=0.2)


def test_a_table_of_predictions_may_have_been_saved_by_a_spreadsheet(tmp_path):
    table = write_rows(tmp_path / "val.csv", [["video", "label"], ["a", "Zoë"], ["007", "-x"]])
    (tmp_path / "p.csv").write_text("ID;Prediction\r\na;Zoe\u0308\r\n'007;'-x\r\n", "utf-8-sig")
    assert score(table, tmp_path / "p.csv")["accuracy"] == 100


def test_the_segments_of_one_video_give_no_interval():
    questions = [Question(str(n), "val", "?", (f"a#t={n}",), ("x", "y"), 0) for n in range(9)]
    right = {question.id: 0 for question in questions}
    assert bootstrap_interval("choices", questions, right) == (0, 100)
    assert bootstrap_interval("choices", questions, right, baseline=right) == (-100, 100)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+1", "@SUM(A1)", " -a_1", "+x", "007", 'é, "b"', "-1.5", -2, "12"]
    write_csv(tmp_path / "a.csv", ["=h"], [cells])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=h"],
            ["'=1+1", "'@SUM(A1)", "' -a_1", "'+x", "'007", 'é, "b"', "-1.5", "-2", "12"],
        ]


def test_classes_get_their_own_accuracies_and_a_confusion_matrix(tmp_path):
    rows = [["clip", "label"], ["a", "cat"], ["b", "cat"], ["c", "dog"], ["d", "7"]]
    write_json(tmp_path / "p.json", {"a": "cat", "b": {"prediction": "dog"}, "c": "dog", "d": 7})
    table = write_rows(tmp_path / "val.csv", rows)
    result = score(table, tmp_path / "p.json", columns={"video": "clip"})
    assert (result["accuracy"], result["classes"]) == (75, {"7": 100, "cat": 50, "dog": 100})
    assert result["confusion"] == {
        "labels": ["7", "cat", "dog"],
        "counts": [[1, 0, 0], [0, 1, 1], [0, 0, 1]],
    }


def test_an_open_answer_outside_the_training_answers_is_wrong(tmp_path):
    rows = [["video", "question", "answer", "split", "qid"], ["a", "Who?", "a boy", "train", "0"]]
    rows += [["b", "Who?", "a boy", "val", "1"], ["c", "Who?", "a girl", "val", "2"]]
    table, task = write_rows(tmp_path / "q.csv", rows), task_of("open")
    annotations = read_questions(table).annotations
    classes = task.classes(annotations.split("train"))
    val = task.numbered(annotations.split("val"), classes)
    result = score_predictions("open", val, {"1": 0, "2": 0}, classes)
    assert (result["accuracy"], result["count"], result["unseen_answers"]) == (50, 2, 1)
    [file] = write_predictions("open", val, {"1": [0.5], "2": [0.5]}, tmp_path, "val", classes)
    assert score(table, file)["accuracy"] == 50


def test_a_table_that_was_split_otherwise_is_scored_on_what_is_answered(tmp_path):
    table = write_rows(tmp_path / "q.csv", [["video", "label"], *([n, "x"] for n in range(50))])
    write_json(tmp_path / "p.json", dict.fromkeys(range(10), "x"))
    result = score(table, tmp_path / "p.json")
    assert (result["split"], result["count"]) == ("answered", 10)


def test_all_that_is_answered_is_scored_where_no_splits_are_named(tmp_path):
    table = write_rows(tmp_path / "q.csv", [["video", "label"], *([n, "x"] for n in range(10))])
    result = score(table, write_json(tmp_path / "p.json", {n: "xy"[n % 2] for n in range(10)}))
    assert (result["accuracy"], result["count"]) == (50, 10)


@pytest.mark.parametrize("tie", ["bytes", "group"])
def test_copies_and_spellings_of_a_group_do_not_narrow_an_interval(tmp_path, tie):
    def interval(copies):
        rows = [["video", "label", "group"]]
        for n, copy in np.ndindex(10, copies):
            (tmp_path / f"{n}-{copy}.mp4").write_text(f"{n} {copy * (tie == 'group')}")
            group = [f"Ann{n}", f"ann{n}", f"ANN{n}"][copy] * (tie == "group")
            rows.append([f"{n}-{copy}.mp4", "xy"[n < 3], group])
        file = write_json(tmp_path / "p.json", {row[0]: "x" for row in rows[1:]})
        return score(write_rows(tmp_path / "val.csv", rows), file)["interval"]

    assert interval(3) == interval(1)


@pytest.mark.parametrize(("right", "count"), [(20, 20), (0, 5), (21, 30), (480, 500)])
def test_single_items_get_the_exact_binomial_interval(right, count):
    rows = [Question(str(n), "val", "?", (str(n),), ("x", "y"), 0) for n in range(count)]
    said = {str(n): int(n >= right) for n in range(count)}
    exact = 100 * np.array(binomtest(right, count).proportion_ci())
    assert bootstrap_interval("choices", rows, said) == pytest.approx(exact, abs=1)


def test_intervals_cover_the_truth_from_five_groups_or_thirty_items():
    covered = intervals.coverages(draws=100)
    assert min(share for share, _ in covered.values()) >= 93, covered
