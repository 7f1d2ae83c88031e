"""A network with the probe's scores added, which is only done when asked for."""

from itertools import count

import numpy as np
import pytest
import torch

import reelcache
from reelcache.features.annotations import Question
from reelcache.pipelines.cli.training import print_result
from reelcache.train.inference import load_run, predict
from reelcache.train.probe.blend import Blend
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored
from reelcache.train.videoqa.answerer import Answerer
from tests.train import choices, pairs
from tests.train.labels import labelled_clips, showing, train, write_labelled
from tests.train.test_videoqa_training import given_rows

QUICK = choices.QUICK | {"blend": True, "dropout_scale": 0, "precision": "float32"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return choices.write_choices(tmp_path_factory.mktemp("s"), choices.choice_annotations(40, 16))


def noise(question):
    return showing(question._replace(label=""), (2, 30), noise=1)


def blended(store, out, model="hga", **settings):
    return choices.train(store, out, model, **QUICK | settings)


def test_by_default_a_figure_is_the_network_s_own(store, tmp_path):
    settings = choices.QUICK | {"lr": 1e-9, "probe": True}
    result = reelcache.train_model("hga", store, "choices", tmp_path, settings=settings)
    assert result["model"] == "hga" and "blend" not in result
    assert result["accuracy"] < 70 and result["baselines"]["probe"] == 100


def test_seeds_and_sweeps_name_a_blend(store, tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text("{seeds: 2, rows: [{model: hga, name: Mine}]}")
    settings = QUICK | {"lr": 1e-9, "epochs": 1, "probe": True}
    [row] = reelcache.sweep(
        file,
        store,
        tmp_path / "out",
        dataset="choices",
        settings=settings,
        gpus="none",
        report=False,
    )["rows"]
    assert row["alone"] < 70 and row["over_probe"]["points"] == 0
    table = (tmp_path / "out" / "table.md").read_text()
    assert "| Mine blended with a probe |" in table
    assert "Mine blended with a probe does not beat the probe." in table


def test_a_network_that_learns_nothing_answers_as_the_probe_and_says_so(store, tmp_path, capsys):
    result = blended(store, tmp_path, lr=1e-9, probe=True)
    assert result["model"] == "hga blended with a probe"
    assert result["verdict"].startswith(result["model"])
    assert result["accuracy"] == result["baselines"]["probe"] == 100
    assert result["alone"]["accuracy"] < 70
    assert reelcache.evaluate(tmp_path).items() <= result.items()
    print_result(result)
    assert "the network alone gives" in " ".join(capsys.readouterr().out.split())
    reelcache.report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "The network alone" in page and "hga blended with a probe on choices" in page

    run = Run.open(tmp_path)
    question, expected = run.scored().questions[0], run.scored().scores[0]
    answer = predict(run, question, given_rows(question, run.scoring_stages))
    assert answer["scores"] == pytest.approx(expected[: len(question.choices)], abs=1e-4)


def test_what_only_the_network_can_learn_is_kept(tmp_path):
    """The class is shown by a vector or by its negative, so that no class's mean tells it."""

    def signed(question):
        sign = 1 if int(question.id[1:]) % 8 < 4 else -1
        return {"features": sign * showing(question)["features"]}

    stages = {"appearance": signed, "motion": signed}
    store = write_labelled(tmp_path / "store", labelled_clips(train=64, val=24), stages)
    result = train(store, tmp_path / "run", "hga", **QUICK | {"epochs": 8, "probe": True})
    assert result["baselines"]["probe"] < 60 and result["accuracy"] >= 95


def test_a_network_gets_no_credit_for_rows_that_it_has_learned_by_heart(tmp_path):
    store = write_labelled(tmp_path / "store", stages={"appearance": noise, "motion": noise})
    result = train(
        store, tmp_path / "run", "hga", **QUICK | {"epochs": 20, "lr": 2e-2, "holdout": 0.4}
    )
    assert Run.open(tmp_path / "run").history[-1]["loss"] < 0.3
    assert result["blend"]["alone"] < 0.2


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_the_network_trains_as_it_would_alone(store, tmp_path, holdout):
    blended(store, tmp_path / "with", holdout=holdout)
    blended(store, tmp_path / "without", holdout=holdout, blend=False)
    ours, plain = (Run.open(tmp_path / name).scored().outputs for name in ("with", "without"))
    assert (ours["alone"] == plain["scores"]).all() and (ours["scores"] != plain["scores"]).any()


def test_the_probe_of_a_blind_model_is_blind(store, tmp_path):
    assert blended(store, tmp_path, "blind")["accuracy"] < 80
    assert Run.open(tmp_path).scoring_stages == ["text"]


def test_the_probe_never_sees_the_rows_that_weigh_it(tmp_path):
    """Only the labels of val, which selects, differ between the two stores."""
    clips, scores = labelled_clips(train=30, val=16), []
    clips.questions.update({q.id: q._replace(split="test") for q in clips.split("val")[:4]})
    for name in ("first", "second"):
        store = write_labelled(tmp_path / name, clips, {"appearance": noise, "motion": noise})
        train(store, tmp_path / f"{name}-run", "hga", **QUICK | {"select_split": "val"})
        scores.append(Run.open(tmp_path / f"{name}-run").scored().outputs)
        clips.questions.update({q.id: q._replace(label="roar") for q in clips.split("val")})
    assert (scores[0]["probe"] == scores[1]["probe"]).all()
    assert (scores[0]["scores"] != scores[1]["scores"]).any()


@pytest.mark.parametrize("model", ["late-fusion", "cfpacr+late-fusion"])
def test_models_of_pairs_are_blended_too(tmp_path, model):
    store = pairs.write_pairs(tmp_path / "store")
    result = pairs.train(store, tmp_path / "run", model, lr=1e-9, blend=True)
    assert result["alone"]["accuracy"] < 80 < result["accuracy"]
    assert reelcache.evaluate(tmp_path / "run").items() <= result.items()


def test_cfpacr_s_figure_without_the_probe_has_the_subtraction(tmp_path):
    store = pairs.write_pairs(tmp_path / "store")
    result = pairs.train(store, tmp_path / "run", "cfpacr+late-fusion", blend=True, tau=50)
    assert result["alone"]["accuracy"] < 30 < 90 < result["backbone"]["accuracy"]


@pytest.mark.parametrize(("form", "tau"), [("apart", 0.25), ("paper", 0.6)])
def test_cfpacr_names_its_form_and_without_held_rows_has_a_fixed_tau(tmp_path, form, tau):
    store = pairs.write_pairs(tmp_path / "store")
    result = pairs.train(store, tmp_path / "run", "cfpacr+late-fusion", holdout=0, form=form)
    assert (result["model"], result["form"], result["tau"]) == ("cfpacr+late-fusion", form, tau)
    assert result["verdict"].startswith(f"cfpacr+late-fusion (form={form}) ")


def test_a_stopped_run_resumes_to_the_same_bits(store, tmp_path, monkeypatch):
    blended(store, tmp_path / "whole")
    steps, losses = count(), Answerer.losses

    def failing(*arguments):
        if next(steps) == 7:  # an epoch of 5 steps, and two more
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(Answerer, "losses", failing)
    with pytest.raises(KeyboardInterrupt):
        blended(store, tmp_path / "cut")
    blended(store, tmp_path / "cut")
    assert next(steps) == 8 + 5
    whole, cut = (load_run(Run.open(tmp_path / name))[1].state_dict() for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


def test_the_weights_are_those_that_drew_the_answers():
    rng = np.random.default_rng(0)
    alone_NK, probe_NK = rng.normal(0, 2, (2, 4000, 5))
    drawn_NK = 0.7 * alone_NK + 0.3 * probe_NK + rng.gumbel(size=(4000, 5))
    rows = [
        Question(str(n), "", "", ("v",), ("a",) * width, drawn_NK[n, :width].argmax())
        for n, width in enumerate([3, 5] * 2000)
    ]
    outputs = {"scores": alone_NK, "alone": alone_NK, "probe": probe_NK}
    blend = Blend("choices", {"probe:text": (2, 4)})
    blend.calibrate(Scored("choices", rows, outputs))
    assert blend.weights_2.tolist() == pytest.approx([0.7, 0.3], abs=0.04)
