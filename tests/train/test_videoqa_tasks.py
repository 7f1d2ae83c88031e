"""The backbones, the methods and `lm` on classes and open answers, and on rows of any length."""

import numpy as np
import pytest

from reelcache.features.common.errors import UsageError
from reelcache.pipelines.training import evaluate
from reelcache.train.data import plan
from reelcache.train.runs.folder import Run
from tests.train.choices import QUICK
from tests.train.labels import labelled_clips, showing, train, write_labelled
from tests.train.text_models import write_text_model

SLOW = [pytest.param(model, marks=pytest.mark.long) for model in ("hme", "igv+hga", "mcr+lm")]
MODELS = ["hga", "b2a", "hcrn", "mcr+hga", "lm", *SLOW]


def objects(question):
    return {
        "features": showing(question, (2, 2, 8))["features"],
        "motion": showing(question, (2, 2, 6))["features"],
        "boxes": np.zeros((2, 2, 4), np.float32),
        "categories": np.arange(2),
        "mask": np.ones((2, 2), bool),
    }


STAGES = {"appearance": showing, "motion": lambda q: showing(q, (2, 6)), "objects": objects}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    found = {}
    for kind in ("classification", "open"):
        clips = labelled_clips(kind, train=32)
        for id, question in clips.questions.items():  # in words that the tiny model knows
            text = question.text.replace("shout it", "why is it")
            clips.questions[id] = question._replace(text=text)
        found[kind] = write_labelled(tmp_path_factory.mktemp(kind), clips, STAGES)
    return found


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(write_text_model(tmp_path_factory.mktemp("bert")))


def settings_for(model, bert):
    own = {"lm": bert} if model.endswith("lm") else {"link_all_words": True}
    return QUICK | own | {"epochs": 25 if model == "hme" else 10, "lr": 1e-2, "dropout_scale": 0}


@pytest.mark.parametrize("kind", ["classification", "open"])
@pytest.mark.parametrize("model", MODELS)
def test_a_model_learns_the_task(stores, bert, tmp_path, model, kind):
    """An open answer depends on both the clip and the question."""
    result = train(stores[kind], tmp_path, model, **settings_for(model, bert))
    assert evaluate(tmp_path)["accuracy"] == result["accuracy"] >= 90
    if model.startswith("mcr"):
        assert "only its visual module" in " ".join(result["warnings"])
        assert "causal_objects" in Run.open(tmp_path).history[0]["losses"]


def test_mcr_says_when_a_task_leaves_it_nothing(stores, tmp_path):
    with pytest.raises(UsageError, match="no module to train"):
        train(stores["open"], tmp_path, "mcr+blind")


@pytest.mark.parametrize("model", ["hga", "hcrn", "lm"])
def test_rows_may_follow_the_video_s_length(bert, tmp_path, monkeypatch, model):
    def timed(*shape):
        return lambda question: showing(question, (1 + int(question.id[1:]) % 9, *shape))

    monkeypatch.setattr(plan, "follows_the_video", lambda record: True)
    store = write_labelled(tmp_path / "s", stages={"appearance": timed(1, 8), "motion": timed(6)})
    result = train(store, tmp_path / "run", model, clips=3, **settings_for(model, bert))
    assert result["accuracy"] >= 90
