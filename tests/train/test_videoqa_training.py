"""The multiple-choice models through the trainer, on generated stores."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import videoqa
from benchmarks.evidence import videoqa_confounders
from reelcache.features.annotations import Question
from reelcache.features.common.errors import Error, UsageError
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.sweep.file import read_sweep
from reelcache.pipelines.training import evaluate
from reelcache.train.inference import load_run, predict
from reelcache.train.registry import create_model
from reelcache.train.runs.folder import Run
from reelcache.train.videoqa.methods.mcr import MCR
from tests.train.choices import (
    BACKBONES,
    COLOURS,
    STAGES,
    choice_annotations,
    media_rows,
    text_rows,
    train,
    write_choices,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """2 to 10 choices, one-word answers, videos without detections, and 17 rows in batches of 8."""
    annotations = choice_annotations(question="is [cup_1] or [person_1] here")
    location = tmp_path_factory.mktemp("choices") / "store"
    return write_choices(location, annotations, (*STAGES, "parses", "tags"))


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """As published features are: one frame a clip, and neither objects nor spans."""
    return write_choices(
        tmp_path_factory.mktemp("imported") / "store",
        stages=("appearance", "motion", "text"),
        edit=lambda _, row: {"features": row["features"]},
        frames=1,
    )


@pytest.fixture(scope="module")
def mcr_run(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("mcr")
    train(store, out, "mcr+hga", epochs=4, k1=1)
    return Run.open(out)


def weights(folder):
    return load_run(Run.open(folder))[1].state_dict()


@pytest.mark.parametrize("method", ["mcr+", pytest.param("igv+", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", BACKBONES)
def test_every_model_trains_on_awkward_data_and_scores_alike_when_reopened(
    store, tmp_path, method, name
):
    result = train(store, tmp_path, method + name, variant="causal-vidqa", subsets=2)
    assert result["count"] == 6
    run = Run.open(tmp_path)
    assert evaluate(tmp_path)["accuracy"] == result["accuracy"]
    question = run.scored().questions[0]
    answer = predict(run, question, given_rows(question, run.stages))
    expected = run.scored().scores[0, : len(question.choices)]
    assert answer["scores"] == pytest.approx(expected.tolist(), abs=1e-4)


def given_rows(question, stages):
    [video] = question.media
    media = {stage: {video: row} for stage, row in media_rows(video).items()}
    texts = {s: {t.id: text_rows(t)[s] for t in question.texts} for s in ("text", "parses")}
    return {stage: rows for stage, rows in (media | texts).items() if stage in stages}


def test_all_seven_losses_are_logged(mcr_run):
    visual, textual = (set(epoch["losses"]) for epoch in mcr_run.history[:2])
    assert visual == {"answer", "causal_objects", "other_objects", "mixed_objects"}
    assert textual == {"answer", "keywords", "other_words", "hard_negatives"}


def test_unknown_tags_are_counted(mcr_run):
    assert mcr_run.result["questions_with_unknown_tags"] == 2  # v18 and v21 have no tags


def test_mcr_explains_with_objects_and_answers_without(mcr_run):
    predictor = load_run(mcr_run)
    for indicator in (predictor.network.visual.indicator, predictor.network.textual):
        indicator.query.register_forward_hook(lambda *call: 1000 * call[2])  # so that it is sure
    question = Question("q", "", "what colour", ("v3",), ("very red", "green"))
    answer = predictor.predict(question, given_rows(question, mcr_run.stages))
    objects, keywords = answer["explanation"]["objects"], answer["explanation"]["keywords"]
    assert [(o["slot"], o["label"]) for o in objects] == [(0, "cup"), (1, "ball"), (2, "chair")]
    assert all(o["causal"] == (o["probability"] > 0.5) for o in objects)
    assert keywords[0] in ([], [[0, 4]], [[5, 8]], [[0, 4], [5, 8]])
    assert keywords[1] in ([], [[0, 5]])

    without = predictor.predict(question, given_rows(question, mcr_run.scoring_stages))
    assert without["scores"] == answer["scores"]
    assert list(without["explanation"]) == ["keywords"]
    assert len(mcr_run.explanations) == 6


def test_a_stopped_mcr_run_resumes_to_the_same_bits(store, mcr_run, tmp_path, monkeypatch):
    steps, losses = iter(range(5)), MCR.losses  # the sixth step is the third epoch's second

    def failing(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return losses(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MCR, "losses", failing)
        train(store, tmp_path, "mcr+hga", epochs=4, k1=1)
    assert len(Run.open(tmp_path).history) == 2
    train(store, tmp_path, "mcr+hga", epochs=4, k1=1)
    torch.testing.assert_close(weights(tmp_path), weights(mcr_run.folder), atol=0, rtol=0)


def test_a_diverging_run_stops(store, tmp_path):
    with pytest.raises(Error, match="not finite"):
        train(store, tmp_path, "mcr+hga", lr=1e30)


@pytest.mark.parametrize("model", [*BACKBONES, "igv+b2a"])
def test_imported_features_train_the_backbones_and_igv(imported, tmp_path, model):
    result = train(imported, tmp_path, model, epochs=1, loss="hinge", link_all_words=True)
    assert result["count"] == 6
    assert ("no dependency parses" in " ".join(result["warnings"])) == model.endswith("b2a")


def test_b2a_stops_without_parses(imported, tmp_path):
    with pytest.raises(UsageError, match=r"--stages text,parses.*link_all_words=true"):
        train(imported, tmp_path, "b2a")


def test_mcr_names_what_imported_features_lack(imported, tmp_path):
    with pytest.raises(UsageError, match=r"needs objects.*reelcache extract .* --stages objects"):
        train(imported, tmp_path, "mcr+hga")
    with pytest.raises(UsageError, match=r"text\.spans"):
        train(imported, tmp_path, "mcr+hga", k1=0)


def test_the_textual_module_alone_needs_no_objects(tmp_path):
    store = write_choices(tmp_path / "store", stages=("appearance", "motion", "text"))
    train(store, tmp_path / "run", "mcr+hga", k1=0, epochs=1)
    assert "keywords" in Run.open(tmp_path / "run").history[0]["losses"]


@pytest.mark.parametrize(
    ("stage", "cut", "message"),
    [("motion", np.s_[:2], "for the same clips"), ("objects", np.s_[..., :5], "with one recipe")],
)
def test_stages_that_do_not_fit_each_other_are_named(tmp_path, stage, cut, message):
    def edit(name, row):
        return {**row, "features": row["features"][cut]} if name == stage else row

    with pytest.raises(UsageError, match=message):
        train(write_choices(tmp_path / "store", edit=edit), tmp_path / "run", "mcr+hga")


def test_extracted_glove_vectors_are_tuned(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(len(COLOURS), 4)).round(3)
    lines = [" ".join(map(str, [word, *row])) for word, row in zip(COLOURS, vectors, strict=True)]
    (tmp_path / "glove.txt").write_text("\n".join(lines))
    rows = [
        f"v{n}.mp4,which,{COLOURS[n % 3]},plum,plum,{'val' if n > 8 else 'train'}"
        for n in range(12)
    ]
    (tmp_path / "q.csv").write_text("\n".join(["video,question,a0,a1,answer,split", *rows]))
    settings = {"text.model": "glove", "text.weights": str(tmp_path / "glove.txt")}
    store = tmp_path / "store"
    extract_features(tmp_path / "q.csv", store, name="choices", stages=["text"], settings=settings)
    train(store, tmp_path / "run", "blind", trainable_words=8)
    tuning = load_run(Run.open(tmp_path / "run"))[1].embedding.tuning
    assert tuning.vocabulary[:5].tolist() == [-1, 0, 1, 2, 9]  # "which" is unknown
    assert tuning.changes.any(1).tolist() == [True] * 5 + [False] * 3


@pytest.fixture
def example(tmp_path):
    [code, _] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/how-to/own-backbone.md").read_text(), re.DOTALL
    )
    (tmp_path / "mine.py").write_text(code)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("method", ["", "mcr+", "igv+"])
def test_the_manual_s_own_backbone_learns(example, tmp_path, method):
    store = write_choices(tmp_path / "store", choice_annotations(32, 16, [2, 3]))
    result = train(store, tmp_path / "run", f"{method}{example}:Pooled", epochs=6, lr=2e-2)
    assert evaluate(tmp_path / "run")["accuracy"] == result["accuracy"] >= 90


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".squeeze(-1)", "", r"In Pooled, score's result must have the shape \(B, K\)"),
        ("sizes.word", "99", "Pooled failed on a trial batch: RuntimeError"),
    ],
)
def test_a_mistake_in_one_s_own_backbone_is_named(example, store, tmp_path, old, new, message):
    example.write_text(example.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        train(store, tmp_path / "run", f"mcr+{example}:Pooled")


@pytest.mark.parametrize(
    ("model", "kind", "expected"),
    [
        ("hga", "nextqa", ("hinge", 5e-5, 64, 49, 5, None)),
        ("hcrn", "nextqa", ("summed_hinge", 1e-4, 64, 50, None, 10)),
        ("b2a", "causal-vidqa", ("hinge", 2e-4, 128, 30, 5, None)),
        ("mcr+hcrn", "nextqa", ("cross_entropy", 1e-4, 64, 30, None, 5)),
        ("mcr+b2a", "causal-vidqa", ("cross_entropy", 1e-4, 128, 30, None, 5)),
    ],
)
def test_defaults_are_the_published_recipes(model, kind, expected):
    s = create_model(model, {}, kind).settings
    assert (s.loss, s.lr, s.batch_size, s.epochs, s.patience, s.decay_every) == expected


@pytest.mark.parametrize(
    ("table", "rows"),
    [("table1", 13), ("table2", 7), ("table3", 4), ("table4", 5), ("lambda", 1), ("losses", 1)],
)
def test_the_sweeps_hold_every_row_of_the_paper_s_tables(table, rows):
    sweep = read_sweep(f"mcr-{table}")
    assert sum(row.paper is not None for row in sweep.rows) == rows
    recipes, of_mcr = {}, {"alternate", "k1", "k2", "lambda1", "lambda2", "omit_losses"}
    for row in sweep.rows:
        model = create_model(row.model, row.settings, row.dataset.removesuffix("-glove"))
        recipes[row.name] = model.settings.model_dump(exclude=of_mcr)
        if "+" in row.model:  # a method's gain must not be its recipe's
            assert recipes[row.name] == recipes[row.baseline]


def test_the_speed_benchmark_s_two_sides_agree():
    assert len(list(videoqa.run("cpu", quick=True))) == len(videoqa.CASES)


@pytest.mark.long
def test_the_planted_confounder_holds_in_training_and_not_under_shift(tmp_path):
    world = videoqa_confounders.World("keyword", 0.9, training_videos=128, test_videos=100)
    [(_, figures)] = videoqa_confounders.trial(
        world, 0, ["blind"], {"epochs": 5, "lr": 1e-2, "blend": False}
    )
    assert figures["reliance"] > 60 > 40 > figures["shifted"]


@pytest.mark.long
def test_mcr_s_losses_remove_a_confounder_that_the_indicator_leaves_out():
    world, settings = videoqa_confounders.WORLDS["faint"], videoqa_confounders.SMALL | {"k2": 0}
    found = dict(videoqa_confounders.trial(world, 0, ["hga", "told"], settings))
    assert found["told"]["reliance"] < found["hga"]["reliance"] / 2
    assert found["told"]["shifted"] > found["hga"]["shifted"] + 10
