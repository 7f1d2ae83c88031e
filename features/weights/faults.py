"""Which rows version 0.1 computed wrongly. Only their stages have got another fingerprint.

These lists are closed. A family that is not on them is run in its library's way, and checked.
"""

from reelcache.features.common.errors import UsageError
from reelcache.features.weights import conventions
from reelcache.features.weights.conventions import ReadJson

_BICUBIC, _BILINEAR = 3, 2
# The families that it pooled rightly, by the filter of a processor whose file names none.
_PICTURE_FAMILIES = {
    _BICUBIC: """
        aimv2 aimv2_vision_model altclip beit bit blip chinese_clip clip clip_vision_model convnext
        convnextv2 deit dinov2 dinov2_with_registers dpt focalnet groupvit hiera levit metaclip_2
        mlcd mlcd_vision_model owlvit pixio pvt pvt_v2 regnet resnet siglip siglip_vision_model
    """,
    _BILINEAR: """
        clipseg dinat dinov3_convnext dinov3_vit hgnet_v2 mobilenet_v1 mobilenet_v2 segformer swin
        swinv2 tipsv2 tipsv2_vision_model videomae vit vit_msn vjepa2 yolos
    """,
}
_MASKED_SOUND_FAMILIES = ("wav2vec2-bert",)
_WITHOUT_POOLER = ("BeitForMaskedImageModeling", "DPTFor")
_IGNORED_STEPS = ("do_flip_channel_order", "include_top", "rescale_offset")
_OF_PICTURES = ("appearance", "differences", "image", "transformers_motion")
AFFECTED = (*_OF_PICTURES, "text", "audio")


def fault(extractor: str, read: ReadJson) -> str | None:
    """What was wrong with the rows that `extractor` made with this model, if anything was."""
    config = read("config.json") if extractor in AFFECTED else {}
    family = config.get("model_type")
    if extractor in _OF_PICTURES and "architecture" in config:
        is_bicubic = conventions.timm_kernel(config) == "bicubic"
        return None if is_bicubic else "resized pictures with another filter than the model's own"
    if family is None:
        return None
    if extractor == "text":
        is_right = conventions.takes_pairs(config) or not {"vocab_size", "text_config"} & {*config}
        return None if is_right else "gave the model question and candidate without a space"
    if extractor == "audio":
        fuses = family == "clap" and config.get("audio_config", {}).get("enable_fusion")
        is_wrong = fuses or family in _MASKED_SOUND_FAMILIES
        return "left out one of the model's inputs" if is_wrong else None
    try:
        processor = (
            read("video_preprocessor_config.json")
            or read("processor_config.json").get("image_processor")
            or read("preprocessor_config.json")
        )
    except UsageError:
        return None  # with a malformed file, it made no rows
    default = next((f for f, names in _PICTURE_FAMILIES.items() if family in names.split()), None)
    lacks_pooler = any(
        name.startswith(_WITHOUT_POOLER) for name in config.get("architectures") or ()
    )
    if default is None or lacks_pooler or any(map(processor.get, _IGNORED_STEPS)):
        return "did not prepare or pool pictures as the model's makers do"
    is_bicubic = processor.get("resample", default) == _BICUBIC
    return None if is_bicubic else "resized pictures with another filter than the model's own"
