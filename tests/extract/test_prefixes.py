"""Text models that expect a word before every text, as e5 does."""

import json
import shutil
from unittest.mock import patch

import pytest
import transformers as hf

import reelcache
from reelcache.extract.stages import resolve_stages
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.transformers_files import PROMPTS_FILE
from reelcache.pipelines.new_items import rebuild_stages
from reelcache.train.lm.inputs import Tokenization
from reelcache.train.lm.pretrained import LanguageSettings
from tests.extract import models
from tests.extract.seeded import assert_close, run
from tests.extract.test_text_features import TEXTS, words
from tests.features.published import write_rows


def copied(folder, files=()):
    shutil.copytree(models.bert(), folder)
    for name, content in dict(files).items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def declaring(default=None, **prompts):
    return {PROMPTS_FILE: {"prompts": prompts, "default_prompt_name": default}}


@pytest.mark.parametrize("name", ["bert", "deberta_v3", "gpt2"])
def test_the_model_reads_the_prefix_and_no_span_holds_it(name):
    folder = getattr(models, name)()
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModel.from_pretrained(folder).requires_grad_(False)
    rows = run({"text": {"model": folder, "prefix": "the boy"}}, TEXTS[:2])
    for text in TEXTS[:2]:
        sentences = (text.joined, None) if name == "gpt2" else text[1:3]
        inputs = tokenizer(f"the boy {sentences[0]}", sentences[1], return_tensors="pt")
        row = rows[text.id, "text"]
        assert row["tokens"].tolist() == inputs["input_ids"][0].tolist()
        assert_close(row["features"], model(**inputs).last_hidden_state[0])
        for part, sentence in enumerate((text.question, text.candidate or "")):
            assert "".join(words(text, row, part)) == sentence.replace(" ", "")
        first = row["spans"][0, 0]
        assert first >= 2 and not row["offsets"][:first].any() and row["offsets"][first, 1] > 0


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("e5-small-v2", {}, "query: "),
        ("models--intfloat--multilingual-e5-base/snapshots/0a", {}, "query: "),
        ("multilingual-e5-large-instruct", {}, ""),
        ("own", declaring("text", text="why:", query="no: "), "why: "),
        ("own", declaring(Classification="class: ", query="q: ", document="d: "), "class: "),
        ("own", declaring(query="q: ", passage="p: "), "q: "),
        ("own", declaring(query="Represent this for searching: ", document=""), ""),
        ("e5-base", {"tuning.json": {"pooling": "mean", "settings": {}}}, ""),
        ("tuned", {"tuning.json": {"settings": {"prefix": "query: "}}}, "query: "),
    ],
)
def test_which_prefix_a_model_gets(tmp_path, name, files, expected):
    folder = copied(tmp_path / name, files)
    own, bare = (
        resolve_stages({"text": {"model": folder, **more}})["text"]
        for more in ({}, {"prefix": "none"})
    )
    assert own.recipe["prefix"] == expected
    assert (own.fingerprint == bare.fingerprint) == (not expected)
    assert "prefix" not in bare.identity["settings"]
    assert PROMPTS_FILE not in bare.identity["weights"]["files"]


def test_rows_that_lack_their_prefix_are_mended_and_their_runs_keep_their_encoder(tmp_path):
    def extract(settings=None, **options):
        reelcache.extract_features(table, store, stages=["text"], settings=settings, **options)
        data = reelcache.open(store).dataset("q")
        return data.stages["text"], len(data["text.tokens"][data["text"].ids[0]])

    rows = [["video", "question", "a0", "a1", "answer"], ["a.mp4", "why", "no", "do", 0]]
    table, store = write_rows(tmp_path / "q.csv", rows), tmp_path / "store"
    as_released = {"model": copied(tmp_path / "e5-small"), "weights": None}
    with (
        patch("reelcache.extract.stages._portable_settings", return_value=as_released),
        patch("reelcache.extract.extractors.text.encoder.text_prefix", return_value=""),
    ):
        old, count = extract({"text.model": as_released["model"]})
    assert "prefix" not in old.recipe and count == 5
    assert rebuild_stages("q", {"text": old}, ["text"], {}, ())["text"].recipe["prefix"] == ""
    [warning] = reelcache.open(store).dataset("q").check_rows(["text"])
    assert "lacks the prefix 'query: '" in warning
    shutil.copytree(store, kept := tmp_path / "kept")
    reelcache.extract_features(table, kept, stages=["text"], settings={"text.prefix": "none"})
    data = reelcache.open(kept).dataset("q")
    assert data.stages["text"].fingerprint == old.fingerprint and not data.check_rows(["text"])
    with pytest.raises(UsageError, match=r"prefix.*--replace"):
        extract({"text.prefix": "passage:"})
    mended, count = extract()
    assert mended.recipe["prefix"] == "query: " and count == 7
    assert not reelcache.open(store).dataset("q").check_rows(["text"])
    tuned = copied(tmp_path / "tuned", {"tuning.json": {"settings": {"prefix": "why"}}})
    assert extract({"text.weights": tuned}, replace=True)[1] == 6


def test_lm_reads_the_prefix_before_the_question(tmp_path):
    folder = copied(tmp_path / "own", declaring("text", text="the boy "))
    own, bare = (Tokenization(LanguageSettings(lm=folder, prefix=p)) for p in (None, "none"))
    expected = models.tokenizer(folder)(f"the boy {TEXTS[0].question}", TEXTS[0].candidate)
    assert own.ids(TEXTS[0]).tolist() == expected["input_ids"]
    assert (own.spans(TEXTS[0]) == bare.spans(TEXTS[0]) + 2).all()
