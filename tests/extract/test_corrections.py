"""Stages that version 0.1 got wrong have new fingerprints, and the others have its own."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import transformers as hf

import reelcache
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Annotations, Media
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.store import DatasetWriter, Store
from reelcache.features.store.copying import copy
from reelcache.features.store.legacy.models import check_models, is_correction
from reelcache.pipelines.extraction.plan import stage_records
from reelcache.pipelines.recipes import load_recipe
from tests.extract import models

TEXT = {"vocab_size": 9}
# Of each model's config and processor, what decides whether its rows were right.
MODELS = {
    "timm/resnet18.a1_in1k": {
        "architecture": "resnet18",
        "pretrained_cfg": {"interpolation": "bicubic"},
    },
    "timm/resnet101.tv_in1k": {
        "architecture": "resnet101",
        "pretrained_cfg": {"tag": "tv_in1k", "interpolation": "bilinear"},
    },
    "facebook/detr-resnet-50": {"model_type": "detr", "resample": 2},
    "facebook/dinov2-small": {"model_type": "dinov2", "resample": 3},
    "sentence-transformers/all-MiniLM-L6-v2": {"model_type": "bert", **TEXT},
    "google-bert/bert-base-uncased": {"model_type": "bert", **TEXT},
    "openai/whisper-tiny": {"model_type": "whisper"},
    "google/vit-base-patch16-224-in21k": {"model_type": "vit"},
    "MIT/ast-finetuned-audioset-10-10-0.4593": {"model_type": "audio-spectrogram-transformer"},
    "microsoft/deberta-v3-large": {"model_type": "deberta-v2", **TEXT},
    "openai/clip-vit-base-patch16": {"model_type": "clip", "text_config": {}, "resample": 3},
    "laion/clap-htsat-unfused": {"model_type": "clap", "audio_config": {"enable_fusion": False}},
}
# Written by version 0.1, from these files.
RELEASED = {
    "light appearance": "aa926aa272a1d9bc00ee59149a61398a",
    "light motion": "11ba878cb3a4a5acb2adf104eba91320",
    "light detections": "e86ad4f4d8b34d2c15f455198a64a244",
    "light objects": "6a5ec969dca99b78502ec906f13e2e1f",
    "light text": "ed4d025943a40034e82ca005593be508",
    "light image": "dc525e163fd9c74274525e5dffa49df0",
    "light audio": "218d73c455bbc2f16348db31b8a03fa4",
    "mcr appearance": "150259dbe3d756aed228274004e5a040",
    "mcr motion": "bcf308c06b4e62c8599e1689f5aea354",
    "mcr detections": "53e797dbb60149cc3709999ce0c7c4e1",
    "mcr objects": "46787fc9bd0454d52fa87aca1b61b5c8",
    "mcr text": "ed4d025943a40034e82ca005593be508",
    "hcrn appearance": "98d25f21d2eb977a58e1d472130df701",
    "hcrn motion": "4e76404c86a9b4d7d9f042f2d6e356b9",
    "hcrn text": "ed4d025943a40034e82ca005593be508",
    "pacs image": "1764cf12dd1b7c98a6492515f646c94c",
    "pacs motion": "46b4234ca21c47c2d39babfe0ef565de",
    "pacs audio": "4186418d402db94899f75dfa22f2c670",
    "pacs text": "c6ff1ca215d1f5eddb24f0ed994857fb",
    "pacs clip_image": "3c47f737ae0bfe0232a73b2fe3475fe6",
    "pacs clip_text": "05ebe1c7971360946a9b4770ec4310fa",
    "pacs clip_frames": "6906ffb4d53c9a958c6e546e915727e9",
    "pacs clap": "d37dd6c98bdced04f6b3ca86b4a965b5",
}
LIGHT = {
    "appearance": "fbb10f64a4a3097e9296086c3ca8f951",
    "motion": "385ca15db6f68c0aa556f86067522d56",
    "detections": "e086b44dd693593d1d4466a04435dfb0",
    "objects": "10e699b4cd956e3e93b4605f9ab48cdc",
    "text": "d740f1f928aa41ac42a54aad50e71c67",
    "image": "412b763f916f00c972d0543576e32503",
    "audio": "2359c5798faab06c4517194a697301bb",
}


def write_model(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_text(json.dumps(config))
    return str(folder)


def stages_of(recipe, folder, models=MODELS):
    specs = load_recipe(recipe, "choices") | load_recipe(recipe, "pairs")
    if specs.pop("audioclip", None):  # the released recipe ran CLAP
        specs |= load_recipe(recipe, "pairs", ["clap"])
    (folder / "checkpoint").write_text("weights")
    for spec in specs.values():
        if (model := spec.get("model")) in models:
            spec["weights"] = write_model(folder / model, models[model])
        elif model:
            spec["weights"] = str(folder / "checkpoint")
    if recipe == "light":
        specs["detections"] |= {"size": 400, "min_score": 0.5}
    return resolve_stages(specs)


def as_released(stages):
    """The records as 0.1 wrote them: without the mark, and without their modalities."""
    records = {}
    for name, record in stage_records(stages).items():
        inputs = {stage: records[stage].fingerprint for stage in record.inputs}
        identity = {key: value for key, value in record.identity.items() if key != "corrected"}
        identity["inputs"] = list(inputs.values())
        records[name] = replace(
            record,
            fingerprint=digest_json(identity),
            identity=identity,
            inputs=inputs,
            modalities=[],
        )
    return records


def corrected(stages):
    old, new = as_released(stages), stage_records(stages)
    return {name for name in stages if is_correction(old[name], new[name])}


def test_the_released_recipes_keep_their_fingerprints(tmp_path):
    recipes = ("light", "mcr", "hcrn", "pacs")
    stages = {f"{r} {n}": s for r in recipes for n, s in stages_of(r, tmp_path).items()}
    found = {name: stage.fingerprint for name, stage in stages.items()}
    # ViT's processor resizes bilinearly.
    first = as_released({"image": stages["pacs image"]})["image"].fingerprint
    assert found.pop("pacs image") != first == RELEASED["pacs image"]
    assert found == {name: old for name, old in RELEASED.items() if name != "pacs image"}


@pytest.mark.hub
def test_lights_real_models_keep_their_fingerprints():
    specs = load_recipe("light", "choices") | load_recipe("light", "pairs")
    specs["detections"] |= {"size": 400, "min_score": 0.5}
    specs["audio"] |= {"layers": []}
    assert {name: stage.fingerprint for name, stage in resolve_stages(specs).items()} == LIGHT


def test_what_is_made_from_wrong_rows_is_corrected_and_refused_too(tmp_path):
    siglip2 = MODELS | {"timm/resnet101.tv_in1k": {"model_type": "siglip", "resample": 2}}
    stages = stages_of("mcr", tmp_path, siglip2)
    assert corrected(stages) == {"appearance", "objects"}
    assert as_released(stages)["objects"].fingerprint == "1a0b6795b189fe9a4191a95d601553f3"
    assert check_models("d", stage_records(stages), stages) == []
    assert check_models("d", as_released(stages), ["motion", "text"]) == []
    with pytest.raises(UsageError, match=r"appearance of d .*another filter.*extract` again"):
        check_models("d", as_released(stages), ["objects"])


@pytest.mark.parametrize(
    ("extractor", "config", "is_wrong"),
    [
        ("appearance", {"model_type": "siglip", "resample": 3}, False),
        ("appearance", {"model_type": "resnet"}, False),
        ("appearance", {"model_type": "vit", "resample": 3}, False),
        ("appearance", {"model_type": "vit", "resample": 3, "do_flip_channel_order": True}, True),
        ("appearance", {"model_type": "mobilevit", "resample": 3}, True),
        ("image", {"model_type": "efficientnet", "resample": 3}, True),
        ("differences", {"model_type": "ijepa", "resample": 3}, True),
        (
            "appearance",
            {"architecture": "x", "pretrained_cfg": {"interpolation": "bilinear"}},
            True,
        ),
        ("motion", {"model_type": "videomae", "resample": 2}, True),
        ("motion", {"model_type": "videomae", "resample": 3}, False),
        ("motion", {"model_type": "timesformer", "resample": 3}, True),
        ("text", {"model_type": "gpt2", **TEXT}, True),
        ("text", {"model_type": "modernbert", "classifier_pooling": "cls", **TEXT}, False),
        ("audio", {"model_type": "clap", "audio_config": {"enable_fusion": True}}, True),
    ],
)
def test_extract_and_train_agree_on_what_was_wrong(extractor, config, is_wrong, tmp_path):
    stages = resolve_stages({extractor: {"model": write_model(tmp_path, config)}})
    assert bool(corrected(stages)) == is_wrong
    if is_wrong:
        with pytest.raises(UsageError, match="mends this stage"):
            check_models("d", as_released(stages), stages)
    else:
        assert check_models("d", as_released(stages), stages) == []


def test_right_rows_with_a_guessed_pooling_stay_cached_but_are_not_trained_on(tmp_path):
    stages = resolve_stages(
        {"text": {"model": write_model(tmp_path, {"model_type": "t5", **TEXT})}}
    )
    assert not corrected(stages)
    old = replace(as_released(stages)["text"], info={"pooling": "first"})
    with pytest.raises(UsageError, match="guessed how to pool"):
        check_models("d", {"text": old}, ["text"])


def test_wrong_rows_are_not_handed_to_other_trainers(tmp_path):
    model = write_model(tmp_path, {"model_type": "ijepa", "resample": 3})
    record = as_released(resolve_stages({"appearance": {"model": model}}))["appearance"]
    annotations = Annotations("media", {"a": Media("a")})
    with DatasetWriter(Store.create(tmp_path / "store"), "d", annotations) as writer:
        writer.add_stage("appearance", record.identity)
        writer.add("appearance", "a", {"features": np.ones(2, "f2")})
    data = reelcache.open(tmp_path / "store").dataset("d")
    data.stages["appearance"].recipe.update(record.recipe)
    with pytest.raises(UsageError, match="mends this stage"):
        reelcache.torch_dataset(data)


def test_without_the_models_files_its_name_decides_or_a_caution_is_given(tmp_path):
    stages = resolve_stages(
        {"text": {"model": write_model(tmp_path / "m", {"model_type": "bert"})}}
    )
    old = as_released(stages)["text"]
    shutil.rmtree(tmp_path / "m")

    def check(model):
        return check_models("d", {"text": replace(old, recipe={"model": model})}, ["text"])

    assert check("google-bert/bert-base-uncased") == []
    assert "files are not here" in check("/home/gpt/my-model")[0]
    with pytest.raises(UsageError, match="as its makers do"):
        check("Qwen/Qwen3-Embedding-0.6B")


@pytest.mark.parametrize(
    ("is_modern", "precision", "again"),
    [(True, "bfloat16", 2), (True, "float32", 0), (False, "bfloat16", 0)],
)
def test_modernberts_rows_in_bfloat16_are_served_until_they_are_computed_once_more(
    tmp_path, is_modern, precision, again
):
    def computed():
        options = {"stages": ["text"], "settings": {"text.model": str(folder)}, "gpus": "none"}
        result = reelcache.extract_features(tmp_path / "q.csv", tmp_path / "store", **options)
        return result["stages"]["text"]["computed"]

    folder = shutil.copytree(models.bert(), tmp_path / "model")
    if is_modern:
        ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
        config = hf.ModernBertConfig(vocab_size=200, **ids, **models.SMALL)
        hf.ModernBertModel(config).save_pretrained(folder)
    (tmp_path / "q.csv").write_text("video,question,a0,a1,answer\na.mp4,why,dog,ball,0")
    as_released = {"device": "cpu", "precision": precision, "written": ""}
    with patch("reelcache.extract.engine.pipeline.Engine.provenance", return_value=as_released):
        assert computed() == 2
    assert len(reelcache.open(tmp_path / "store").dataset("q")["text"]) == 2
    assert [computed(), computed()] == [again, 0]


def test_debertas_rows_from_an_early_transformers_5_are_neither_served_nor_preferred(tmp_path):
    store, row = Store.create(tmp_path / "store"), {"features": np.ones(2, "f2")}
    deberta, bert = (stage_records(stages_of(r, tmp_path))["text"] for r in ("pacs", "mcr"))

    def write(record, version, key):
        store.add_stage("text", record)
        made_with = {"libraries": {"transformers": version}}
        writer = store.part_writer("text", record.fingerprint, lambda: made_with)
        writer.add(key, row)
        writer.flush()

    write(bert, "5.3.0", "right")
    for key in ["wrong", *"abcdefgh"]:  # parts have random names, so either may come first
        write(deberta, "5.3.0", key)
    for key, version in zip("abcdefgh", ["5.4.0", "5.30.1"] * 4, strict=True):
        write(deberta, version, key)
    copy(store.location, tmp_path / "copy")
    for each in (store, Store.open(tmp_path / "copy")):
        assert each.rows_of("text", deberta).numbers.keys() == set("abcdefgh")
        assert "right" in each.rows_of("text", bert)
