"""An item's fault stays with that item. Any other stops the run, once."""

import sys

import numpy as np
import pytest

import reelcache
from reelcache.extract.engine.loaded_stage import StageError
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.extractor import Extractor
from reelcache.extract.stages import Job, resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Failure
from tests.extract import models
from tests.extract.seeded import item_of, pictures, results_of, run, write_media


class Moody(Extractor):
    """Does what each question says."""

    reads = "text"

    def load(self, weights, runtime):
        return {"broken": False}

    def extract(self, model, samples):
        for sample in samples:
            word = sample.text.question
            model["broken"] |= word == "break"
            if model["broken"]:
                raise RuntimeError(f"the device is lost at {sample.text.id}")
            if word == "import":
                import a_library_that_is_missing  # noqa: F401
            if word in ("raise", "refuse"):
                raise ValueError("no face") if word == "raise" else reelcache.Error("no face")
            yield {"features": np.ones(1)}


MOODY = {"moody": {"extractor": f"{__name__}:Moody"}}


def texts(words):
    return [Text(str(number), word) for number, word in enumerate(words)]


@pytest.mark.parametrize(
    "words",
    [
        ["fine"] + ["raise"] * 100 + ["fine"],
        ["raise"] * 19 + ["fine"],
        ["refuse"] * 100 + ["fine"],
    ],
    ids=["after one that worked", "a few at first", "refused in so many words"],
)
def test_many_bad_items_in_a_row_fail_alone(words):
    rows = run(MOODY, texts(words))
    assert [isinstance(row, Failure) for row in rows.values()] == [w != "fine" for w in words]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["raise"] * 5000,
            "failed alike on its first 20 items.*ValueError: no face.*reelcache.Error",
        ),
        (["fine", "import"], "cannot run.*ModuleNotFoundError"),
        (["fine"] * 1024 + ["break"] + ["fine"] * 5000, "worked before.*the device is lost"),
    ],
    ids=["every item", "a missing library", "in the middle of a run"],
)
def test_a_fault_that_is_not_the_items_stops_the_run(words, message):
    outcomes = []
    with Engine(resolve_stages(MOODY)) as engine, pytest.raises(StageError, match=message):
        outcomes.extend(engine.run(Job(text, frozenset(MOODY)) for text in texts(words)))
    assert not any(isinstance(outcome.result, Failure) for outcome in outcomes)


def test_a_stopped_run_keeps_what_it_had_finished(tmp_path):
    words = [f"fine{number}" for number in range(1024)] + ["break"] + ["a", "b", "c"]
    rows = "".join(f"0.mp4,1.mp4,{word},0,train\n" for word in words)
    (tmp_path / "q.csv").write_text(f"video,video2,question,answer,split\n{rows}")
    (tmp_path / "r.yaml").write_text(f"stages: {{moody: {{extractor: '{__file__}:Moody'}}}}")
    with pytest.raises(StageError):
        reelcache.extract_features(tmp_path / "q.csv", tmp_path / "s", recipe=tmp_path / "r.yaml")
    assert len(reelcache.open(tmp_path / "s").dataset("q")["moody"].ids) == 1024


def test_decoders_that_cannot_start_are_no_files_fault(tmp_path, monkeypatch):
    video = item_of(write_media(tmp_path / "video.mkv", pictures(0)))
    stages = resolve_stages({"appearance": {"model": models.timm_folder()}})
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with Engine(stages) as engine, pytest.raises(MediaError, match="could not start"):
        results_of(engine, [video] * 3)
