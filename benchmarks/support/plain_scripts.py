"""What a good engineer would write to search, to read a table and to run a ResNet-18 on clips.

Each runs in a process of its own, imports only what it needs, and prints its result as JSON.
"""

import csv
import json
import sys
from pathlib import Path


def search(file):
    """The scores of the ten rows most like the first, by their best moment or their mean."""
    import numpy as np

    def unit(vectors):
        return vectors / np.sqrt(np.vecdot(vectors, vectors))[..., None]

    rows_NMD, scores = np.load(file, mmap_mode="r"), []
    query_D = unit(rows_NMD[0].astype(np.float32).mean(0))
    for start in range(0, len(rows_NMD), 32):
        block_BMD = rows_NMD[start : start + 32].astype(np.float32)
        cosines_BM = block_BMD @ query_D / np.sqrt(np.vecdot(block_BMD, block_BMD))
        scores.append(np.maximum(cosines_BM.max(1), unit(block_BMD.sum(1)) @ query_D))
    return np.sort(np.concatenate(scores))[-2:-12:-1].tolist()


def table(file):
    """The number of rows, once each is an object. Nothing is checked."""
    import pandas

    return len(pandas.read_parquet(file).to_dict("records"))


def segments(weights, file):
    """The last segment's features."""
    import decord

    with Path(file).open() as lines:
        rows = list(csv.DictReader(lines))

    def load(some):
        video = decord.VideoReader(str(Path(file).with_name(some[0]["video"])), num_threads=1)
        rate = video.get_avg_fps()
        for row in some:
            yield _frames(video, round(float(row["start"]) * rate), round(float(row["end"]) * rate))

    return _features(weights, rows, load, Path(file).with_suffix(".pt"))[-1].mean(0).tolist()


def predict(weights, folder):
    """The last clip's features. Each clip's probabilities come from a linear head."""
    import decord
    import torch

    def load(some):
        for path in some:
            video = decord.VideoReader(str(path), num_threads=1)
            yield _frames(video, 0, len(video))

    paths = sorted(Path(folder).rglob("*.mp4"))
    features_NCD = _features(weights, paths, load, Path(f"{folder}.pt"))
    shares_NK = torch.nn.Linear(512, 2)(features_NCD.mean(1)).softmax(1)
    Path(f"{folder}.json").write_text(json.dumps(shares_NK.tolist()))
    return features_NCD[-1].mean(0).tolist()


def _frames(video, first, stop):
    return video.get_batch([first + n * (stop - first) // 5 for n in range(1, 5)]).asnumpy()


def _features(weights, items, load, out):
    """(N, 4, 512). A worker decodes while the network runs, with its batch norms folded."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse
    from torchvision.transforms.v2 import functional

    class Clips(torch.utils.data.IterableDataset):
        def __iter__(self):
            return load(items)

    torch.set_grad_enabled(False)
    network = torchvision.models.resnet18().eval()
    network.load_state_dict(torch.load(weights))
    network.fc = torch.nn.Identity()
    network = fuse(network).to(memory_format=torch.channels_last)
    features, bicubic = [], functional.InterpolationMode.BICUBIC
    for clips in torch.utils.data.DataLoader(Clips(), batch_size=8, num_workers=1):
        images = functional.resize(clips.flatten(0, 1).permute(0, 3, 1, 2), [112, 112], bicubic)
        images = functional.normalize(images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        features.append(network(images).unflatten(0, (-1, 4)))
    torch.save(features_NCD := torch.cat(features), out)
    return features_NCD


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
