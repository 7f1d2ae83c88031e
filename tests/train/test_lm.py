"""`lm` with tiny seeded text models, on generated stores."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from reelcache.features.annotations import Question
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import evaluate, train_model
from reelcache.train.data.batches import Batches
from reelcache.train.inference import predict
from reelcache.train.lm.reader import SHARING
from reelcache.train.registry import create_model
from reelcache.train.runs.folder import Run
from tests.train import pairs
from tests.train.choices import COLOURS, choice_annotations, media_rows, write_choices
from tests.train.text_models import VOCABULARY, write_text_model

QUICK = {"epochs": 10, "batch_size": 8, "lr": 3e-3, "holdout": 0, "device": "cpu"}
QUICK |= {"probe": False, "blend": False}
COLOURED = choice_annotations(32, 16, [2, 3], "which")
QUESTIONS = [
    Question("a", "", "why is the dog red", ("v",), ("a ball", "it runs the boy", "cat")),
    Question("b", "", "which", ("v",), ("very very blue", "")),
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(write_text_model(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """It has no text stage."""
    stages = ("appearance", "motion", "objects")
    return write_choices(tmp_path_factory.mktemp("lm"), COLOURED, stages)


def train(store, out, lm, model="lm", **settings):
    settings = QUICK | {"lm": str(lm)} | settings
    return train_model(model, store, "choices", out, settings=settings, report=False)


def scores(folder, questions, **settings):
    """Of the untrained model, without evidence."""
    model = create_model("lm", {"lm": str(folder), "evidence": "none", **settings}, "choices")
    batches = Batches(questions, model.inputs({}), {}, {}, torch.device("cpu"))
    network = model.build(batches.shapes, {}).eval()
    [batch] = batches.in_order(len(questions))
    return network(batch).detach()


@pytest.mark.parametrize("kind", [*SHARING, "deberta-v2", "mpnet", "t5", "bloom"])
def test_a_score_ignores_neighbours_padding_and_order(tmp_path, kind):
    folder = write_text_model(tmp_path, kind, initializer_range=0.3)
    together = scores(folder, QUESTIONS)
    assert together[0].std() > 1e-2
    assert_close(scores(folder, QUESTIONS[1:]), together[1:, :2], atol=1e-4, rtol=0)
    fewer = QUESTIONS[0]._replace(choices=QUESTIONS[0].choices[:0:-1])
    assert_close(scores(folder, [fewer]), together[:1, [2, 1]], atol=1e-4, rtol=0)
    if SHARING.get(kind):  # to a causal model, sharing the context changes nothing
        assert_close(scores(folder, QUESTIONS, share_context=False), together, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [kind for kind, causal in SHARING.items() if not causal])
def test_a_shared_context_is_read_at_the_model_s_own_positions(tmp_path, kind):
    folder = write_text_model(tmp_path, kind, initializer_range=0.3)
    found = []
    for share in (True, False):
        values = {"lm": str(folder), "evidence": "none", "share_context": share}
        backbone = create_model("lm", values, "choices").build({}, {}).backbone.eval()
        words = backbone.reader.words({}, 1)
        found.append(backbone.reader(backbone.reader.evidence({}, 1), words).views)
    assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("share", [True, False])
def test_a_candidate_apart_is_the_model_s_own_input_plan_it(bert, share):
    model = create_model("lm", {"lm": bert, "evidence": "none", "share_context": share}, "choices")
    [batch] = Batches(QUESTIONS, model.inputs({}), {}, {}, torch.device("cpu")).in_order(2)
    reader = model.build({}, {}).backbone.reader.eval()
    ids = torch.tensor([[VOCABULARY[word] for word in ("[CLS]", "a", "ball", "[SEP]")]])
    expected = reader.model(ids).last_hidden_state.mean(1)[0]
    assert_close(reader.apart(reader.words(batch, 2))[0, 0], expected, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def varied_store(tmp_path_factory):
    """MCR's batch norm over equal questions would pass on nothing but rounding errors."""
    wordings = ["which", "which is it", "why is it", "which is the ball", "it is a"]
    questions = {
        id: question._replace(text=wordings[number % len(wordings)])
        for number, (id, question) in enumerate(COLOURED.questions.items())
    }
    annotations, stages = (
        replace(COLOURED, questions=questions),
        ("appearance", "motion", "objects"),
    )
    return write_choices(tmp_path_factory.mktemp("lm"), annotations, stages, clips=2)


