import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.text.glove import GloVe, WordVectors
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Failure
from tests.extract import models
from tests.extract.seeded import assert_close, row_of, run, uniform

TEXTS = [
    Text("0", "Why did the dogs run", "to get the ball"),
    Text("1", "which is heavy"),
    Text("2", "why", ""),
]


def words(text, row, sentence):
    return [text.joined[a:b].strip() for a, b in row["offsets"][slice(*row["spans"][sentence])]]


@pytest.mark.parametrize("name", ["bert", "deberta_v3"])
def test_rows_equal_a_plain_pass_over_the_sentence_pair(name):
    folder = getattr(models, name)()
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(folder),
        hf.AutoModel.from_pretrained(folder),
    )
    rows = run({"text": {"model": folder}}, TEXTS)
    for text in TEXTS:
        pair = None if text.candidate is None else [text.candidate]
        inputs, row = tokenizer([text.question], pair, return_tensors="pt"), rows[text.id, "text"]
        assert row["tokens"].tolist() == inputs["input_ids"][0].tolist()
        assert_close(row["features"], model(**inputs).last_hidden_state[0].detach())
        assert "".join(words(text, row, 0)) == text.question.replace(" ", "")
        assert words(text, row, 1) == (text.candidate or "").split()
        assert row["offsets"][0].tolist() == [0, 0]


def test_a_model_that_raises_in_half_precision_still_gives_right_rows(gpu):
    specs = {"text": {"model": models.deberta_v1()}}
    found, expected = run(specs, TEXTS, device=gpu), run(specs, TEXTS, precision="float32")
    for key, row in expected.items():
        assert_close(found[key]["features"], row["features"], 0.02)


def test_a_text_that_is_too_long_fails_alone_and_is_never_cut():
    long, broken = Text("long", "why " * 30, "ball"), Text("broken", "\ud800")
    rows = run({"text": {"model": models.bert()}}, [TEXTS[0], long, broken, TEXTS[1]])
    assert "34 tokens" in rows["long", "text"].reason and "24" in rows["long", "text"].reason
    assert isinstance(rows["broken", "text"], Failure)
    assert len(rows["0", "text"]["tokens"]) == 13 and len(rows["1", "text"]["tokens"]) == 5


def test_a_special_token_in_a_question_is_text():
    text = Text("0", "why [SEP]")
    assert words(text, row_of("text", text, model=models.bert()), 0) == ["why", "[", "SEP", "]"]


def test_clip_text_before_and_after_its_projection():
    row = row_of("clip_text", TEXTS[0], model=models.clip())
    inputs = hf.AutoTokenizer.from_pretrained(models.clip())(TEXTS[0].joined, return_tensors="pt")
    model = hf.CLIPModel.from_pretrained(models.clip()).requires_grad_(False)
    assert_close(row["features"], model.text_model(**inputs).pooler_output[0])
    assert_close(row["projected"], model.get_text_features(**inputs).pooler_output[0])


def test_a_tuned_encoder_records_what_it_saw(tmp_path):
    folder = shutil.copytree(models.bert(), tmp_path / "tuned")
    tuning = {"kind": "nextqa", "split": "train", "pooling": "mean"}
    (folder / "tuning.json").write_text(json.dumps(tuning))
    specs = {"text": {"model": "google-bert/bert-base-uncased", "weights": str(folder)}}
    assert resolve_stages(specs)["text"].info == {
        "pooling": "mean",
        "tuned_on": tuning,
    }
    assert resolve_stages({"text": {"model": models.bert()}})["text"].info["pooling"] == "first"


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    shutil.copytree(models.bert(), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(Error, match="has no tokenizer"):
        resolve_stages({"text": {"model": str(tmp_path / "bare")}})


def test_glove_looks_up_treebank_words():
    text = Text("0", "Why don’t cats run", "the ball")
    row = row_of("text", text, model="glove", weights=models.glove())
    assert words(text, row, 0) == ["Why", "do", "n’t", "cats", "run"]
    assert words(text, row, 1) == ["the", "ball"]
    known = ["why", "do", "n't", None, "run", "the", "ball"]
    assert row["tokens"].tolist() == [models.WORDS.index(w) if w else -1 for w in known]
    assert_close(row["features"], [uniform(w, 6) if w else np.zeros(6) for w in known])


@given(st.text(min_size=1), st.none() | st.text())
def test_glove_tokens_cover_every_character_but_spaces(question, candidate):
    text = Text("0", question, candidate)
    [row] = GloVe(model="glove").extract(WordVectors(Path(models.glove())), [Sample(text)])
    if isinstance(row, Failure):
        assert not text.joined.strip()
    else:
        assert "".join(words(text, row, 0)) == "".join(question.split())
        assert "".join(words(text, row, 1)) == "".join((candidate or "").split())


@pytest.mark.parametrize(
    "content",
    [
        b"at 1 2\nb 3 4",
        b"\xef\xbb\xbfat 1 2\r\nb 3 4\r\n\r\n",
        b"2 2\nat 1 2 \nb 3 4 \n",
        b"b 3 4\nat name@domain.com 5 6\n. . . 7 8\nat 1 2\n",
    ],
)
def test_glove_files_as_they_are_published(tmp_path, content):
    (tmp_path / "glove.txt").write_bytes(content)
    vectors = WordVectors(tmp_path / "glove.txt")
    assert [vectors.vector(vectors.token(w)).tolist() for w in ("at", "b")] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no words"),
        (b"a 1 2 3\nb 4 5", "line 2 has 2 numbers"),
        (b"a\t1\t2\n", "line 1 has 0 numbers"),
        (b"a 1,5 2,5\n", "more than numbers"),
        ("a 1 2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "glove.txt").write_bytes(content)
    with pytest.raises(Error, match=f"glove.txt is not a GloVe file.*{cause}"):
        WordVectors(tmp_path / "glove.txt")
