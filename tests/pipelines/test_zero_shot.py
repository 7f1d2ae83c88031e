"""Tiny seeded models, whose own forward pass gives the right scores."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.train.probe.zero_shot import as_words
from tests.extract import models
from tests.extract.seeded import pictures, write_media
from tests.train.pairs import in_process

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
STILLS = {name: pictures(seed)[0, :32, :32] for seed, name in enumerate(["a.mkv", "b.mkv"])}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Settings for a tiny CLIP, with two videos of one still picture each in new/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "cache"))
    Path("new").mkdir()
    for name, still in STILLS.items():
        write_media(Path("new", name), np.stack([still] * 4))
    return {"appearance.model": models.clip(), "precision": "float32", "device": "cpu"}


def own_outputs(texts):
    processor = hf.CLIPProcessor.from_pretrained(models.clip())
    inputs = processor(text=texts, images=list(STILLS.values()), padding=True, return_tensors="pt")
    return hf.CLIPModel.from_pretrained(models.clip()).requires_grad_(False)(**inputs)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("brush_hair", "brush hair"),
        ("ApplyEyeMakeup", "apply eye makeup"),
        ("BMXRiding", "bmx riding"),
        ("CDs", "cds"),
        ("tai-chi", "tai-chi"),
        ("using an iPhone", "using an iphone"),
        ("_", "_"),
    ],
)
def test_class_names_become_words(name, words):
    assert as_words(name) == words


@pytest.mark.parametrize("device", DEVICES)
def test_choices_and_pairs_score_as_the_whole_model_scores_them(tiny, device):
    settings = tiny | {"device": device}
    logits = own_outputs(["who is it a dog", "who is it the red ball"]).logits_per_image
    choices = ["a dog", "the red ball"]
    asked = reelcache.ask(
        "zero-shot", "new/b.mkv", question="who is it", choices=choices, settings=settings
    )
    np.testing.assert_allclose(asked["scores"], logits[1], atol=0.02)
    assert asked["answer"] == choices[logits[1].argmax()]
    Path("q.csv").write_text(
        "video,question,a0,a1,a2\nnew/a.mkv,who is it,x,a dog,y\n"
        "new/b.mkv,who is it,a dog,the red ball,"
    )
    [first, row] = reelcache.predict("zero-shot", "q.csv", settings=settings)["predictions"]
    assert row["probabilities"] == pytest.approx(asked["probabilities"], abs=1e-3)
    assert first["choices"] == ["x", "a dog", "y"]
    pair = reelcache.ask(
        "zero-shot", "new/a.mkv", "new/b.mkv", question="who is it a dog", settings=settings
    )
    np.testing.assert_allclose(pair["scores"], logits[:, 0], atol=0.02)


def test_classes_are_named_or_are_the_sources_own(tiny):
    prompts = ["{}", "a photo of {}.", "a video of {}."]
    own = own_outputs([p.format(name) for name in ("red ball", "the dog") for p in prompts])
    means = torch.nn.functional.normalize(own.text_embeds.reshape(2, 3, -1).mean(1))
    scale = hf.CLIPModel.from_pretrained(models.clip()).logit_scale.exp().item()
    expected = (scale * own.image_embeds @ means.T).softmax(1)
    options = [word for pair in tiny.items() for word in ("--set", "{}={}".format(*pair))]
    command = ["predict", "zero-shot", "new", "--out", "said.csv", *options]
    in_process(*command, "--classes", "RedBall, the_dog")
    rows = list(csv.DictReader(Path("said.csv").read_text("utf-8-sig").splitlines()))
    shares = [[float(row["p_RedBall"]), float(row["p_the_dog"])] for row in rows]
    np.testing.assert_allclose(shares, expected, atol=0.005)

    Path("t.csv").write_text("video,label\nnew/a.mkv,the_dog\nnew/b.mkv,RedBall")
    found = reelcache.predict("zero-shot", "t.csv", "said.json", settings=tiny)
    assert [row["probabilities"] for row in found["predictions"]] == shares
    assert found["stages"]["appearance"]["cached"] == reelcache.score("t.csv", "said.json")["count"]

    asking = ["ask", "zero-shot", "new/a.mkv", "--choice", "RedBall", "--choice", "the_dog"]
    asked = json.loads(in_process(*asking, *options, "--out", "a.html", "--json"))
    assert asked["probabilities"] == pytest.approx(shares[0], abs=1e-3)
    assert "Without training" in Path("a.html").read_text()

    Path("list.txt").write_text("new/a.mkv the_dog\nnew/b.mkv RedBall")
    listed = reelcache.predict("zero-shot", "list.txt", header="video,label", settings=tiny)
    assert listed["predictions"] == found["predictions"]

    Path("t.csv").write_text("video,labels\nnew/a.mkv,the_dog;RedBall\nnew/b.mkv,RedBall")
    several = reelcache.predict("zero-shot", "t.csv", settings=tiny)["predictions"]
    assert [row["prediction"] for row in several] == [[row["prediction"]] for row in rows]


def test_a_result_stands_beside_zero_shot_or_says_that_it_is_missing(tiny):
    rows = ["video,label,split"]
    for n in range(9):
        write_media(Path(f"{n}.mkv"), pictures(n)[:2])
        rows.append(f"{n}.mkv,{('dog', 'red_ball')[n % 2]},{'train' if n < 4 else 'val'}")
    Path("t.csv").write_text("\n".join(rows))
    settings = {"appearance.model": str(shutil.copytree(models.clip(), Path("clip").absolute()))}
    options = {"settings": settings, "gpus": "none"}
    reelcache.extract_features("t.csv", "s", recipe="modern", stages=["appearance"], **options)
    reelcache.predict("zero-shot", "t.csv", "said.csv", store="s", **options)
    result = reelcache.train_model("probe", "s", "t", "run", report=False)
    said = reelcache.score("t.csv", "said.csv")
    assert (result["baselines"]["zero-shot"], said["count"]) == (said["accuracy"], 5)

    shutil.rmtree("clip")
    Path("cache/texts.sqlite").unlink()
    assert reelcache.evaluate("run")["accuracy"] == result["accuracy"]
    without = reelcache.train_model("probe", "s", "t", "other", report=False)
    assert "zero-shot" not in without["baselines"]
    assert any("zero-shot" in warning for warning in without["warnings"])


def test_sounds_are_heard(tiny):
    folder = shutil.copytree(models.clap(), "clap")
    config, words = hf.ClapConfig.from_pretrained(folder), models.tokenizer(models.bert())
    config.text_config.vocab_size = len(words)
    hf.ClapModel(config).save_pretrained(folder)
    words.save_pretrained(folder)
    Path("sounds").mkdir()
    soundfile.write("sounds/a.wav", np.sin(np.arange(8000.0)), 16000)
    settings = {"audio.model": folder, "device": "cpu"}
    found = reelcache.predict("zero-shot", "sounds", classes="dog,ball", settings=settings)
    assert list(found["stages"]) == ["audio"]
    assert sum(found["predictions"][0]["probabilities"]) == pytest.approx(1, abs=1e-5)


def test_what_zero_shot_cannot_do_is_refused(tiny):
    Path("q.csv").write_text("video,question,a0,a1\nnew/a.mkv,who,x,y")
    for run, source, classes, settings, message in [
        ("zero-shot", "new", (), {}, "--classes dog,cat"),
        ("zero-shot", "new", "a,a", {}, "two or more"),
        ("zero-shot", "q.csv", "a,b", {}, "no use"),
        ("zero-shot", "new", "a,b", {"appearance.model": models.vit()}, "also reads text"),
        ("zero-shot", "new", "a,b", {"appearance.modle": "x"}, "Did you mean 'model'"),
        ("zero-shot", "new", ["a", "b" * 99], {}, "too long"),
        ("./zero-shot", "new", "a,b", {}, "A run knows its classes"),
    ]:
        with pytest.raises(UsageError, match=message):
            reelcache.predict(run, source, "said.csv", classes=classes, settings=tiny | settings)
    assert not Path("said.csv").exists()
    for options, message in [
        ({"question": "who"}, "two --choice"),
        ({"vlm": models.llava()}, "--question"),
        ({"vlm": models.llava(), "question": "what is <i>"}, "marks a picture"),
        ({"vlm": models.blip(), "question": "who"}, "no chat template"),
    ]:
        with pytest.raises(UsageError, match=message):
            reelcache.ask("zero-shot", "new/a.mkv", **options)


@pytest.mark.parametrize("device", DEVICES)
def test_a_vision_language_model_answers_by_its_letters_or_in_words(tiny, device):
    settings = {"vlm.stills": 1, "vlm.longest_side": 32, "vlm.most_tokens": 3}
    settings |= {"precision": "float32", "device": device}
    options = {"question": "who", "vlm": models.llava(), "settings": settings}
    asked = reelcache.ask("zero-shot", "new/a.mkv", choices=["x", "y"], **options)
    processor = hf.AutoProcessor.from_pretrained(models.llava())
    model = hf.AutoModelForImageTextToText.from_pretrained(models.llava()).requires_grad_(False)

    def inputs(text):
        return processor(images=STILLS["a.mkv"], text=f"<i>{text}", return_tensors="pt")

    logits = model(**inputs("who\nA. x\nB. y\nAnswer with the letter.: Answer:")).logits[0, -1]
    letters = [processor.tokenizer.encode(letter)[-1] for letter in "AB"]
    assert asked["probabilities"] == pytest.approx(logits[letters].softmax(0).tolist(), abs=1e-3)
    written = model.generate(**inputs("who:"), max_new_tokens=3, do_sample=False)[0, -3:]
    words = processor.decode(written, skip_special_tokens=True).split()
    assert reelcache.ask("zero-shot", "new/a.mkv", **options)["answer"].split() == words