@pytest.mark.parametrize(
    ("model", "device"),
    [
        ("lm", "cpu"),
        ("mcr+lm", "cpu"),
        pytest.param("mcr+lm", "cuda", marks=pytest.mark.cuda),
        pytest.param("igv+lm", "cpu", marks=pytest.mark.long),
        pytest.param("igv+lm", "cuda", marks=[pytest.mark.cuda, pytest.mark.long]),
    ],
)
def test_it_learns_from_features_in_bfloat16(varied_store, bert, tmp_path, model, device):
    settings = {"device": device, "precision": "bfloat16", "epochs": 6}
    result = train(varied_store, tmp_path, bert, model, **settings)
    assert evaluate(tmp_path)["accuracy"] == result["accuracy"] >= 90
    run = Run.open(tmp_path)
    assert all(epoch["bfloat16"] for epoch in run.history)

    question = Question("q", "", "which", ("v3",), ("very red", "green"))
    rows = {stage: {"v3": row} for stage, row in media_rows("v3", 2).items() if stage in run.stages}
    answer = predict(run, question, rows)
    assert np.argmax(answer["scores"]) == 1
    if model == "mcr+lm":
        assert len(run.history[0]["losses"]) == 8
        assert len(answer["explanation"]["keywords"]) == 2


def test_it_learns_from_captions_and_some_videos_may_lack_them(bert, tmp_path):
    with DatasetWriter(Store.create(tmp_path / "store"), "choices", COLOURED) as writer:
        writer.add_stage("captions", {"generated": "captions"})
        for number, id in enumerate(COLOURED.media):
            row = captions_to_row([Caption(f"it is {COLOURS[number % 2]}")])
            writer.add("captions", id, Absent("it has none") if number in (3, 40) else row)
    result = train(tmp_path / "store", tmp_path / "run", bert)
    assert result["accuracy"] >= 90
    assert result["questions_without_evidence"] == 1


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_lora_learns_and_a_run_keeps_only_what_was_trained(store, tmp_path, kind):
    folder = write_text_model(tmp_path / "base", kind, initializer_range=0.2)
    result = train(store, tmp_path / "run", folder, lora=2)
    assert evaluate(tmp_path / "run")["accuracy"] == result["accuracy"] >= 90
    saved = load_file(Run.open(tmp_path / "run").weights_path)
    assert {"lora_" in name for name in saved if ".reader.model." in name} == {True}

    write_text_model(folder, kind, seed=1)
    with pytest.raises(UsageError, match="not those that this run was trained on"):
        evaluate(tmp_path / "run")


def test_sounds_of_any_length_and_silent_videos_are_read(bert, tmp_path):
    with DatasetWriter(Store.create(tmp_path / "store"), "choices", COLOURED) as writer:
        writer.add_stage("audio", {"generated": "audio"})
        for number, id in enumerate(COLOURED.media):
            row = media_rows(id, clips=2 + number % 7)["motion"]
            writer.add("audio", id, Absent("it is silent") if number < 2 else row)
    assert train(tmp_path / "store", tmp_path / "run", bert)["accuracy"] >= 90


@pytest.mark.parametrize("task", ["qa", "material"])
@pytest.mark.parametrize("model", ["lm", "cfpacr+lm"])
def test_it_learns_on_pairs(bert, tmp_path, model, task):
    store = pairs.write_pairs(tmp_path / "store", stages=("image", "motion", "audio"))
    settings = QUICK | {"lm": bert, "task": task, "epochs": 6, "batch_size": 16}
    result = pairs.train(store, tmp_path / "run", model, **settings)
    assert evaluate(tmp_path / "run")["accuracy"] == result["accuracy"] >= 90


def test_wrong_calls_name_the_way_out(store, bert, tmp_path):
    texts = write_choices(tmp_path / "texts", COLOURED, ["text"])
    for message, location, settings in [
        ("--set evidence=none", texts, {}),
        ("text is one of the text", texts, {"evidence": "text"}),
        ("needs audio", store, {"evidence": "motion,audio"}),
        ("Lower feature_tokens", store, {"feature_tokens": 400}),
        ("has no config.json. Name a Hugging Face model", store, {"lm": tmp_path}),
    ]:
        with pytest.raises(UsageError, match=message):
            train(location, tmp_path / "run", **{"lm": bert} | settings)
