"""Encoders that are easy to run wrongly, each beside its library's own pipeline."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reelcache.extract.extractors.appearance.networks import build_image_network
from reelcache.extract.extractors.motion.networks import build_transformers_network
from reelcache.extract.extractors.probes import noise
from reelcache.extract.extractors.text.tokens import Tokenizing
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.errors import UsageError
from reelcache.features.weights.transformers_files import literal
from tests.extract import families, models
from tests.extract.seeded import assert_close, cosine, item_of, row_of, run, write_media

FRAMES = noise(4, 80, 80, 3)
TEXT = Text("0", "why did the dog run", "to get the ball")
SMALL = {"image_size": 32, "patch_size": 8}
SIZE = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 40}, "crop_size": SIZE["size"]}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "video.mkv", FRAMES))


def network_of(folder, **options):
    stage = resolve_stages({"image": {"model": str(folder)}})["image"]
    return build_image_network(stage.weights, torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("family", "config", "processing"),
    [
        ("vit", SMALL, SIZE),  # a classifier, which has no pooler and must not get a random one
        ("siglip_vision_model", SMALL, SIZE | {"resample": 2}),  # as SigLIP2
        ("ijepa", SMALL, SIZE),
        ("mobilevit", {"image_size": 32}, CROP),
        ("efficientnet", {}, SIZE | {"rescale_offset": True, "include_top": True, "resample": 0}),
    ],
)
def test_pixels_and_pooling_are_the_librarys(family, config, processing, video, tmp_path):
    config = families.tiny_config(family, **config)
    model, processor = families.picture_model(tmp_path, family, config, **processing)
    pixels = families.own_pixels(processor, FRAMES[2], 32)
    encoder, side, kernel = network_of(tmp_path)
    ours = encoder.normalize(families.resized(FRAMES[2], side, kernel)).permute(0, 3, 1, 2)
    assert (ours - pixels).abs().mean() < 0.02 * pixels.std()
    specs = {"appearance": {"clips": 1, "frames": 1}, "image": {}}
    rows = run({name: {"model": str(tmp_path)} | each for name, each in specs.items()}, [video])
    for name in specs:
        vector = rows[video.id, name]["features"].reshape(1, -1)
        assert_close(vector, families.own_vector(model, pixels), 0.06)  # another filter: 0.24


def test_ones_own_mean_keeps_the_order_of_colours(tmp_path):
    families.picture_model(tmp_path, "mobilevit", **CROP)
    normalize = network_of(tmp_path, mean=(0, 0, 0), std=(0.5, 0.5, 0.5)).encoder.normalize
    assert_close(normalize(torch.tensor([255, -51, 0])), [0, -0.4, 2])


@pytest.mark.parametrize(
    "name",
    [
        "repvit_m0_9",
        "efficientvit_m0",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("caformer_s18", "levit_128s", "shvit_s1", "iformer_t")
        ),
    ],
)
def test_timm_checkpoints_with_heads_of_several_layers(name, tmp_path):
    model = families.timm_model(tmp_path, name)
    encoder, side, _ = network_of(tmp_path)
    pixels = torch.tensor(noise(1, side, side, 3))
    expected = model(encoder.normalize(pixels).permute(0, 3, 1, 2))
    assert_close(encoder(pixels)["features"].detach(), expected, 1e-4)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("siglip2", "patches or tiles.*fixed resolution"),
        ("smolvlm", "vision-language model can write `captions`"),
        ("xclip", "depend on its neighbours"),
        ("cvt", "does not guess a pooling"),
    ],
)
def test_what_cannot_be_run_rightly_is_refused_with_the_cause(family, message, tmp_path):
    config = hf.CvtConfig(depth=[1, 2, 3]) if family == "cvt" else None
    families.picture_model(tmp_path, family, config)
    with pytest.raises(UsageError, match=message):
        network_of(tmp_path)


def test_the_check_at_load_finds_a_network_that_looks_at_its_neighbours(monkeypatch, video):
    plain = hf.ViTModel.forward

    def mixing(self, pixel_values, **options):
        return plain(self, pixel_values + 0.1 * pixel_values.mean(0), **options)

    monkeypatch.setattr(hf.ViTModel, "forward", mixing)
    with pytest.raises(UsageError, match="looks at its neighbours"):
        row_of("image", video, model=models.vit())


def test_the_check_at_load_finds_an_unknown_step_of_a_processor(monkeypatch):
    plain = hf.ViTImageProcessor.rescale_and_normalize
    monkeypatch.setattr(hf.ViTImageProcessor, "rescale_and_normalize", lambda *a: plain(*a) ** 3)
    with pytest.raises(UsageError, match="treats colours in a way"):
        network_of(models.vit())


@pytest.mark.parametrize("family", ["videomae", "timesformer", "vivit", "vjepa2"])
def test_video_models_give_what_their_classifiers_read(family, video):
    folder = models.video_transformer(family)
    row = row_of("motion", video, model=folder, clips=1, frames=4)
    auto = hf.AutoVideoProcessor if family == "vjepa2" else hf.AutoImageProcessor
    frames = [Image.fromarray(frame) for frame in FRAMES]
    inputs = auto.from_pretrained(folder)([frames], return_tensors="pt", **SIZE)
    if family == "vjepa2":  # its classifier has a pooler of its own, which is trained with it
        expected = hf.AutoModel.from_pretrained(folder).get_vision_features(**inputs).mean(1)
    else:
        model = hf.AutoModelForVideoClassification.from_pretrained(folder)
        expected = families.classifier_input(model, **inputs)
    assert_close(row["features"], expected.detach(), 0.06)


def test_xclip_gives_the_vector_that_it_compares_with_texts(video):
    folder = models.xclip()
    row = row_of("motion", video, model=folder, clips=1, frames=4)
    frames = [Image.fromarray(frame) for frame in FRAMES]
    inputs = hf.AutoImageProcessor.from_pretrained(folder)([frames], return_tensors="pt", **SIZE)
    own = hf.AutoModel.from_pretrained(folder)(torch.tensor([[0, 5, 2]]), **inputs)
    assert cosine(row["features"], own.video_embeds.detach()) > 0.9999  # reversed: 0.9991
    with pytest.raises(UsageError, match=r"takes clips of 4 frames.*motion.frames=4"):
        resolve_stages({"motion": {"model": folder}})


def test_xclip_maps_each_clip_where_its_pixels_lie():
    weights = resolve_stages({"motion": {"model": models.xclip(), "frames": 4}})["motion"].weights
    network, side, _ = build_transformers_network(weights, torch.device("cpu"), 4, None)
    clips_2FHW3 = torch.zeros(2, 4, side, side, 3, dtype=torch.uint8)
    clips_2FHW3[1, :, 8:16, 24:32] = 255
    dark_DHW, spotted_DHW = network(clips_2FHW3)["maps"]
    assert divmod(int((spotted_DHW - dark_DHW).norm(dim=0).argmax()), 4) == (1, 3)


def test_xclip_gives_on_a_gpu_what_it_gives_on_a_cpu(video, gpu):
    specs = {"motion": {"model": models.xclip(), "clips": 2, "frames": 4}}
    fast, plain = run(specs, [video], device=gpu), run(specs, [video], precision="float32")
    key = video.id, "motion"
    assert cosine(fast[key]["features"], plain[key]["features"]) > 0.999


def test_a_decoder_reads_one_sentence_and_is_pooled_at_its_end():
    row, folder = row_of("text", TEXT, model=models.gpt2()), models.gpt2()
    inputs = hf.AutoTokenizer.from_pretrained(folder)(TEXT.joined, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0].detach()
    assert_close(row["features"], states)
    read = ["".join(TEXT.joined[a:b] for a, b in row["offsets"][slice(*s)]) for s in row["spans"]]
    assert [words.replace(" ", "") for words in read] == ["whydidthedogrun", "togettheball"]
    assert resolve_stages({"text": {"model": folder}})["text"].info["pooling"] == "last"


@pytest.mark.parametrize(
    ("config", "declared", "expected"),
    [
        ({"model_type": "qwen3", "use_cache": True}, None, "last"),
        ({"model_type": "qwen3"}, {"pooling_mode_lasttoken": True, "include_prompt": True}, "last"),
        ({"model_type": "bert"}, {"pooling_mode": "mean"}, "mean"),
        ({"model_type": "bert"}, {"pooling_mode_cls_token": True, "word_dimension": 1}, "first"),
        ({"model_type": "bert"}, {"pooling_mode_max_tokens": True}, "unknown"),
        ({"model_type": "modernbert", "classifier_pooling": "mean"}, None, "mean"),
        ({"model_type": "t5", "is_encoder_decoder": True, "use_cache": True}, None, "unknown"),
        ({"model_type": "something-new"}, None, "unknown"),
    ],
)
def test_a_pooling_is_read_and_never_guessed(config, declared, expected, tmp_path):
    folder = shutil.copytree(models.bert(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    if declared:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(declared))
    stages = resolve_stages({"text": {"model": str(folder)}})
    assert stages["text"].info["pooling"] == expected
    stages = resolve_stages({"text": {"model": str(folder), "pooling": "mean"}})
    assert stages["text"].info["pooling"] == "mean"


def test_an_encoder_without_its_class_token_is_refused(tmp_path):
    folder = shutil.copytree(models.bert(), tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    with pytest.raises(UsageError, match=r"no class token.*`pooling`"):
        row_of("text", TEXT, model=str(folder))
    assert len(row_of("text", TEXT, model=str(folder), pooling="mean")["tokens"]) == 9


def test_siglips_text_tower_gets_lower_case_filled_up_to_its_length():
    folder = models.siglip()
    with pytest.raises(UsageError, match="extractor=clip_text"):
        row_of("text", TEXT, model=folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("the dog", padding="max_length", max_length=16, return_tensors="pt").input_ids
    expected = hf.AutoModel.from_pretrained(folder).get_text_features(ids).pooler_output[0].detach()
    short, long = Text("short", "The DOG"), Text("long", "dog " * 9)
    rows = run({"clip_text": {"model": folder}}, [short, long])
    assert_close(rows["short", "clip_text"]["projected"], expected)
    assert "takes 1 to 16" in rows["long", "clip_text"].reason


SENTENCES = st.lists(st.sampled_from([*models.WORDS, "", " ", "é雪", "[SEP]", "dogs"])).map(
    " ".join
)


@pytest.mark.parametrize("name", ["bert", "deberta_v3", "clip"])
@given(pairs=st.lists(st.tuples(SENTENCES, st.none() | SENTENCES), min_size=1, max_size=6))
def test_tokens_built_as_arrays_are_the_tokenizers_own(name, pairs):
    tokenizer = literal(models.tokenizer(getattr(models, name)()))
    seen = []
    for group in Tokenizing(tokenizer, as_pairs=True)([Text("", *pair) for pair in pairs]):
        for index, inputs, offsets, spans in zip(*group, strict=True):
            own, shift = tokenizer.encode(*pairs[index]), len(pairs[index][0]) + 1
            assert inputs.tolist() == [own.ids, own.type_ids]
            sentence_L = np.array([-1 if each is None else each for each in own.sequence_ids])
            shifted = np.reshape(own.offsets, (-1, 2)) + shift * (sentence_L == 1)[:, None]
            assert offsets.tolist() == (shifted * (sentence_L >= 0)[:, None]).tolist()
            for sentence, span in enumerate(spans):
                assert list(range(*span)) == np.flatnonzero(sentence_L == sentence).tolist()
            seen.append(index)
    assert sorted(seen) == list(range(len(pairs)))
