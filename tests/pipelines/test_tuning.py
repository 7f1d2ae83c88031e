import json
import random
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

import reelcache
from reelcache.extract.extractors.text.encoder import TextEncoder
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.library import Library
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.tuning import tune_text
from tests.features.published import WORDS, write_pacs, write_rows
from tests.train.text_models import write_text_model

QUICK = {"epochs": 3, "lr": 3e-3, "device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("tiny-bert"))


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
    assert len(record["seen"]) == 80
    assert data["text"].shape == (None, 32)


def test_vals_labels_cannot_change_the_encoder(base, tmp_path):
    weights = []
    for wrong in (False, True):
        source, out = write_questions(tmp_path / "q.csv", wrong), tmp_path / f"{wrong}"
        tune_text(source, out, model=base, settings=QUICK)
        weights.append((out / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != (base / "model.safetensors").read_bytes()


def test_adapters_are_merged_into_an_ordinary_model(base, tmp_path):
    source, out = write_questions(tmp_path / "q.csv"), tmp_path / "tuned"
    tune_text(source, out, model=base, settings=QUICK | {"lora": 2, "epochs": 1})
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    changed = {name for name, weight in after.items() if not weight.equal(before[name])}
    assert changed and all(".layer." in name for name in changed)


def test_a_fetched_model_needs_no_network(base, tmp_path, monkeypatch):
    """As `fetch-weights` leaves it: under its commit, with no branch that points there."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    files = [SimpleNamespace(rfilename=file.name) for file in base.iterdir()]
    info = SimpleNamespace(sha="a" * 40, siblings=files)
    shutil.copytree(base, tmp_path / "hub/models--some--bert/snapshots" / info.sha)
    with (
        patch("huggingface_hub.model_info", return_value=info),
        patch("huggingface_hub.hf_hub_download"),
    ):
        TextEncoder(model="some/bert").locate(Library("text", {}, may_download=True))
    source = write_questions(tmp_path / "q.csv")
    with patch("huggingface_hub.model_info") as asked:
        result = tune_text(source, tmp_path / "t", model="some/bert", settings={"epochs": 1})
    assert result["tuned_on"]["base_model"] == "some/bert"
    asked.assert_not_called()


def test_wrong_calls_leave_no_folder(base, tmp_path):
    source, out = write_questions(tmp_path / "q.csv"), tmp_path / "out"
    calls = {
        "Its labelled splits: train, val": {"split": "test"},
        "Did you mean 'epochs'": {"settings": {"epoch": 1}},
        "Cannot load the text model": {"model": tmp_path},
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
