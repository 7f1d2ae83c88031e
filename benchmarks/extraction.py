"""From files to features on disk, against a good engineer's script. Weights are seeded.

Both sides load their models in every run. The steady rate is that of the items which a long run
has beyond a short one. On a CPU, `benchmarks.encoders` times the single networks against OpenVINO.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
import transformers

import reelcache
from benchmarks.harness import Comparison, compare
from benchmarks.support import inputs
from benchmarks.support import plain_extraction as plain
from benchmarks.support.seeded import mcr_weights, resnet_file
from reelcache.features.datasets import read_source

_MIN_SCORE = 0.06  # seeded weights are never confident
_stores = count()


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    sizes = {frame_network: (32, 200), mcr_recipe: (32, 182), bert: (2000, 47692)}
    for row, counts in ({mcr_recipe: (4, 8)} if device == "cpu" else sizes).items():
        if quick:
            counts = (4,) if row is bert else (1,)
        with tempfile.TemporaryDirectory() as folder:
            timings = list(row(Path(folder), device, counts, 1 if quick else 8))
        yield _with_steady_rate(timings)


def _with_steady_rate(timings: list[tuple[int, Comparison]]) -> Comparison:
    (few, short), (many, long) = timings[0], timings[-1]
    if few == many:
        return long
    ours = (many - few) / (long.seconds - short.seconds)
    theirs = (many - few) / (long.baseline_seconds - short.baseline_seconds)
    return replace(long, note=f"steadily {ours:.3g} a second against {theirs:.3g}")


def _video_sets(folder, counts, device):
    """A first set is not counted, so that no timing that is used pays for the device's start."""
    warming = counts[:-1] if device != "cpu" else [1] * len(counts[:-1])
    for number, videos in enumerate([*warming, *counts]):
        (folder / str(number)).mkdir()
        yield (
            number >= len(counts) - 1,
            inputs.write_videos(folder / str(number) / "videos", videos),
        )


def frame_network(folder, device, counts, clips):
    name = "resnet101"
    weights = resnet_file(folder, name)
    settings = {"appearance.model": f"timm/{name}", "appearance.weights": weights, "clips": clips}
    for counted, videos in _video_sets(folder, counts, device):

        def agree(_, data, videos=videos):
            for video in videos:
                _assert_alike(data["appearance"][video.name], plain.saved(video)["appearance"])

        row = compare(
            f"{name}, {len(videos)} copies of a video ({inputs.KIND})",
            "a script",
            lambda videos=videos: plain.appearance(name, weights, videos, clips, device),
            extraction(videos[0].parent, device, stages=["appearance"], settings=settings),
            agree,
            repeats=1,
        )
        if counted:
            yield len(videos), row


def mcr_recipe(folder, device, counts, clips):
    weights = mcr_weights(folder)
    settings = weights | {"clips": clips, "min_score": _MIN_SCORE}
    for counted, videos in _video_sets(folder, counts, device):
        row = compare(
            f"The `mcr` recipe, {len(videos)} copies of a video ({inputs.KIND})",
            "a script",
            lambda videos=videos: plain.mcr(weights, _MIN_SCORE, videos, clips, device),
            extraction(videos[0].parent, device, recipe="mcr", settings=settings),
            lambda _, data, videos=videos: [_assert_same_mcr(data, video) for video in videos],
            repeats=1,
        )
        if counted:
            yield len(videos), row


def _assert_same_mcr(data, video):
    theirs, id = plain.saved(video), video.name
    for stage in ("appearance", "motion"):
        _assert_alike(data[stage][id], theirs[stage])
    assert abs(data["detections"][id].max() - theirs["scores"].max()) < 0.01
    # Rounding moves single boxes across thresholds, so the most frequent category is compared.
    chosen = (theirs["labels"] == data["objects.categories"][id][0]) & (theirs["clips"] == 0)
    for ours, name in (("objects", "objects"), ("objects.motion", "objects_motion")):
        _assert_alike(data[ours][id][0, 0], theirs[name][chosen].astype(np.float32).mean(0))


def bert(folder, device, counts, _):
    sources = [folder / f"{number}.csv" for number in counts]
    for source, questions in zip(sources, counts, strict=True):
        inputs.write_questions(source, questions)
    # Every word is one token, as nearly all of NExT-QA's are in BERT's own vocabulary.
    texts = {source: list(read_source(source).annotations.texts()) for source in sources}
    words = sorted({word for text in texts[sources[-1]] for word in text.joined.lower().split()})
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    torch.manual_seed(0)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "bert")
    transformers.BertModel(transformers.BertConfig()).save_pretrained(folder / "bert")

    def agree(ranges, data):
        states = np.memmap(folder / "states", np.float16, "r").reshape(-1, 768)
        for id in list(ranges)[:: max(len(ranges) // 2000, 1)]:
            _assert_alike(data["text"][id], states[ranges[id]])

    for source in sources:
        yield (
            len(texts[source]),
            compare(
                f"BERT, {len(texts[source]):,} texts ({inputs.KIND})",
                "batches sorted by length",
                lambda source=source: plain.bert(
                    folder / "bert", texts[source], folder / "states", device
                ),
                extraction(
                    source, device, stages=["text"], settings={"text.weights": folder / "bert"}
                ),
                agree,
                repeats=1,
            ),
        )


def extraction(source, device, **options):
    def extract():
        store = source.parent / f"store{next(_stores)}"
        gpus = "none" if device == "cpu" else str(torch.device(device).index or 0)
        result = reelcache.extract_features(source, store, name="x", gpus=gpus, **options)
        assert not result["failures"], result["failures"]
        return reelcache.open(store).dataset("x")

    return extract


def _assert_alike(ours, theirs):
    ours, theirs = (torch.tensor(np.asarray(x, np.float32)) for x in (ours, theirs))
    assert ours.shape == theirs.shape
    assert (least := float(torch.cosine_similarity(ours, theirs, dim=-1).min())) > 0.999, least
