"""Seeded checkpoints, laid out as their makers publish them. Each is written once, on first use."""

import json
import tempfile
from functools import cache
from pathlib import Path

import timm
import torch
import torchvision
import transformers as hf
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from reelcache.extract.extractors.audio.esresnext_network import EsResNeXt
from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
from reelcache.extract.extractors.motion.tdn_network import TdnTrunk
from tests.extract.seeded import calmed, made_up, seeded, uniform

WORDS = "why did the dog boy run to get ball which is heavy no do n't [ sep ]".split()  # noqa: SIM905
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
SQUARE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_FOLDER = tempfile.TemporaryDirectory()


def _path(name):
    return str(Path(_FOLDER.name) / name)


def _saved(name, model, *companions):
    for part in (seeded(model), *companions):
        part.save_pretrained(_path(name))
    return _path(name)


def _checkpoint(name, content):
    torch.save(content, _path(name))
    return _path(name)


def _with_head(trunk, prefix, head):
    shapes = {prefix + key: tensor.shape for key, tensor in trunk.state_dict().items()}
    return made_up(shapes | head)


@cache
def resnet18():
    return _checkpoint("resnet18.pth", seeded(torchvision.models.resnet18()).state_dict())


@cache
def timm_folder(architecture="test_resnet"):
    model, folder = seeded(timm.create_model(architecture)), Path(_path(architecture))
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    trained = {key: model.pretrained_cfg[key] for key in ("input_size", "mean", "std")}
    config = {"architecture": architecture, "pretrained_cfg": trained}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@cache
def resnext3d():
    with torch.device("meta"):
        trunk = resnext3d_101()
    state = _with_head(
        trunk, "module.", {"module.fc.weight": (400, 2048), "module.fc.bias": (400,)}
    )
    return _checkpoint("resnext-101-kinetics.pth", {"arch": "resnext-101", "state_dict": state})


@cache
def tdn():
    with torch.device("meta"):
        trunk = TdnTrunk(8)
    unused = {
        "module.new_fc.weight": (174, 2048),
        "module.base_model.conv1_temp.weight": (64, 3, 7, 7),
        "module.base_model.conv1_temp.bias": (64,),
    }
    state = _with_head(trunk, "module.base_model.", unused)
    return _checkpoint("best8.pth.tar", {"epoch": 60, "state_dict": state})


@cache
def audioclip():
    clips = "visual.conv1.weight transformer.resblocks.0.ln_1.bias token_embedding.weight"
    clips += " positional_embedding ln_final.bias text_projection logit_scale logit_scale_ai"
    unused = {"audio.fbsp.bias": (0,), "audio.window": (1654,)} | dict.fromkeys(clips.split(), (1,))
    state = _with_head(EsResNeXt(), "audio.", unused)
    state["audio.fbsp.fb"] += 1  # the filters lie near those of a Fourier transform
    state["audio.fbsp.fc"] += torch.arange(1025)
    return _checkpoint("AudioCLIP-Partial-Training.pt", state)


@cache
def torchvision_video(name="mc3_18"):
    return _checkpoint(f"{name}.pth", seeded(torchvision.models.get_model(name)).state_dict())


@cache
def mask_rcnn():
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None)
    return _checkpoint("maskrcnn.pth", calmed(seeded(model).state_dict()))


@cache
def vit(model_class=hf.ViTModel):
    config = hf.ViTConfig(image_size=32, patch_size=8, **SMALL)
    return _saved(model_class.__name__, model_class(config), hf.ViTImageProcessor(size=32))


def _resnet_config(**more):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, **more)


@cache
def transformers_resnet():
    model = hf.ResNetForImageClassification(_resnet_config())
    return _saved("resnet", model, hf.ConvNextImageProcessor(size={"shortest_edge": 64}))


@cache
def detector(family="detr"):
    layers = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "num_queries": 6}
    layers |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "id2label": dict(enumerate("abc"))}
    if family == "detr":
        config = hf.DetrConfig(backbone_config=_resnet_config(out_indices=[4]), **layers)
        processor = hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 106})
    else:
        backbone = hf.RTDetrResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, out_indices=[2, 3, 4]
        )
        widths = {"encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3}
        config = hf.RTDetrConfig(
            backbone_config=backbone, encoder_hidden_dim=32, **widths, **layers
        )
        processor = hf.RTDetrImageProcessor(size={"height": 64, "width": 64})
    return _saved(family, hf.AutoModelForObjectDetection.from_config(config), processor)


@cache
def video_transformer(family="videomae"):
    shape = {"image_size": 32, "num_frames": 4, "patch_size": 16, **SMALL}
    if family == "vjepa2":
        small = {"pred_hidden_size": 16, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
        config = hf.VJEPA2Config(crop_size=32, frames_per_clip=4, **small, **shape)
        return _saved(family, hf.VJEPA2Model(config), hf.VJEPA2VideoProcessor(**SQUARE))
    model = hf.AutoModelForVideoClassification.from_config(hf.AutoConfig.for_model(family, **shape))
    processor = hf.VivitImageProcessor if family == "vivit" else hf.VideoMAEImageProcessor
    return _saved(family, model, processor(**SQUARE))


@cache
def xclip():
    text = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2, **SMALL}
    vision = {"image_size": 32, "patch_size": 8, "num_frames": 4, **SMALL}
    vision |= {"mit_hidden_size": 24, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    config = hf.XCLIPConfig(text_config=text, vision_config=vision, projection_dim=24)
    return _saved("xclip", hf.XCLIPModel(config), hf.VideoMAEImageProcessor(**SQUARE))


@cache
def bert():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
    tokenizer = hf.BertTokenizer(vocab={word: token for token, word in enumerate(words)})
    config = hf.BertConfig(vocab_size=len(words), max_position_embeddings=24, **SMALL)
    return _saved("bert", hf.BertForMaskedLM(config), tokenizer)


@cache
def deberta_v3():
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *(f"▁{word}" for word in WORDS)]
    tokenizer = hf.DebertaV2Tokenizer(vocab=[(piece, -1.0) for piece in pieces], unk_id=3)
    v3 = {"relative_attention": True, "position_buckets": 8, "share_att_key": True}
    v3 |= {"pos_att_type": ["p2c", "c2p"], "position_biased_input": False, "type_vocab_size": 0}
    config = hf.DebertaV2Config(vocab_size=len(pieces), norm_rel_ebd="layer_norm", **v3, **SMALL)
    return _saved("deberta", hf.DebertaV2ForMaskedLM(config), tokenizer)


@cache
def deberta_v1():
    """Its attention raises in half precision."""
    words = tokenizer(bert())
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "type_vocab_size": 2}
    config = hf.DebertaConfig(vocab_size=len(words), **relative, **SMALL)
    return _saved("deberta-v1", hf.DebertaModel(config), words)


