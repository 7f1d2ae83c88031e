"""Extraction the plain way: each library's own float32 forward pass, one network after another."""

import av
import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.transforms.functional import normalize

from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
from reelcache.extract.media.sampling import Clips


def read_frames(path, sampling, size=None):
    """(N, 3, H, W) from 0 to 255. Only the wanted frames are converted and resized."""
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        stream.thread_type = "AUTO"
        indices, frames = sampling(stream.frames).ravel().tolist(), {}
        for index, frame in zip(range(max(indices) + 1), file.decode(stream), strict=False):
            if index in indices:
                image = frame.to_image()
                frames[index] = image.resize((size, size), Image.BICUBIC) if size else image
    return torch.from_numpy(np.stack([frames[i] for i in indices])).permute(0, 3, 1, 2).contiguous()


def loaded(network, path, device):
    network.load_state_dict(torch.load(path))
    return network.eval().to(device)


def resnet(name, path, device):
    network = loaded(torchvision.models.get_model(name), path, device)
    return torch.nn.Sequential(*list(network.children())[:-2])


@torch.inference_mode()
def appearance_maps(network, video, clips, device):
    """(C, 16, D, 7, 7)"""
    frames = read_frames(video, Clips(clips), 224).to(device)
    frames = normalize(frames / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    batches = frames.split(8 if device == "cpu" else 128)
    return torch.cat([network(batch) for batch in batches]).unflatten(0, (clips, 16))


def resnext(path, device):
    network, state = resnext3d_101(), torch.load(path)["state_dict"]
    network.load_state_dict({key: state[f"module.{key}"] for key in network.state_dict()})
    return network.eval().to(device)


@torch.inference_mode()
def motion_maps(network, video, clips, device):
    """(C, D, 4, 4)"""
    frames = read_frames(video, Clips(clips), 112).to(device)
    frames = frames - torch.tensor([114.7748, 107.7354, 99.4750], device=device).view(3, 1, 1)
    batches = frames.unflatten(0, (clips, 16)).transpose(1, 2).split(2 if device == "cpu" else 8)
    return torch.cat([network(batch) for batch in batches]).mean(2)


def mask_rcnn(path, min_score, device):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    return loaded(detection.MaskRCNN(backbone, 91, box_score_thresh=min_score), path, device)


@torch.inference_mode()
def detections(network, video, clips, device):
    """One dict for each clip, with boxes as fractions."""
    frames = read_frames(video, Clips(clips, 1)).to(device) / 255
    found = [d for batch in frames.split(1 if device == "cpu" else 8) for d in network(list(batch))]
    sides = torch.tensor(frames.shape[:1:-1] * 2, device=device)
    return [each | {"boxes": each["boxes"] / sides} for each in found]


def objects(maps, found):
    """{(category, clip): the mean of its boxes' features}"""
    boxes = [each["boxes"] * maps.shape[-1] for each in found]
    aligned = torchvision.ops.roi_align(maps, boxes, 7, sampling_ratio=2, aligned=True)
    by_clip = aligned.mean((2, 3)).split([len(each) for each in boxes])
    return {
        (label, clip): by_clip[clip][each["labels"] == label].mean(0).cpu()
        for clip, each in enumerate(found)
        for label in each["labels"].unique().tolist()
    }


@torch.inference_mode()
def bert_states(folder, texts, device):
    """(N, 37, D), padded as in NExT-QA's published files, and each row's length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).to(device)
    size, states, lengths = 32 if device == "cpu" else 512, [], []
    for start in range(0, len(texts), size):
        pairs = [(text.question, text.candidate) for text in texts[start : start + size]]
        inputs = tokenizer(
            pairs, padding="max_length", max_length=37, truncation=True, return_tensors="pt"
        )
        lengths += inputs["attention_mask"].sum(1).tolist()
        states.append(model(**inputs.to(device)).last_hidden_state.cpu())
    return torch.cat(states), lengths


@torch.inference_mode()
def whisper_means(folder, sounds, device):
    import soundfile

    processor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    encoder = transformers.AutoModel.from_pretrained(folder).encoder.to(device)
    size, means = 2 if device == "cpu" else 32, []
    for start in range(0, len(sounds), size):
        waves = [soundfile.read(path, dtype="float32")[0] for path in sounds[start : start + size]]
        inputs = processor(waves, sampling_rate=16_000, return_tensors="pt")["input_features"]
        steps = encoder(inputs.to(device)).last_hidden_state.cpu()
        means += [each[: len(wave) // 320].mean(0) for each, wave in zip(steps, waves, strict=True)]
    return torch.stack(means)
