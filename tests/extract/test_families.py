"""Every family of timm and transformers is run as its library runs it, or is refused.

For each, the sweep also repeats what version 0.1 did, to see that `faults.fault` is right.
"""

import contextlib
import json

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.networks import build_image_network
from reelcache.extract.extractors.probes import differ, noise
from reelcache.extract.media.requests import Sound
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.conventions import takes_pairs
from tests.extract import families, models
from tests.extract.seeded import assert_close, chirp

pytestmark = pytest.mark.long
CPU = torch.device("cpu")
PICTURE = noise(300, 300, 3)


@contextlib.contextmanager
def by_the_library_alone():
    try:
        yield
    except Exception as error:
        pytest.skip(f"the library makes no tiny model of it: {error!r:.150}")


# By the words of each refusal. Any other refusal fails, as does accepting one of these.
REFUSED = {
    "does not run on": "blip-2 hgnet_v2 layoutlm",
    "cannot reproduce": "cohere2_vision depth_pro imagegpt llama4 owlv2",
    "does not give one vector": "conditional_detr cvt data2vec-vision deformable_detr detr "
    "poolformer swiftformer table-transformer textnet",
    "patches or tiles": "donut-swin glpn mllama siglip2 smolvlm swin2sr timesformer videomae vivit",
    "hides random patches": "vit_mae",
    "frames of one video": "xclip",
    "looks at its neighbours": "flaubert xlm",
    "nothing says which vector": "markuplm minimax mra ultravbert",
}


@contextlib.contextmanager
def or_refused(family):
    cause = next((cause for cause, names in REFUSED.items() if family in names.split()), None)
    with pytest.raises(UsageError, match=cause) if cause else contextlib.nullcontext():
        yield
    if cause:
        pytest.xfail(f"refused: {cause}")


def stage_of(extractor, folder):
    return resolve_stages({extractor: {"model": str(folder)}})[extractor]


def loaded(stage):
    extractor = stage.extractor()
    return extractor, extractor.load(stage.weights, Runtime(stage.name, CPU))


def assert_same_picture(network, pixels, vector):
    encoder, side, kernel = network
    ours = families.resized(PICTURE, side, kernel)
    levels = (encoder.normalize(ours).permute(0, 3, 1, 2) - pixels).abs().mean() / pixels.std()
    assert levels < 0.03
    assert_close(encoder.trunk(pixels)[0].flatten(1).detach(), vector, 1e-4)


@pytest.mark.parametrize("module", timm.list_modules())
def test_timm(module, tmp_path):
    with by_the_library_alone():
        name = families.smallest_timm_model(module)
        with torch.device("meta"):
            outline = timm.create_model(name)
        size = sum(weight.numel() for weight in outline.parameters())
        assert size < 100_000_000 and outline.pretrained_cfg["input_size"][1] < 1000, "too large"
        model = families.timm_model(tmp_path, name)
        whole = timm.data.resolve_data_config(model=model) | {"crop_pct": 1.0}
        pixels = timm.data.create_transform(**whole)(Image.fromarray(PICTURE))[None]
        vector = model(pixels)
    network = build_image_network(stage_of("image", tmp_path).weights, CPU)
    assert_same_picture(network, pixels, vector)
    maps = network.encoder(families.resized(PICTURE, *network[1:]))["maps"]
    assert maps.ndim == 4 and maps.shape[2] == maps.shape[3] < maps.shape[1]


@pytest.mark.parametrize("family", families.picture_families())
def test_transformers_pictures(family, tmp_path):
    with by_the_library_alone():
        model, processor = families.picture_model(tmp_path, family)
    with or_refused(family):
        stage = stage_of("image", tmp_path)
        network = build_image_network(stage.weights, CPU)
    pixels = families.own_pixels(processor, PICTURE, network.size)
    vector = families.own_vector(model, pixels)
    assert_same_picture(network, pixels, vector)

    was_right = False
    with contextlib.suppress(Exception):
        base = families.without_head(model)
        outputs = getattr(base, "vision_model", base)(pixel_values=pixels)
        maps, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
        if pooled is None:
            pooled = maps[:, 0] if maps.ndim == 3 else maps.mean((2, 3))
        pooled = getattr(base, "visual_projection", torch.nn.Identity())(pooled).flatten(1)
        colours = torch.tensor([255.0, 100, 0])
        plain = colours * (processor.rescale_factor if processor.do_rescale else 1)
        if processor.do_normalize:
            plain = (plain - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
        was_right = not differ(pooled, vector) and not differ(
            network.encoder.normalize(colours), plain
        )
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text())
    del settings["resample"]  # as in older files, such as those of Google's ViT
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert ("corrected" in stage_of("image", tmp_path).identity) == ("corrected" in stage.identity)
    assert ("corrected" not in stage.identity) == (was_right and network.kernel == "bicubic")


@pytest.mark.parametrize("family", families.text_families())
def test_transformers_texts(family, tmp_path):
    text = Text("0", "why did the dog run", "to get the ball")
    with by_the_library_alone():
        model = families.tiny_model(families.tiny_config(family))
        as_pairs = takes_pairs(model.config.to_dict())
        tokenizer = hf.AutoTokenizer.from_pretrained(models.bert() if as_pairs else models.gpt2())
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        model.save_pretrained(tmp_path)
        tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
        inputs = tokenizer(*(text[1:] if as_pairs else [text.joined]), return_tensors="pt")
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        states = encoder(**inputs).last_hidden_state[0]
    with or_refused(family):
        stage = stage_of("text", tmp_path)
        extractor, network = loaded(stage)
    other = Text("1", "why did the boy run", "to get the dog")
    row, _ = extractor.extract(network, [Sample(text), Sample(other)])
    assert_close(row["features"], states, 1e-3)
    assert ("corrected" not in stage.identity) == as_pairs


@pytest.mark.parametrize("family", families.sound_families())
def test_transformers_sounds(family, tmp_path):
    samples = (chirp(0, 0.83) / 32768).astype(np.float32)
    with by_the_library_alone():
        model, processor = families.sound_model(tmp_path, family)
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt")
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        outputs = encoder(**inputs)
        first_alone = encoder(inputs[processor.model_input_names[0]]).last_hidden_state
    stage = stage_of("audio", tmp_path)
    extractor, network = loaded(stage)
    sound = Sound((samples,), np.array([[0, 0.83]]), 16_000)
    [row] = extractor.extract(network, [Sample(None, sound)])
    steps = outputs.last_hidden_state[0]
    heard = {"whisper": 42, "wav2vec2-bert": 40}.get(family, len(steps))
    is_ast = family == "audio-spectrogram-transformer"
    assert_close(row["features"], outputs.pooler_output[0] if is_ast else steps[:heard].mean(0))
    assert ("corrected" in stage.identity) == differ(first_alone, outputs.last_hidden_state)
