"""A tiny seeded model of any family of transformers or timm, and what its library makes of it."""

import json
import re

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

from tests.extract.seeded import seeded

_LAYERS = "num_hidden_layers num_layers encoder_layers decoder_layers n_layer n_layers"
_HEADS = "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads"
_WIDE = (
    "intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff moe_intermediate_size d_inner"
)
_TINY = {
    **dict.fromkeys(_LAYERS.split(), 2),
    **dict.fromkeys(_HEADS.split(), 2),
    **dict.fromkeys(_WIDE.split(), 48),
    "hidden_size": 32,
    "head_dim": 16,
    "d_head": 16,
    "vocab_size": 400,
    "entity_vocab_size": 8,
    "width_coefficient": 0.25,
    "depth_coefficient": 0.1,
}
_PROCESSED_AS = {
    "dinov2_with_registers": "dinov2",
    "dinov3_convnext": "dinov3_vit",
    "hgnet_v2": "mobilenet_v2",
}
_MAX_WEIGHTS = 60_000_000


class NoTinyModel(Exception):
    """The library cannot build or run the shrunken config by itself."""


def tiny_config(family, **more):
    return _shrunk(hf.AutoConfig.for_model(family), more)


def _shrunk(config, more):
    values = config.to_dict()
    named = {config.attribute_map.get(key, key): value for key, value in _TINY.items()}
    changes = {key: value for key, value in named.items() if type(values.get(key)) in (int, float)}
    if "depths" in values:  # a pyramid, whose widths depend on each other
        changes = {"depths": [1] * len(values["depths"])}
    if "width_coefficient" in changes:
        changes["hidden_dim"] = 320
    if values.get("layer_types") and values.get("num_hidden_layers"):
        changes["layer_types"] = values["layer_types"][:2]
    if "vocab_size" in changes:
        changes |= {
            k: 1
            for k, v in values.items()
            if k.endswith("token_id") and type(v) is int and v >= 400
        }
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            changes[name] = _shrunk(getattr(config, name), {}).to_dict()
    derived = ("out_features", "out_indices", "stage_names", "model_type", "transformers_version")
    return type(config)(**{k: v for k, v in values.items() if k not in derived} | changes | more)


def tiny_model(config, mapping=hf.MODEL_MAPPING):
    classes = mapping[type(config)]
    model_class = classes[0] if isinstance(classes, tuple) else classes
    with torch.device("meta"):
        if sum(weight.numel() for weight in model_class(config).parameters()) > _MAX_WEIGHTS:
            raise NoTinyModel("too large")
    return seeded(model_class(config).float())


def picture_families():
    names = {
        *auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *("aimv2", "clip_vision_model", "groupvit", "owlvit", "owlv2", "smolvlm", "xclip"),
    }
    return sorted(n for n in names & auto.MODEL_MAPPING_NAMES.keys() if "timm" not in n)


def text_families():
    names = {
        *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }
    return sorted(names & auto.MODEL_MAPPING_NAMES.keys() - {"canine"})  # which has no vocabulary


def sound_families():
    names = {*auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES, *auto.MODEL_FOR_CTC_MAPPING_NAMES}
    return sorted(names | {"moonshine", "speech_to_text", "speecht5"})


def picture_model(folder, family, config=None, **processing):
    """Saves it as a classifier if the family has one. Returns the model and its processor."""
    config = config or tiny_config(family)
    classifiers = hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    classifies = type(config) in classifiers and "vision_config" not in config.sub_configs
    model = tiny_model(config, classifiers if classifies else hf.MODEL_MAPPING)
    owner = hf.CONFIG_MAPPING[_PROCESSED_AS.get(family, family.removesuffix("_vision_model"))]
    backends = IMAGE_PROCESSOR_MAPPING[owner]
    processor = (backends.get("torchvision") or backends["pil"])(**processing)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def own_pixels(processor, picture, side):
    """What the processor makes of a square picture, when nothing is cropped."""
    whole = {"do_center_crop": False, "return_tensors": "pt"}
    whole |= {"crop_pct": 1.0} if getattr(processor, "crop_pct", None) else {}
    try:
        return processor(picture, size={"height": side, "width": side}, **whole).pixel_values
    except (AttributeError, ValueError):
        return processor(picture, size={"shortest_edge": side}, **whole).pixel_values


def own_vector(model, pixels):
    """A tower's embedding, the pooler's output, or else what the classifier reads."""
    if hasattr(model, "get_image_features"):
        return model.get_image_features(pixel_values=pixels).pooler_output
    pooled = without_head(model)(pixel_values=pixels).get("pooler_output")
    return classifier_input(model, pixel_values=pixels) if pooled is None else pooled.flatten(1)


def without_head(model):
    return model.base_model if "Classification" in type(model).__name__ else model


def classifier_input(model, **inputs):
    read = []
    head = getattr(model, "fc_norm", None) or model.classifier
    with head.register_forward_pre_hook(lambda _, given: read.append(given[0])):
        model(**inputs)
    return read[0]


def sound_model(folder, family):
    config = tiny_config(family)
    model = tiny_model(config)
    processor = (
        hf.SeamlessM4TFeatureExtractor()
        if family == "wav2vec2-bert"
        else FEATURE_EXTRACTOR_MAPPING[type(config)]()
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def smallest_timm_model(module):
    """By its name, since building them all takes too long."""
    sizes = (
        "test zepto atto femto pico nano xxs xs tiny _ti _t$ _t0 _s0 _m0 _b0 _d0 _n0 025 050 002"
    )
    sizes += " small _s$ _s1 18 26 50"

    def rank(name):
        found = (i for i, size in enumerate(sizes.split()) if re.search(size, name))
        return next(found, 99), len(name), name

    names = timm.list_models(module=module, pretrained=True) or timm.list_models(module=module)
    return min(names, key=rank)


def timm_model(folder, name, **options):
    """Saves it as timm's hub does, with its classifier. Returns it without."""
    torch.manual_seed(0)
    model = timm.create_model(name, **options)
    folder.mkdir(exist_ok=True)
    save_file({k: t.clone() for k, t in model.state_dict().items()}, folder / "model.safetensors")
    config = {"architecture": name.partition(".")[0], "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": options}))
    bare = timm.create_model(name, num_classes=0, **options)
    bare.load_state_dict(model.state_dict(), strict=False)
    return bare.eval().requires_grad_(False)


def resized(picture, side, kernel):
    filter = Image.Resampling[kernel.upper()]
    return torch.tensor(np.asarray(Image.fromarray(picture).resize((side, side), filter)))[None]
