"""The inner layers of encoders, each beside its library's own hidden states."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from reelcache.extract.extractors.probes import noise
from reelcache.extract.registry import with_old_defaults
from reelcache.extract.stages import resolve_stages
from reelcache.features.common.errors import UsageError
from tests.extract import models
from tests.extract.seeded import assert_close, chirp, item_of, row_of, run, seeded, write_media
from tests.extract.test_sound_features import plain

SAMPLES, FRAMES = chirp(0, 1.0), noise(4, 32, 32, 3)


@pytest.fixture(scope="module")
def item(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "clip.mkv", FRAMES, SAMPLES))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "sound.wav", sound=SAMPLES))


@pytest.mark.parametrize("name", ["wav2vec2", "whisper"])
def test_a_speech_encoder_stores_each_layer_s_mean_and_deviation(sound, name):
    folder = getattr(models, name)()
    model, inputs = plain(folder, (SAMPLES / 32768).astype(np.float32))
    encoder = model.get_encoder() if name == "whisper" else model
    states = encoder(**inputs, output_hidden_states=True).hidden_states
    row, timed = row_of("audio", sound, model=folder), row_of("audio", sound, model=folder, fps=2)
    assert len(states) > 1 and len(row) == 3 + len(states) - 1
    for number in range(1, len(states)):
        steps_TD = states[number][0, :50]
        expected = torch.cat([steps_TD.mean(0), steps_TD.std(0, correction=0)])
        assert_close(row[f"layer{number}"], expected)
        assert timed[f"layer{number}"].shape == (2, len(expected))


def test_a_stage_recorded_without_layers_keeps_its_identity():
    def identity(spec):
        return resolve_stages({"audio": spec})["audio"].identity["settings"]

    spec, old = {"model": models.wav2vec2()}, {"most_windows": 32, "token_seconds": 1.0}
    assert identity(spec) == old | {"layers": [1, 2]}
    assert identity(with_old_defaults("audio", spec, spec)) == old
    assert identity(with_old_defaults("audio", spec | {"layers": "1"}, spec))["layers"] == [1]
    assert identity({"model": models.ast()}) == old


def test_an_image_encoder_of_transformers(item):
    folder = models.vit()
    pixels = hf.AutoImageProcessor.from_pretrained(folder)(
        Image.fromarray(FRAMES[2]), return_tensors="pt"
    )
    states = hf.AutoModel.from_pretrained(folder)(**pixels, output_hidden_states=True).hidden_states
    expected = states[1][0].mean(0).detach()
    assert_close(row_of("image", item, model=folder, layers="1")["layer1"], expected, 0.02)
    row = row_of("appearance", item, model=folder, clips=1, frames=1, layers=[1])
    assert_close(row["layer1"], expected[None, None], 0.02)


def test_an_image_encoder_of_timm(item):
    model = seeded(timm.create_model("test_resnet")).eval().requires_grad_(False)
    images = (torch.tensor(FRAMES[2:3]).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    expected = model.forward_intermediates(images)[1][1].mean((2, 3))[0]
    row = row_of("image", item, model=models.timm_folder(), size=32, layers=2)
    assert_close(row["layer2"], expected, 0.02)


def test_layers_on_a_gpu(item, gpu):
    specs = {
        "audio": {"model": models.whisper(), "pad": False},
        "appearance": {"model": models.clip(), "clips": 2, "frames": 1, "layers": [1]},
    }
    fast, exact = run(specs, [item], device=gpu), run(specs, [item], precision="float32")
    for name in specs:
        assert_close(fast[item.id, name]["layer1"], exact[item.id, name]["layer1"], 0.05)


@pytest.mark.parametrize(("name", "refusal"), [("wav2vec2", "2 layers"), ("clap", "own vector")])
def test_a_layer_that_is_not_there_is_refused(sound, name, refusal):
    with pytest.raises(UsageError, match=refusal):
        row_of("audio", sound, model=getattr(models, name)(), layers="1,3")
