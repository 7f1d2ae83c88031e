"""AudioCLIP's audio tower, against what its authors' code computes behind PACS's preparation."""

import json

import numpy as np
import pytest
import torch

import reelcache
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.audio.audioclip import AudioClip, _compare_differences
from reelcache.extract.media.requests import Sound
from reelcache.features.weights.library import Library
from reelcache.pipelines.recipes import load_recipe
from tests.extract import models
from tests.extract.seeded import chirp, cosine, item_of, row_of, uniform, write_media

RATE = 44_100
SOUNDS = {  # samples, the loudness of equal stretches, and where the second that is read begins
    "short": (700, [0.5], 0),
    "odd": (30_001, [0.5, 0.1], 0),
    "long": (132_301, [0.2, 0.5, 0.3], 1),
    "loud start": (132_300, [0.9, 0.01, 0.1], 0),
    "quiet middle": (220_500, [0.05, 0.9, 0.01, 0.9, 0.1], 4),
}
# Four sums with made-up signs of the authors' unit vector, from the weights of `models.audioclip`.
# The machine that recorded them agrees to 1e-6 throughout. Another may round differently, which
# tells more on faint samples, and most on padding, whose spectrum is nothing but rounding.
KNOWN = [
    ("long", "16-bit", 1e-5, [-0.9769171, 0.0778908, 0.2575799, 0.5916239]),
    ("loud start", "16-bit", 1e-5, [-0.771251, 0.1202457, 0.4000208, 0.5568373]),
    ("quiet middle", "16-bit", 1e-5, [-0.7432975, -0.0318865, 0.2111564, 0.6630574]),
    ("long", "unit", 1e-4, [-0.6382968, -0.0375075, 0.6143976, 1.1313213]),
    ("quiet middle", "unit", 1e-4, [-0.6263278, 0.0162236, 0.7312975, 1.1856404]),
    ("odd", "16-bit", 1e-3, [-0.6945759, 0.2590154, 0.0541194, 0.8115674]),
    ("odd", "unit", 1e-3, [-0.6807225, 0.0638257, 0.4131, 0.7463909]),
    ("short", "unit", 1e-3, [-0.4221657, -0.033072, 0.4034153, 0.8185947]),
]


@pytest.fixture(scope="module")
def plain_tower():
    extractor = AudioClip(model="audioclip", weights=models.audioclip())
    weights = extractor.locate(Library("audioclip", {}, may_download=False))
    runner = extractor.load(weights, Runtime("audioclip", torch.device("cpu")))
    runner.untried = []
    return runner


@pytest.mark.parametrize(("name", "scale", "tolerance", "expected"), KNOWN)
def test_the_authors_outputs_are_reproduced(plain_tower, name, scale, tolerance, expected):
    count, gains, start = SOUNDS[name]
    wave = uniform("input", count) * np.repeat(gains, -(-count // len(gains)))[:count]
    samples = (np.round(wave * 32767) / 32768).astype(np.float32)
    sound = Sound((samples,), np.array([[0, count / RATE]]), RATE)
    extractor = AudioClip(model="audioclip", scale=scale, excerpt=True, seconds=1)
    [row] = extractor.extract(plain_tower, [Sample(None, sound)])
    found = uniform("sketch", (4, 1024)) @ row["features"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(row["times"], [[start, min(start + 1, count / RATE)]])


def test_the_recipe_feeds_it_as_pacs_does():
    spec = load_recipe("pacs", "pairs")["audioclip"]
    extractor = AudioClip.parse({k: v for k, v in spec.items() if k != "extractor"}, "audioclip")
    assert (extractor.scale, extractor.excerpt, extractor.seconds) == ("unit", True, 5)


def test_a_fixed_rate_reads_all_of_the_sound(tmp_path):
    item = item_of(write_media(tmp_path / "sound.mkv", sound=chirp(0, 0.6)))
    row = row_of("audio", item, model="audioclip", weights=models.audioclip(), excerpt=True, fps=5)
    np.testing.assert_allclose(row["times"], [[0, 0.2], [0.2, 0.4], [0.4, 0.6]], atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(row["features"], axis=1), 1, atol=1e-2)


def test_a_speed_up_must_keep_what_sets_sounds_apart():
    plain = 100 + uniform("sounds", (8, 64))
    blurred, sharp = (plain + size * uniform("error", (8, 64)) for size in (1, 0.005))
    assert cosine(blurred, plain) > 0.9999
    for count in (8, 1):
        expected = {"features": plain[:count]}
        assert "cosine" in _compare_differences({"features": blurred[:count]}, expected)
        assert not _compare_differences({"features": sharp[:count]}, expected)


def test_a_dataset_with_clap_grows_without_audioclip_until_that_is_named(tmp_path):
    def computed(count, **options):
        for number in range(count):
            if not (path := tmp_path / "sounds" / f"{number}.mkv").exists():
                write_media(path, sound=chirp(number, 0.3))
        result = reelcache.extract_features(tmp_path / "sounds", tmp_path / "store", **options)
        return {name: stage["computed"] for name, stage in result["stages"].items()}

    (tmp_path / "sounds").mkdir()
    others = ["image", "motion", "audio", "clip_image", "clip_frames"]
    recipe = {"extends": "pacs", "stages": dict.fromkeys(others)}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    as_before = {"recipe": tmp_path / "recipe.yaml", "settings": {"clap.model": models.clap()}}
    assert computed(1, **as_before) == {"clap": 1}
    assert computed(2) == computed(3, recipe=tmp_path / "recipe.yaml") == {"clap": 1}
    recipe["stages"]["clap"] = {"model": models.clap()}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert computed(3, recipe=tmp_path / "recipe.yaml", replace=True) == {"clap": 0}
    settings = {"audioclip.weights": models.audioclip(), "audioclip.seconds": 0.1}
    assert computed(3, settings=settings) == {"clap": 0, "audioclip": 3}
    assert computed(4, recipe=tmp_path / "recipe.yaml") == {"clap": 1, "audioclip": 1}
