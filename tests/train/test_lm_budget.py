"""How `lm` shares its model's length: a text is read whole or refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import reelcache
from reelcache.features.annotations import Text
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.common.errors import UsageError
from reelcache.train.experiment import Experiment
from reelcache.train.lm.inputs import tokens_for
from reelcache.train.lm.pretrained import LanguageSettings
from reelcache.train.runs.folder import Run
from tests.conftest import ROOT
from tests.train.choices import COLOURS
from tests.train.labels import labelled_clips, train, write_labelled
from tests.train.text_models import VOCABULARY, write_text_model

QUICK = {"epochs": 1, "probe": False, "device": "cpu"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(write_text_model(tmp_path_factory.mktemp("bert"), max_position_embeddings=512))


def asking(location, *texts, stages=None):
    """Val asks these of one clip."""
    clips = labelled_clips("open", 8, 0)
    asked = {
        t: clips.questions["c0"]._replace(id=f"q{n}", split="val", text=t)
        for n, t in enumerate(texts)
    }
    questions = clips.questions | {question.id: question for question in asked.values()}
    return write_labelled(location, replace(clips, questions=questions), stages)


def test_the_end_of_a_long_question_is_read(bert, tmp_path):
    store = asking(tmp_path / "store", "why " * 400 + "red", "why " * 400 + "blue")
    train(store, tmp_path / "run", "lm", lm=bert, **QUICK)
    assert not np.array_equal(*Run.open(tmp_path / "run").scored().scores)


@pytest.mark.parametrize(("words", "settings"), [(600, {}), (20, {"max_tokens": 16})])
def test_a_question_that_does_not_fit_is_refused_before_training(bert, tmp_path, words, settings):
    with pytest.raises(UsageError, match=f"q0 has {words + 2} tokens"):
        train(
            asking(tmp_path / "store", "why " * words), tmp_path / "run", "lm", lm=bert, **settings
        )
    assert not (tmp_path / "run").exists()


def test_stages_of_captions_share_their_room(bert, tmp_path):
    def talk(_):
        return captions_to_row(Caption("a very red ball", second) for second in range(100))

    store = asking(tmp_path / "store", "why " * 300, stages=dict.fromkeys("abc", talk))
    assert train(store, tmp_path / "run", "lm", lm=bert, evidence="a,b,c", **QUICK)["count"] == 1


def test_captions_are_taken_evenly_and_a_user_s_words_are_no_special_tokens(bert):
    tokens = tokens_for(LanguageSettings(lm=bert))
    row = captions_to_row(Caption(f"very {colour}", n) for n, colour in enumerate(COLOURS[:9]))
    expected = [VOCABULARY[word] for word in ["very", "red", "very", "grey", "very", "lime"]]
    assert tokens.caption_ids(6, *row.values()).tolist() == expected
    assert tokens.offsets(Text("", "why", "a dog"))[-2:].tolist() == [[4, 5], [6, 9]]
    assert tokens.ids(Text("", "[SEP]")).tolist().count(VOCABULARY["[SEP]"]) == 1


def test_a_run_of_the_last_release_cuts_as_it_was_trained_to(bert, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/runs/lm", tmp_path / "run")
    assert "cuts_text" not in json.loads((folder / "run.json").read_text())["settings"]
    settings = {"max_tokens": 128, "cuts_text": Run.open(folder).settings["cuts_text"]}
    tokens = tokens_for(LanguageSettings(lm=bert, **settings))
    assert len(tokens.ids(Text("", "why " * 200))) == 93 + 2


def test_few_questions_get_300_steps_at_any_batch_size(bert, tmp_path):
    store = write_labelled(tmp_path / "store", labelled_clips(train=64, val=4))
    record = Experiment("lm", reelcache.open(store), "clips", {"lm": bert, "batch_size": 2}).record(
        0
    )
    assert record.settings["epochs"] == 10
