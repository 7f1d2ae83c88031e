"""The scripts that a good engineer would write instead, which save one file for each video.

decord reads each video once, in DataLoader workers. Frames are resized on the device. Batch norms
are folded, maps are channels-last, there is no mask head, and a GPU runs in half precision.
"""

import os

import numpy as np
import torch
import torchvision
import transformers
from torch.fx.experimental.optimization import fuse
from torchvision.transforms.v2 import functional

from reelcache.extract.extractors.motion.resnext3d_network import resnext3d_101
from reelcache.extract.media.sampling import Clips


class Videos(torch.utils.data.Dataset):
    def __init__(self, paths, clips):
        self.paths, self.clips = paths, clips

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import decord

        video = decord.VideoReader(str(self.paths[index]), num_threads=1)
        return torch.from_numpy(video.get_batch(Clips(self.clips)(len(video)).ravel()).asnumpy())


def decoded(paths, clips, device):
    """Each path with its (N, 3, H, W) frames."""
    workers = min(len(os.sched_getaffinity(0)), len(paths))
    options = {"num_workers": workers, "pin_memory": device != "cpu"}
    loader = torch.utils.data.DataLoader(Videos(paths, clips), None, **options)
    for path, frames in zip(paths, loader, strict=True):
        yield path, frames.to(device, non_blocking=True).permute(0, 3, 1, 2)


def half_precision(device):
    return torch.autocast(torch.device(device).type, torch.float16, enabled=device != "cpu")


def resized(frames, side):
    return functional.resize(frames, [side, side], functional.InterpolationMode.BICUBIC).float()


def loaded(network, path):
    network.load_state_dict(torch.load(path))
    return network.eval().requires_grad_(False)


def resnet(name, path, device):
    layers = list(loaded(torchvision.models.get_model(name), path).children())
    return fuse(torch.nn.Sequential(*layers[:-2]).eval()).to(
        device, memory_format=torch.channels_last
    )


def appearance_maps(network, frames, device):
    """(C, 16, D, 7, 7)"""
    images = functional.normalize(
        resized(frames, 224) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    batches = images.contiguous(memory_format=torch.channels_last).split(
        8 if device == "cpu" else 128
    )
    with half_precision(device):
        return torch.cat([network(batch) for batch in batches]).float().unflatten(0, (-1, 16))


@torch.no_grad()
def appearance(name, weights, paths, clips, device):
    network = resnet(name, weights, device)
    for path, frames in decoded(paths, clips, device):
        save(path, appearance=appearance_maps(network, frames, device).mean((3, 4)))


@torch.no_grad()
def mcr(weights, min_score, paths, clips, device):
    images = resnet("resnet101", weights["appearance.weights"], device)
    layout = torch.channels_last_3d if device == "cpu" else torch.contiguous_format
    motions = fuse(loaded(resnext3d_101(), weights["motion.weights"])).to(
        device, memory_format=layout
    )
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        norm_layer=lambda n: torch.nn.BatchNorm2d(n, eps=1e-12),
    )
    detector = loaded(
        detection.FasterRCNN(backbone, 91, box_score_thresh=min_score),
        weights["detections.weights"],
    )
    detector.backbone.body = fuse(detector.backbone.body)
    detector.to(device, memory_format=torch.channels_last)
    mean = torch.tensor([114.7748, 107.7354, 99.4750], device=device).view(3, 1, 1)
    for path, frames in decoded(paths, clips, device):
        still = appearance_maps(images, frames, device)
        stacks = (resized(frames, 112) - mean).unflatten(0, (-1, 16)).transpose(1, 2)
        batches = stacks.contiguous(memory_format=layout).split(2 if device == "cpu" else 8)
        moving = torch.cat([motions(batch) for batch in batches]).mean(2)
        with half_precision(device):
            centres = (frames[8::16] / 255).split(1 if device == "cpu" else 8)
            found = [each for batch in centres for each in detector(list(batch))]
        sides = torch.tensor(frames.shape[:1:-1] * 2, device=device)
        boxes = [each["boxes"].float() / sides for each in found]
        save(
            path,
            appearance=still.mean((3, 4)),
            motion=moving.mean((2, 3)),
            objects=aligned(still[:, 8], boxes),
            objects_motion=aligned(moving, boxes),
            clips=torch.cat([torch.full((len(each),), clip) for clip, each in enumerate(boxes)]),
            **{name: torch.cat([each[name] for each in found]) for name in ("scores", "labels")},
        )


def aligned(maps, boxes):
    on_map = [each * maps.shape[-1] for each in boxes]
    return torchvision.ops.roi_align(maps, on_map, 7, sampling_ratio=2, aligned=True).mean((2, 3))


def save(video, **tensors):
    np.savez(
        video.parent.parent / video.stem, **{n: t.half().cpu().numpy() for n, t in tensors.items()}
    )


def saved(video):
    return np.load(video.parent.parent / f"{video.stem}.npz")


@torch.no_grad()
def bert(folder, texts, out, device):
    """Batches sorted by length, saved end to end in float16. Returns where each text's rows lie."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float16).to(device)
    encoded = tokenizer([(text.question, text.candidate) for text in texts])
    order = np.argsort([len(ids) for ids in encoded["input_ids"]], kind="stable")
    size, ranges, end = 1024, {}, 0
    with out.open("wb") as file:
        for start in range(0, len(texts), size):
            chosen = order[start : start + size]
            batch = tokenizer.pad(
                {k: [v[i] for i in chosen] for k, v in encoded.items()}, return_tensors="np"
            )
            inputs = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}
            states = model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
            file.write(states.half().cpu().numpy())
            for index in chosen:
                ranges[texts[index].id] = slice(end, end := end + len(encoded["input_ids"][index]))
    return ranges