@cache
def gpt2():
    """Its tokens are bytes, and a few pairs of them."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġt", "o")]
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = hf.GPT2Tokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=merges)
    config = hf.GPT2Config(vocab_size=len(pieces), n_embd=32, n_layer=2, n_head=2, n_positions=64)
    return _saved("gpt2", hf.GPT2LMHeadModel(config), tokenizer)


@cache
def clip():
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = hf.CLIPTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[])
    text = {"vocab_size": len(pieces), "bos_token_id": 52, "eos_token_id": 53, **SMALL}
    vision = {"image_size": 32, "patch_size": 8, **SMALL}
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=24)
    return _saved("clip", hf.CLIPModel(config), tokenizer, hf.CLIPImageProcessor(**SQUARE))


@cache
def siglip():
    """Laid out as SigLIP2 is, with a tokenizer that keeps capitals."""
    words = tokenizer(gpt2(), pad_token="<|endoftext|>")
    text = {"vocab_size": len(words), "max_position_embeddings": 16, **SMALL}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision = {"image_size": 32, "patch_size": 8, **SMALL}
    model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=vision))
    processor = hf.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2)
    return _saved("siglip", model, words, processor)


@cache
def llava():
    words = hf.AutoTokenizer.from_pretrained(gpt2(), extra_special_tokens={"image_token": "<i>"})
    words.pad_token = words.eos_token
    text = hf.LlamaConfig(vocab_size=len(words), num_key_value_heads=2, **SMALL)
    vision = hf.CLIPVisionConfig(image_size=32, patch_size=16, **SMALL)
    config = hf.LlavaConfig(
        text_config=text, vision_config=vision, image_token_id=words.image_token_id
    )
    template = "{% for part in messages[0].content %}{{ part.text or '<i>' }}{% endfor %}:"
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    pictures = hf.CLIPImageProcessor(**SQUARE)
    processor = hf.LlavaProcessor(pictures, words, 16, chat_template=template, **options)
    return _saved("llava", hf.LlavaForConditionalGeneration(config), processor)


@cache
def blip():
    """A captioner that takes no prompt."""
    words = tokenizer(bert())
    text = {"vocab_size": len(words), "bos_token_id": 2, "sep_token_id": 3, **SMALL}
    config = hf.BlipConfig(text_config=text, vision_config={"image_size": 32, **SMALL})
    processor = hf.BlipProcessor(hf.BlipImageProcessor(size=32), words)
    return _saved("blip", hf.BlipForConditionalGeneration(config), processor)


@cache
def tokenizer(folder, **options):
    return hf.AutoTokenizer.from_pretrained(folder, **options)


@cache
def ast():
    """Its window is 1.295 seconds."""
    model = hf.ASTForAudioClassification(hf.ASTConfig(max_length=128, num_mel_bins=32, **SMALL))
    return _saved("ast", model, hf.ASTFeatureExtractor(max_length=128, num_mel_bins=32))


@cache
def whisper():
    """Its window is 2 seconds."""
    small = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 100}
    small |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**small))
    return _saved("whisper", model, hf.WhisperFeatureExtractor(chunk_length=2))


@cache
def wav2vec2():
    config = hf.Wav2Vec2Config(conv_dim=[8] * 7, num_conv_pos_embedding_groups=2, **SMALL)
    return _saved("wav2vec2", hf.Wav2Vec2ForCTC(config), hf.Wav2Vec2FeatureExtractor())


@cache
def clap():
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4}
    audio |= {"num_attention_heads": [1, 1, 2, 2]}
    text = {"vocab_size": 8, **SMALL}
    config = hf.ClapConfig(text_config=text, audio_config=audio, projection_dim=24)
    return _saved("clap", hf.ClapModel(config), hf.ClapFeatureExtractor(truncation="rand_trunc"))


@cache
def glove():
    lines = (" ".join([word, *(f"{x:.4f}" for x in uniform(word, 6))]) + "\n" for word in WORDS)
    Path(_path("glove.txt")).write_text("".join(lines))
    return _path("glove.txt")
