import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.optimize import approx_fprime
from scipy.special import expit, log_softmax, softmax

import reelcache
from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.datasets import task_of
from reelcache.features.store import DatasetWriter, Store
from reelcache.train.data.plan import InputPlan
from reelcache.train.data.splits import Splits, make_splits
from reelcache.train.inference import Predictor
from reelcache.train.model import TrainingData
from reelcache.train.probe import solver
from reelcache.train.probe.model import Probe
from reelcache.train.runs.folder import Run
from reelcache.train.settings import TrainSettings
from tests.train import choices, pairs
from tests.train.labels import CLASSES, labelled_clips, showing, train, write_labelled


def noise(question):
    return showing(question._replace(label=""), (2, 30), noise=1)


def test_classes_are_learned_and_reported(tmp_path):
    store, out = write_labelled(tmp_path / "store"), tmp_path / "run"
    result = train(store, out, report=True)
    assert result["classes"] == dict.fromkeys(CLASSES, 100)
    assert result["confusion"]["counts"] == [[3, 0, 0], [0, 6, 0], [0, 0, 3]]
    assert result["baselines"] == {"chance": 33.33, "majority": 50}
    assert result["verdict"] == "probe beats chance and the majority answer."
    assert reelcache.evaluate(out).items() <= result.items()
    written = json.loads((out / "predictions" / "predictions-val.json").read_text())
    assert written["c31"] == {"prediction": "roar", "answer": "roar"}
    page = (out / "report.html").read_text()
    assert "Confusion matrix" in page and "&lt;b&gt;bark" in page and "<b>bark" not in page


def test_a_lead_on_one_clip_is_called_luck(tmp_path):
    store = write_labelled(tmp_path / "store", labelled_clips(train=29, val=1))
    result = train(store, tmp_path / "run")
    assert result["verdict"].endswith("answer. The lead is small enough to be luck.")
    assert result["trained_on"] == "train (29 items)"


def test_open_answers_need_question_and_video_and_an_unseen_one_is_wrong(tmp_path):
    annotations = labelled_clips("open", 48, 16)
    annotations.questions["c48"] = annotations.questions["c48"]._replace(label="moo")
    store = write_labelled(tmp_path / "store", annotations)
    result = train(store, tmp_path / "run", report=True)
    assert (result["accuracy"], result["unseen_answers"]) == (93.75, 1)
    assert result["baselines"]["chance"] == pytest.approx(93.75 / 6, abs=0.01)
    assert train(store, tmp_path / "blind", stages=[])["accuracy"] <= 50


def test_rare_answers_get_no_weights_and_a_run_keeps_the_best_of_many_scores(tmp_path):
    annotations = labelled_clips("open", 48, 16)
    for number in range(1010):
        id = f"rare {number}"
        annotations.questions[id] = Question(id, "train", "whisper", ("c0",), label=id)
    store, out = write_labelled(tmp_path / "store", annotations), tmp_path / "run"
    train(store, out)
    run = Run.open(out)
    assert load_file(run.weights_path)["weights_CA"].shape[1] == 1000
    assert run.scored().scores.shape == (16, 1016)
    assert run.scored().accuracy() == run.result["accuracy"] > 80
    assert (out / "scores" / "val.json").stat().st_size < 30_000


@pytest.mark.parametrize("recordings", [(1, 1, 1), (1, 4, 1)])
def test_no_fold_judges_a_class_that_it_could_not_learn(tmp_path, recordings):
    clips = labelled_clips(train=48)
    for number, question in enumerate(clips.split("train")):
        group = f"{question.label} {number // 4 % recordings[CLASSES.index(question.label)]}"
        clips.questions[question.id] = question._replace(group=group)
    assert train(write_labelled(tmp_path / "store", clips), tmp_path / "run")["accuracy"] == 100


