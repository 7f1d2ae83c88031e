"""A network with the probe's scores added, and the trial runs that weigh the two."""

from itertools import count

import numpy as np
import pytest
import torch

import reelcache
from reelcache.features.annotations import Question
from reelcache.pipelines.cli.training import print_result
from reelcache.train.inference import load_run, predict
from reelcache.train.pacs import effects
from reelcache.train.probe.blend import Blend
from reelcache.train.registry import create_model
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored, joined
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


def test_it_is_the_default_on_one_s_own_data_alone():
    assert create_model("mcr+hga", {}, "choices").settings.blend
    assert not create_model("mcr+hga", {}, "nextqa").settings.blend


def test_a_network_that_learns_nothing_answers_as_the_probe_and_says_so(store, tmp_path, capsys):
    result = blended(store, tmp_path, lr=1e-9, probe=True)
    assert result["accuracy"] == result["baselines"]["probe"] == 100
    assert result["alone"]["accuracy"] < 70
    assert reelcache.evaluate(tmp_path).items() <= result.items()
    print_result(result)
    assert "the network alone gives" in " ".join(capsys.readouterr().out.split())
    reelcache.report(tmp_path)
    assert "The network alone" in (tmp_path / "report.html").read_text()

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
    result = train(store, tmp_path / "run", "hga", **QUICK | {"epochs": 12, "lr": 2e-2})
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


def test_the_probe_has_all_rows_but_is_weighed_on_some_that_it_lacked(tmp_path, monkeypatch):
    """Only the held-out clips' labels differ between the two stores."""
    seen, calibrate = [], Blend.calibrate
    monkeypatch.setattr(Blend, "calibrate", lambda *a: seen.append(a[1]) or calibrate(*a))
    clips, settings = labelled_clips(train=40), QUICK | {"holdout": 0.4, "epochs": 1, "probe": True}
    for name in ("first", "second"):
        store = write_labelled(tmp_path / name, clips, {"appearance": noise, "motion": noise})
        train(store, tmp_path / f"{name}-run", "hga", **settings)
        run = Run.open(tmp_path / f"{name}-run")
        assert run.scored().by_output("probe").predictions == run.probe_predictions
        for question in seen[0].questions:
            clips.questions[question.id] = clips.questions[question.id]._replace(label="roar")
    assert (seen[0].outputs["probe"] == seen[1].outputs["probe"]).all()


@pytest.mark.parametrize("model", ["late-fusion", "cfpacr+late-fusion"])
def test_models_of_pairs_are_blended_too(tmp_path, model):
    store = pairs.write_pairs(tmp_path / "store")
    result = pairs.train(store, tmp_path / "run", model, lr=1e-9, blend=True)
    assert result["alone"]["accuracy"] < 80 < result["accuracy"]
    assert reelcache.evaluate(tmp_path / "run").items() <= result.items()


def test_trial_runs_choose_tau_where_no_rows_are_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "harmless_tau", lambda held: len(held.questions) / 1000)
    store = pairs.write_pairs(tmp_path / "store")
    result = pairs.train(store, tmp_path / "run", "cfpacr+late-fusion", holdout=0)
    assert 0 < result["tau"] != effects.CAUTIOUS_TAU


def test_a_stopped_run_resumes_to_the_same_bits(store, tmp_path, monkeypatch):
    blended(store, tmp_path / "whole")
    steps, losses = count(), Answerer.losses

    def failing(*arguments):
        if next(steps) == 17:  # two trials of 5 steps, an epoch of 5, and two more
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(Answerer, "losses", failing)
    with pytest.raises(KeyboardInterrupt):
        blended(store, tmp_path / "cut")
    blended(store, tmp_path / "cut")
    assert next(steps) == 18 + 5
    whole, cut = (load_run(Run.open(tmp_path / name))[1].state_dict() for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


def test_the_weights_are_those_that_drew_the_answers():
    rng, parts = np.random.default_rng(0), []
    for width in (3, 5):
        alone_NK, probe_NK = rng.normal(0, 2, (2, 2000, width))
        answers_N = (0.7 * alone_NK + 0.3 * probe_NK + rng.gumbel(size=(2000, width))).argmax(1)
        rows = [
            Question(str(n), "", "", ("v",), ("a",) * width, k) for n, k in enumerate(answers_N)
        ]
        outputs = {"scores": alone_NK, "alone": alone_NK, "probe": probe_NK}
        parts.append(Scored("choices", rows, outputs))
    blend = Blend("choices", {"probe:text": (2, 4)})
    blend.calibrate(joined(parts))
    assert blend.weights_2.tolist() == pytest.approx([0.7, 0.3], abs=0.04)
