"""One sweep over every built-in extractor, with the fingerprints and outputs that stores rely on.

If a recorded value must change, raise that extractor's `version`, and record both again.
"""

import json
import pickle
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from reelcache.extract.registry import BUILT_IN
from reelcache.extract.stages import resolve_stages
from tests.extract import models
from tests.extract.seeded import assert_close, assert_contract, run, sample_items, uniform

RECORDED = json.loads((Path(__file__).parent / "recorded_outputs.json").read_text())
# See test_extras.py, test_captions.py and test_transcript.py.
WITH_EXTRAS = {"detectron2_detector", "parses", "captions", "transcript"}
FEW = {"clips": 2, "frames": 4, "filter": "pillow"}


def stage(extractor, model, weights=None, **settings):
    return {extractor: {"extractor": extractor, "model": model, "weights": weights, **settings}}


def objects():
    specs = CASES["appearance"]() | CASES["differences"]() | CASES["transformers_detector"]()
    inputs = ["appearance", "differences", "detections"]
    return specs | {"objects": {"inputs": inputs, "categories": 4}}


CASES = {
    "appearance": lambda: stage("appearance", models.timm_folder(), size=64, **FEW),
    "differences": lambda: stage("differences", models.timm_folder(), size=64, **FEW),
    "resnext3d": lambda: stage("motion", "resnext3d-101", models.resnext3d(), size=32, **FEW),
    "tdn": lambda: stage("motion", "tdn-resnet101", models.tdn(), size=64, filter="pillow"),
    "torchvision_motion": lambda: stage(
        "motion", "torchvision/mc3_18", models.torchvision_video(), size=32, **FEW
    ),
    "transformers_motion": lambda: stage("motion", models.video_transformer(), **FEW),
    "torchvision_detector": lambda: stage(
        "detections",
        "torchvision/maskrcnn_resnet50_fpn",
        models.mask_rcnn(),
        clips=2,
        size=64,
        min_score=0.06,
    ),
    "transformers_detector": lambda: stage("detections", models.detector(), clips=2, min_score=0.1),
    "objects": objects,
    "image": lambda: stage("image", models.vit()),
    "audio": lambda: stage("audio", models.ast()),
    "audioclip": lambda: stage(
        "audio", "audioclip", models.audioclip(), seconds=0.1, most_windows=2
    ),
    "log_mel": lambda: stage("audio", "log-mel"),
    "text": lambda: stage("text", models.bert()),
    "clip_text": lambda: stage("clip_text", models.clip()),
    "glove": lambda: stage("text", "glove", models.glove()),
}
FULL_SIZE = {"resnext3d", "tdn", "torchvision_motion", "torchvision_detector", "audioclip"}
SOME_LONG = [pytest.param(name, marks=[pytest.mark.long] * (name in FULL_SIZE)) for name in CASES]


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return sample_items(tmp_path_factory.mktemp("media"))


def sketch(row):
    """A few sums with made-up signs, which any change to a row moves."""
    return {
        name: (uniform("sketch", (4, array.size)) @ array.astype(np.float64).ravel()).tolist()
        for name, array in row.items()
    }


def test_the_sweep_covers_every_extractor():
    targets = (target.split(":") for kind in BUILT_IN.values() for target in kind.values())
    classes = [getattr(import_module(f"reelcache.extract.extractors.{m}"), c) for m, c in targets]
    assert {each.stored_as for each in classes} == CASES.keys() | WITH_EXTRAS


@pytest.mark.parametrize("name", CASES)
def test_contract(name, items):
    specs = CASES[name]()
    stages = resolve_stages(specs)
    assert list(stages.values())[-1].identity["extractor"] == name
    assert pickle.loads(pickle.dumps(stages)) == stages
    recipes = json.loads(json.dumps({key: each.recipe for key, each in stages.items()}))
    assert resolve_stages(recipes) == stages

    found = sketch(assert_contract(specs, items))
    assert list(found) == list(RECORDED[name])
    for key, recorded in RECORDED[name].items():
        assert_close(found[key], recorded, tolerance=5e-3)


@pytest.mark.parametrize("name", SOME_LONG)
def test_a_gpu_gives_what_a_cpu_gives(name, items, gpu):
    specs = CASES[name]()
    item = items[list(resolve_stages(specs).values())[-1].per][0]
    key = item.id, list(specs)[-1]
    fast, plain = run(specs, [item], device=gpu)[key], run(specs, [item], precision="float32")[key]
    if "scores" in plain:  # rounding may move a detection across the threshold
        assert fast["scores"].max() == pytest.approx(plain["scores"].max(), abs=0.02)
    else:
        assert_close(fast["features"], plain["features"], tolerance=0.05)