def test_the_slice_leaves_every_class_something_to_learn_from():
    rows = [Question(str(n), "train", "", (str(n),), (), 0, label=str(n // 4)) for n in range(80)]
    rows += [Question(str(n), "train", "", (str(n),), (), 0, label="usual") for n in range(80, 200)]

    def recording(question):
        return (question.id if question.label == "usual" else f"of {question.label}",)

    splits = make_splits(rows, TrainSettings(holdout=0.4), "val", recording)
    assert {question.label for question in splits.select} == {"usual"}
    assert len(splits.train) + len(splits.select) == 200


def test_the_verdict_over_seeds_is_as_cautious_as_one_seed_s(tmp_path):
    store = write_labelled(tmp_path / "store", labelled_clips(train=29, val=3))
    result = reelcache.train_model("probe", store, "clips", tmp_path / "r", seeds=2, report=False)
    assert result["verdict"] == result["runs"][0]["verdict"] and "luck" in result["verdict"]
    assert reelcache.evaluate(tmp_path / "r")["verdict"] == result["verdict"]


def test_choices_are_matched_with_the_video(tmp_path):
    store = choices.write_choices(tmp_path / "store", choices.choice_annotations(60, 20))
    result = reelcache.train_model("probe", store, "choices", tmp_path / "run", report=False)
    assert result["accuracy"] == 100 and result["baselines"]["majority"] < 70


@pytest.mark.parametrize("task", ["qa", "material"])
def test_pairs_and_their_materials(tmp_path, task):
    store, settings = pairs.write_pairs(tmp_path / "store"), {"task": task}
    result = reelcache.train_model("probe", store, "pairs", tmp_path / "run", settings=settings)
    assert result["accuracy"] == 100
    beside = pairs.train(store, tmp_path / "other", task=task, lr=1e-9, probe=True)
    assert beside["baselines"]["probe"] == 100 and beside["verdict"].endswith("the probe.")
    assert "does not beat" in beside["verdict"]
    assert beside["over_probe"]["points"] == pytest.approx(beside["accuracy"] - 100)
    assert reelcache.evaluate(tmp_path / "other").items() <= beside.items()


def test_folds_keep_a_video_s_questions_together(tmp_path):
    """Each video is asked about four times, and its features say nothing but which one it is."""
    annotations = labelled_clips(train=24)
    for question in annotations.split("train"):
        for copy in range(3):
            id = f"{question.id}-{copy}"
            annotations.questions[id] = question._replace(id=id)
    train(write_labelled(tmp_path / "store", annotations, {"motion": noise}), tmp_path / "run")
    assert Run.open(tmp_path / "run").history[0]["accuracy"] < 70


def test_a_clip_without_sound_is_judged_by_its_picture(tmp_path):
    def sound(question):
        return Absent("it has no sound") if question.id[-1] in "05" else showing(question)

    store = write_labelled(tmp_path / "store", stages={"appearance": showing, "audio": sound})
    result = train(store, tmp_path / "run")
    assert (result["accuracy"], result["count"]) == (100, 12)
    with pytest.raises(UsageError, match="it has no sound"):
        train(store, tmp_path / "deaf", stages="audio")


def test_two_encoders_are_compared_in_one_sweep(tmp_path):
    store = write_labelled(tmp_path / "store", stages={"appearance": noise, "better": showing})
    file = tmp_path / "sweep.yaml"
    file.write_text("rows: [{model: probe, grid: {appearance: [appearance, better]}}]")
    result = reelcache.sweep(
        file, store, tmp_path / "out", dataset="clips", gpus="none", report=False
    )
    worse, better = result["rows"]
    assert worse["accuracy"] <= 50 and better["accuracy"] == 100 and better["chosen"]
    assert (
        "probe appearance=appearance does not beat" in (tmp_path / "out" / "table.md").read_text()
    )
    with pytest.raises(UsageError, match="Did you mean 'better'"):
        train(store, tmp_path / "run", appearance="beter")


def moving(question, way):
    """All clips have the same mean. The classes differ in `way` alone."""
    rng, place = np.random.default_rng(int(question.id[1:])), CLASSES.index(question.label)
    time_T1 = np.linspace(-1, 1, 12)[:, None]
    if way == "trend":
        shown_T1 = (place - 1) * time_T1
    else:
        shown_T1 = np.sin((3, 8, 15)[place] * time_T1 + rng.uniform(0, 7))
        shown_T1 = (shown_T1 - shown_T1.mean()) / shown_T1.std()
    steps_TD = rng.normal(size=16) + rng.normal(0, 0.1, (12, 16)) + shown_T1
    return {"features": steps_TD.reshape(6, 2, 16).astype("f2")}


def chosen(run):
    return json.loads((run / "analysis.json").read_text())


@pytest.mark.parametrize("way", ["trend", "speed"])
def test_order_and_change_are_seen(tmp_path, way):
    stages = {"appearance": partial(moving, way=way)}
    store = write_labelled(tmp_path / "store", labelled_clips(train=60, val=40), stages)
    assert train(store, tmp_path / "run")["accuracy"] >= 95
    assert f"appearance {way}" in chosen(tmp_path / "run")["views"]
    assert reelcache.evaluate(tmp_path / "run")["accuracy"] >= 95
    assert train(store, tmp_path / "plain", plain=True)["accuracy"] <= 60


def test_the_views_are_scored_on_a_gpu(tmp_path, gpu):
    stages = {"appearance": partial(moving, way="trend")}
    store = write_labelled(tmp_path / "store", labelled_clips(train=60), stages)
    train(store, tmp_path / "run")
    assert reelcache.evaluate(tmp_path / "run", settings={"device": gpu})["accuracy"] == 100


def test_the_layer_that_tells_is_found_and_noise_over_time_is_left_out(tmp_path):
    def sound(question):
        layers = {"layer2": showing(question, (12,))["features"]}
        layers["layer10"] = noise(question)["features"][0]
        return {"features": noise(question)["features"][1], **layers}

    stages = {"audio": sound, "appearance": partial(showing, shape=(8, 8), noise=1)}
    store = write_labelled(tmp_path / "store", labelled_clips(train=60, val=40), stages)
    assert train(store, tmp_path / "run", stages="audio")["accuracy"] == 100
    assert chosen(tmp_path / "run")["views"]["audio layer2"] > 0.5
    train(store, tmp_path / "still", stages="appearance")
    assert chosen(tmp_path / "still")["views"] == {"appearance mean": 1}


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("names_fit", [True, False])
def test_the_names_of_the_classes_count_as_far_as_they_fit(shots, names_fit):
    rng, classes, count = np.random.default_rng(0), 10, 10 * shots
    centres_KC, answers_N = rng.normal(size=(classes, 200)), np.arange(count + 1000) % classes
    context_NC = (0.25 * centres_KC[answers_N] + rng.normal(size=(len(answers_N), 200))) / 14
    context_NC = np.c_[np.ones(len(answers_N)), context_NC].astype("f4")
    names_KC = names_fit * centres_KC + rng.normal(size=centres_KC.shape)
    zero_shot_NK = (context_NC[:, 1:] @ names_KC.T).astype("f4")
    valid_NK, groups = np.ones((count, classes), bool), [(str(row),) for row in range(count)]
    design = solver.Design(
        task_of("classification"), answers_N[:count], valid_NK, context_NC[:count]
    )

    def accuracy(found):
        scores_NK = context_NC @ found.weights_CA + found.zero_shot * zero_shot_NK
        return np.mean((scores_NK.argmax(1) == answers_N)[count:])

    alone = accuracy(solver.solve(design, groups))
    both = accuracy(solver.solve(design, groups, zero_shot=lambda: zero_shot_NK[:count]))
    zero_shot = np.mean((zero_shot_NK.argmax(1) == answers_N)[count:])
    assert both >= max(alone, zero_shot) - (0 if names_fit else 0.04)


@pytest.mark.parametrize(("count", "width", "labels"), [(80, 200, 2), (5000, 512, 1000)])
def test_rare_labels_get_honest_probabilities(count, width, labels):
    """On few wide rows, and on so many labels that least squares takes over."""
    rng = np.random.default_rng(0)
    causes_N4 = rng.standard_normal((count + 500, 4), "f4")
    vectors_NC = causes_N4 @ rng.standard_normal((4, width), "f4") / np.float32(2 * width**0.5)
    context_NC = np.c_[np.ones(count + 500, "f4"), vectors_NC]
    targets_NK = (causes_N4[:, np.arange(labels) % 4] > 1).astype("f4")
    valid_NK = np.ones((count, labels), bool)
    design = solver.Design(task_of("labels"), targets_NK[:count], valid_NK, context_NC[:count])
    found = solver.solve(design, [(str(row),) for row in range(count)])
    assert np.abs(expit(context_NC @ found.weights_CA) - targets_NK)[count:].mean() < 0.05


def test_a_run_that_started_from_zero_shot_answers_without_the_text_tower(tmp_path):
    """One clip a class trains, and its noise hides the direction that the name points to."""
    info, clips = {"text_tower": True}, labelled_clips(train=4, val=40)
    del clips.questions["c2"]
    with DatasetWriter(Store.create(tmp_path / "store"), "clips", clips) as writer:
        writer.add_stage("appearance", {"extractor": "appearance"}, info=info)
        for id in clips.media:
            question = clips.questions.get(id) or clips.questions["c0"]
            writer.add("appearance", id, showing(question, (1, 400), noise=0.2))
    data, probe = reelcache.open(tmp_path / "store").dataset("clips"), Probe({}, clips.kind)
    probe.classes, plan = CLASSES, InputPlan.of(probe, data)
    probe.embed = lambda _, texts: 30 * np.eye(400, dtype="f4")[np.arange(len(texts)) // 3]
    training, val = (
        task_of(clips.kind).numbered(clips.split(s), CLASSES) for s in ("train", "val")
    )
    rows = TrainingData(probe, data, plan, Splits(training, training), torch.device("cpu"))

    def accuracy():
        restored = Probe({}, clips.kind).build(rows.shapes, plan.shown)
        restored.load_state_dict(probe.fit(rows, 0).state_dict())
        return (
            Predictor(probe, restored, plan, rows.shapes, clips.kind)
            .score(val, data, "cpu")
            .accuracy()
        )

    assert accuracy() >= 95
    probe.embed = None
    assert accuracy() < 85


def test_a_large_problem_is_solved_in_one_pass_with_honest_probabilities():
    rng, count, classes = np.random.default_rng(0), 10_000, 512
    answers_N = rng.integers(classes, size=count + 2000)
    context_NC = (np.eye(classes)[answers_N] + rng.normal(0, 0.2, (count + 2000, classes))).astype(
        "f4"
    )
    valid_NK = np.ones((count, classes), bool)
    design = solver.Design(
        task_of("classification"), answers_N[:count], valid_NK, context_NC[:count]
    )
    found = solver.solve(design, [(str(row),) for row in range(count)])
    p_NK = softmax(context_NC[count:] @ found.weights_CA, axis=1)
    accuracy = np.mean(p_NK.argmax(1) == answers_N[count:])
    assert accuracy > 0.5 and p_NK.max(1).mean() == pytest.approx(accuracy, abs=0.1)


def test_a_run_ends_without_the_probe_if_that_does_not_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(solver, "solve", lambda *_: np.empty(2**58))
    result = pairs.train(pairs.write_pairs(tmp_path / "store"), tmp_path / "run", probe=True)
    assert list(result["baselines"]) == ["chance", "majority"]
    assert "no probe beside it" in capsys.readouterr().err


def test_one_class_is_refused(tmp_path):
    with pytest.raises(UsageError, match="nothing can be learned"):
        train(write_labelled(tmp_path / "store", labelled_clips(train=1)), tmp_path / "run")


@pytest.mark.parametrize("has_vectors", [False, True])
def test_the_solver_finds_where_the_penalised_loss_is_flat(has_vectors):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=s).astype("f4") for s in ((40, 3), (40, 4, 2), (40, 4, 1))]
    valid_NK = np.arange(4) < rng.integers(3, 5, (40, 1))
    task, answers_N = task_of("choices"), rng.integers(3, size=40)
    design = solver.Design(task, answers_N, valid_NK, *parts[: 3 if has_vectors else 1])
    found = solver.solve(design, [("one video",)] * 40)

    def loss(x):
        weights, gains = np.split(x, [found.weights_CA.size])
        scores = parts[0] @ weights.reshape(found.weights_CA.shape)
        if has_vectors:
            scores = np.einsum("nka,na->nk", parts[1], scores) + parts[2] @ gains
        log_p = log_softmax(np.where(valid_NK, scores, -np.inf), axis=1)
        return found.strength / 2 * x @ x - log_p[np.arange(40), answers_N].sum()

    best = np.r_[found.weights_CA.ravel(), found.gains_S].astype(float)
    slopes = [approx_fprime(x, loss, 1e-6) for x in (0 * best, best)]
    assert np.linalg.norm(slopes[1]) < np.linalg.norm(slopes[0]) / 20


@pytest.mark.hub
@pytest.mark.long
def test_real_sounds_are_labelled_as_well_as_by_scikit_learn(shared, tmp_path):
    from benchmarks.evidence import probe_sounds

    found = probe_sounds.accuracies(shared / "esc10", tmp_path / "store", tmp_path)
    assert np.mean(found["probe"]) >= max(80, np.mean(found["scikit-learn"]) - 2)
