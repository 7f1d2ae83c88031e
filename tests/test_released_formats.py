"""What users stored must open in every later version, so these fixtures are never regenerated.

They hold `light` features of generated videos, with two heads, a repaired part, an absent row and
a failure, and a run of each method.
"""

import hashlib
import json
import shutil

import numpy as np
import pytest

import reelcache
from reelcache.features.common.rows import Absent, Failure
from reelcache.train.runs.folder import Run
from reelcache.train.runs.inference import predict
from tests.conftest import ROOT
from tests.features.stores import fill, served


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "released")


def test_a_format_1_store_opens_whole_and_can_be_extended(released):
    store = reelcache.open(released / "store")
    expected = json.loads((released / "expected.json").read_text())
    assert store.datasets == list(expected)
    for name, contents in expected.items():
        data = store.dataset(name)
        assert data.ids == contents["ids"]
        questions = json.loads(json.dumps([q[:8] for q in data.annotations.questions.values()]))
        assert questions == contents["questions"]
        for array, digest in contents["arrays"].items():
            values = data[array].concatenated(sorted(data[array].ids))
            assert hashlib.sha256(values.tobytes()).hexdigest().startswith(digest), array
    gaps = store.dataset("My clips")["audio"].gaps(["mute.mp4", "empty.mp4"])
    assert [type(gap) for gap in gaps.values()] == [Absent, Failure]

    fill(store.location, ["0.mp4"], name="My clips")
    assert served(store.location, ["0.mp4"], name="My clips")
    assert reelcache.verify(store.location)["ok"]


@pytest.mark.parametrize("name", ["mcr", "cfpacr"])
def test_a_format_1_run_gives_its_old_scores_and_a_report(released, name):
    run, store = Run.open(released / "runs" / name), released / "store"
    assert reelcache.evaluate(run.folder, store=store)["accuracy"] == run.result["accuracy"]
    data, scored = run.open_dataset(store), run.scored()
    rows = {
        stage: {id: data.rows(stage).read(key) for id, key in data.keys(stage).items()}
        for stage in run.scoring_stages
    }
    for question, scores in zip(scored.questions, scored.scores, strict=True):
        found = predict(run, question, rows)["scores"]
        np.testing.assert_allclose(found, scores[: len(found)], atol=1e-4)
    assert reelcache.report(run.folder, store=store)["pages"]
