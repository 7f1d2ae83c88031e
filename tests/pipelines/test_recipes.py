import re
from pathlib import Path

import pytest

from reelcache.features.common.errors import Error, UsageError
from reelcache.pipelines.recipes import load_recipe

MANUAL = (Path(__file__).parents[2] / "docs/how-to/choose-encoders.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "task", "stages", "expected"),
    [
        ("light", "choices", None, "appearance motion detections objects text"),
        ("light", "pairs", None, "appearance motion text image audio"),
        ("light", "media", None, "appearance motion detections objects image audio"),
        ("light", "open", None, "appearance motion detections objects text"),
        ("light", "classification", None, "appearance motion detections objects image audio"),
        ("light", "choices", ["parses", "audio"], "audio parses"),
        ("mcr", "media", ["objects"], "appearance motion detections objects"),
        ("hcrn", "choices", None, "appearance motion text"),
        (
            "pacs",
            "pairs",
            None,
            "image motion audio text clip_image clip_text clip_frames audioclip",
        ),
        ("pacs", "pairs", ["clap"], "clap"),
    ],
)
def test_which_stages_run(recipe, task, stages, expected):
    assert list(load_recipe(recipe, task, stages)) == expected.split()


def test_a_bare_key_reaches_every_stage_that_has_it_unless_one_is_named():
    specs = load_recipe("mcr", "choices", None, {"motion.frames": 8, "frames": 4})
    frames = {name: spec["frames"] for name, spec in specs.items() if "frames" in spec}
    assert frames == {"appearance": 4, "motion": 8}


def test_a_threshold_does_not_outlive_its_detector():
    assert load_recipe("light", "media")["detections"]["min_score"] == 0.95
    other = load_recipe("light", "media", None, {"detections.model": "owner/other"})
    assert "min_score" not in other["detections"]


def test_a_bare_rate_reaches_every_stage_that_has_one():
    specs = load_recipe("light", "media", None, {"fps": "2"})
    rated = {name for name, spec in specs.items() if spec.get("fps")}
    assert rated == specs.keys() - {"objects", "image"} and len(rated) == 4


def test_a_stage_that_does_not_run_cannot_refuse_a_setting():
    settings = {"frames": 1, "audio.most_windows": 0, "image.extractor": "none.py:Own"}
    assert load_recipe("light", "media", ["appearance"], settings)["appearance"]["frames"] == 1
    with pytest.raises(Error, match="motion setting frames=1"):
        load_recipe("light", "media", ["objects"], settings)


def test_a_nested_path_is_relative_to_the_recipe(tmp_path):
    own = "import reelcache\nclass Own(reelcache.Extractor):\n  more: dict\n  def extract(*_): ..."
    (tmp_path / "own.py").write_text(own)
    stage = "{extractor: 'own.py:Own', more: {model: .x, files: [own.py, no.py, .]}}"
    (tmp_path / "own.yaml").write_text(f"stages: {{own: {stage}}}")
    more = load_recipe(tmp_path / "own.yaml", "media")["own"]["more"]
    assert more == {"model": ".x", "files": [str(tmp_path / "own.py"), "no.py", "."]}


def test_the_manuals_recipe(tmp_path):
    (tmp_path / "own.yaml").write_text(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[0])
    specs = load_recipe(tmp_path / "own.yaml", "choices")
    assert list(specs) == ["appearance", "motion", "detections", "text"]
    assert specs["motion"]["weights"] == str(tmp_path / "checkpoints" / "resnext-101-kinetics.pth")
    assert "dino" in load_recipe(tmp_path / "own.yaml", "media")
    other = load_recipe(tmp_path / "own.yaml", "choices", ["text"], {"text.model": "owner/bert"})
    assert other == {"text": {"extractor": "text", "model": "owner/bert"}}  # without GloVe's file


@pytest.mark.parametrize(
    ("recipe", "stages", "settings", "message"),
    [
        ("ligth", None, {}, "Did you mean 'light'"),
        ("none.yaml", None, {}, "Cannot read .*none.yaml"),
        ("light", ["apperance"], {}, "Did you mean 'appearance'"),
        ("light", ["text"], {}, "reads questions"),
        ("light", None, {"apperance.clips": 4}, "Did you mean 'appearance'"),
        ("light", None, {"appearance.clip": 4}, "Did you mean 'clips'"),
        ("light", ["audio"], {"appearance.clip": 4}, "Did you mean 'clips'"),
        ("light", None, {"clip": 4}, "Did you mean 'clips'"),
        ("light", None, {"appearance.clips": "0"}, "clips='0'"),
        ("light", None, {"decoder": "opencv"}, "'pyav' or 'decord'"),
        ("light", None, {"motion.extractor": "diferences"}, "Did you mean 'differences'"),
        ("light", None, {"motion.extractor": "none.py:Own"}, "cannot import .*none.py"),
    ],
)
def test_mistakes_in_the_call(recipe, stages, settings, message):
    with pytest.raises(Error, match=message):
        load_recipe(recipe, "media", stages, settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: own.yaml", "extends itself"),
        ("stage: {}", "Did you mean 'stages'"),
        ("stages: [appearance]", "dictionary"),
        ("stages:\n  appearance:\n  model: x", "dictionary"),
        ("stages:\n  appearance: {}", "model"),
        ("stages:\n  audio: {model: log-mel, tasks: [sound]}", "no task 'sound'.*choices"),
        ("extends: light\nstages:\n  motion: null\n", "objects reads motion"),
    ],
)
def test_mistakes_in_a_file(tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(Error, match=message):
        load_recipe(tmp_path / "own.yaml", "media")


def test_a_stage_that_the_recipe_lacks_is_traced_to_one_that_has_it():
    with pytest.raises(UsageError, match=r"give --recipe pacs\.$"):
        load_recipe("light", "media", ["audioclip"])
