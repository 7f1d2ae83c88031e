import json
import random

import numpy as np
import pytest
import torch
import transformers

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.tuning import tune_text
from reelcache.train.text_tuning import bucketed_batches
from tests.features.published import WORDS, write_pacs, write_rows
from tests.features.word_pieces import VOCABULARY, word_pieces

QUICK = {"epochs": 3, "lr": 3e-3, "device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-bert")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=word_pieces().get_vocab()).save_pretrained(folder)
    return folder


def write_questions(path, val_is_wrong=False):
    """Of two to four choices, the right one is the dog."""
    rng, rows = random.Random(0), []
    for n in range(120):
        choices = rng.sample(WORDS[1:], rng.randint(2, 4))
        answer = rng.randrange(len(choices))
        choices[answer] = "the dog"
        split = "val" if n % 3 == 0 else "train"
        label = (answer + (val_is_wrong and split == "val")) % len(choices)
        text = "why " * rng.randint(1, 6)
        rows.append([f"{n}.mp4", text, label, split, *choices, *[""] * (4 - len(choices))])
    return write_rows(
        path, [["video", "question", "answer", "split", "a0", "a1", "a2", "a3"], *rows]
    )


def test_it_learns_and_the_text_stage_records_what_it_saw(base, tmp_path):
    source, out = write_questions(tmp_path / "q.csv"), tmp_path / "tuned"
    result = tune_text(source, out, model=base, settings=QUICK)
    assert result["losses"][-1] < result["losses"][0]
    assert result["val"]["accuracy"] >= 95
    record = json.loads((out / "tuning.json").read_text())
    expected = {"base_model": base.name, "kind": "choices", "split": "train", "count": 80}
    assert record.items() >= expected.items()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1

    settings = {"text.weights": str(out)}
    extract_features(
        source, tmp_path / "s", recipe="light", name="d", stages=["text"], settings=settings
    )
    data = reelcache.open(tmp_path / "s").dataset("d")
    assert data.stages["text"].info["tuned_on"] == record
    assert data["text"].shape == (None, 16)


def test_vals_labels_cannot_change_the_encoder(base, tmp_path):
    weights = []
    for wrong in (False, True):
        source, out = write_questions(tmp_path / "q.csv", wrong), tmp_path / f"{wrong}"
        tune_text(source, out, model=base, settings=QUICK)
        weights.append((out / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != (base / "model.safetensors").read_bytes()


def test_batches_hold_each_question_once_with_little_padding():
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 40, 2001)
    batches = list(bucketed_batches(lengths, 16, rng))
    assert sorted(np.concatenate(batches)) == list(range(2001))
    assert sum(len(rows) * lengths[rows].max() for rows in batches) < 1.03 * lengths.sum()


def test_wrong_calls_leave_no_folder(base, tmp_path):
    source, out = write_questions(tmp_path / "q.csv"), tmp_path / "out"
    calls = {
        "Its labelled splits: train, val": {"split": "test"},
        "Did you mean 'epochs'": {"settings": {"epoch": 1}},
        "Cannot load the text encoder": {"model": tmp_path},
    }
    for message, options in calls.items():
        with pytest.raises(UsageError, match=message):
            tune_text(source, out, **{"model": base} | options)
    with pytest.raises(UsageError, match="written choices"):
        tune_text(write_pacs(tmp_path / "pacs"), out, model=base)
    assert not out.exists()


@pytest.mark.cuda
def test_it_learns_on_cuda(base, tmp_path):
    source, settings = write_questions(tmp_path / "q.csv"), QUICK | {"device": "cuda"}
    assert tune_text(source, tmp_path / "t", model=base, settings=settings)["val"]["accuracy"] >= 95
