import json
import shutil

import numpy as np
import pytest

import reelcache
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.pipelines.demo.scenes import Scene, write_video
from reelcache.train.runs.folder import Run
from tests.pipelines.toy import write_files
from tests.train.pairs import train, write_pairs

SMALL = {"epochs": 1, "width": 16, "holdout": 0}
EXTRACTOR = """
import pathlib
import numpy as np
import reelcache

pathlib.Path(__file__).with_suffix(".ran").touch()

class Boxed(reelcache.Extractor):
    reads = "image"
    table: pathlib.Path

    def extract(self, model, samples):
        for sample in samples:
            content = sample.item.files.video.read_bytes()
            numbers = [content[0], self.table.read_bytes()[0], *(sample.box or [0] * 4)]
            yield {"features": np.float32(numbers)}
"""


def trained_scores(run, question_text):
    scored = Run.open(run).scored()
    [row] = [i for i, question in enumerate(scored.questions) if question.text == question_text]
    return scored.scores[row]


@pytest.mark.hub
def test_a_new_video_gets_the_scores_that_the_run_gave_it_from_the_store(tmp_path, cli):
    for number, thing in enumerate(["the astronaut", "the cup", "the motorcycle"]):
        write_video(Scene(thing, "the cat", "grass", "wood", number), tmp_path / f"{number}.mp4")
    (tmp_path / "questions.csv").write_text(
        "video,question,a0,a1,answer,split\n0.mp4,who moves,a person,a cup,0,train\n"
        "1.mp4,what moves,a person,a cup,1,train\n2.mp4,what is it,a bike,a red cup,0,val\n"
    )
    store, run, page = tmp_path / "store", tmp_path / "run", tmp_path / "answer.html"
    settings = {"clips": 2, "frames": 2, "detections.size": 192}
    reelcache.extract_features(tmp_path / "questions.csv", store, settings=settings)
    reelcache.train_model("mcr+hga", store, "questions", run, settings=SMALL, report=False)
    shutil.rmtree(store)
    video = (tmp_path / "2.mp4").rename(tmp_path / "new.mp4")

    asked = ["--question", "what is it", "--choice", "a bike", "--choice", "a red cup"]
    result = json.loads(cli("ask", run, video, *asked, "--out", page, "--json").stdout)
    np.testing.assert_allclose(result["scores"], trained_scores(run, "what is it"), atol=2e-3)
    assert result["answer"] == ["a bike", "a red cup"][np.argmax(result["scores"])]
    assert "cat" in {found["label"] for found in result["explanation"]["objects"]}
    assert "what is it" in page.read_text()

    with pytest.raises(UsageError, match="at least two --choice"):
        reelcache.ask(run, video, question="what is it", choices=["a bike"])
    with pytest.raises(UsageError, match="--question"):
        reelcache.ask(run, video, choices=["a bike", "a cup"])
    video.write_bytes(b"not a video")
    with pytest.raises(MediaError, match=r"new\.mp4"):
        reelcache.ask(run, video, question="what is it", choices=["a bike", "a cup"])


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """A run on boxed objects, through an extractor in a user's own file."""
    monkeypatch.chdir(write_files(tmp_path, "abcd"))
    (tmp_path / "own.py").write_text(EXTRACTOR)
    (tmp_path / "table.bin").write_bytes(b"1")
    (tmp_path / "own.yaml").write_text(
        "stages: {image: {extractor: 'own.py:Boxed', table: table.bin}}"
    )
    (tmp_path / "pairs.csv").write_text(
        "video,video2,question,answer,split,box\n"
        "a.mp4,b.mp4,harder,0,train,0 0 0.5 0.5\nb.mp4,a.mp4,softer,0,train,\n"
        "c.mp4,d.mp4,heavier,1,val,0.1 0.2 0.6 0.9\n"
    )
    reelcache.extract_features("pairs.csv", "store", recipe="own.yaml")
    settings = SMALL | {"inputs": ["image"]}
    reelcache.train_model("late-fusion", "store", "pairs", "run", settings=settings, report=False)
    return tmp_path


def test_a_pair_is_scored_with_its_boxes_and_swapping_it_swaps_the_answer(pairs):
    options = {"question": "heavier", "code": ["own.py"]}
    result = reelcache.ask("run", "c.mp4", "d.mp4", box="0.1,0.2,0.6,0.9", **options)
    np.testing.assert_allclose(result["scores"], trained_scores("run", "heavier"), atol=1e-4)
    swapped = reelcache.ask("run", "d.mp4", "c.mp4", box2=(0.1, 0.2, 0.6, 0.9), **options)
    assert swapped["scores"] == pytest.approx(result["scores"][::-1])
    assert swapped["answer"] == result["answer"]
    assert reelcache.ask("run", "c.mp4", "d.mp4", **options)["scores"] != result["scores"]
    with pytest.raises(UsageError, match="fractions"):
        reelcache.ask("run", "c.mp4", "d.mp4", box="10,20,600,400", **options)


def test_a_run_s_extractor_is_not_started_unasked(pairs, cli):
    (pairs / "own.ran").unlink()
    command = ["ask", pairs / "run", pairs / "c.mp4", pairs / "d.mp4", "--question", "heavier"]
    assert "--code" in cli(*command, status=2).stderr
    assert not (pairs / "own.ran").exists()


def test_other_weights_are_refused_and_moved_ones_can_be_named(pairs):
    shutil.copy("table.bin", "moved.bin")
    (pairs / "table.bin").write_bytes(b"2")
    with pytest.raises(UsageError, match=r"not the one that .* was extracted with"):
        reelcache.ask("run", "c.mp4", "d.mp4", code=["own.py"])
    settings = {"image.table": "moved.bin"}
    assert reelcache.ask("run", "c.mp4", "d.mp4", code=["own.py"], settings=settings)["answer"]


def test_a_run_on_imported_features_says_why_it_cannot_answer(tmp_path):
    write_pairs(tmp_path / "store")
    train(tmp_path / "store", tmp_path / "run", "late-fusion")
    videos = sorted(write_files(tmp_path / "videos", "ab").iterdir())
    with pytest.raises(UsageError, match="features were imported"):
        reelcache.ask(tmp_path / "run", *videos, question="heavier")
