"""Generated multiple-choice data: batches, and a store in which a video's colour is the answer."""

import re
import zlib

import numpy as np

from benchmarks.support.videoqa_batches import Generated, network_for
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.rows import Absent
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model

BACKBONES = ["hga", "b2a", "hcrn", "hme", "blind"]
COLOURS = ["red", "green", "blue", "pink", "grey", "gold", "teal", "navy", "lime", "plum"]
LABELS = ["cup", "ball", "chair"]
STAGES = ("appearance", "motion", "objects", "text")
SMALL = {"width": 16, "word_width": 12, "block_chunks": 2, "block_width": 8, "block_rank": 3}
QUICK = {**SMALL, "probe": False, "epochs": 2, "batch_size": 8, "lr": 5e-3, "holdout": 0}
QUICK |= {"device": "cpu"}
TINY = Generated(6, 4, 6, 5, 12, 10, 8, objects=4, parses=True, question_words=5, answer_words=3)


def tiny_network(model, batch, kind="nextqa", **settings):
    network = network_for(model, batch, kind, {**SMALL, "dropout_scale": 0, **settings})
    if model.endswith("hme"):  # as initialised, its memories are too faint to show a mistake
        for parameter in network.backbone.parameters():
            parameter.data *= 2
    return network


def choice_annotations(train=17, val=6, counts=(2, 10, 3, 5), question="what colour is it"):
    """Video n shows colour n % 2. The questions take their numbers of choices from `counts`."""
    questions = {}
    for number in range(train + val):
        count, id = counts[number % len(counts)], f"v{number}"
        colours = np.random.default_rng(number).permutation(count).tolist()
        choices = tuple(("very " if c == 2 else "") + COLOURS[c] for c in colours)
        split = "train" if number < train else "val"
        questions[id] = Question(id, split, question, (id,), choices, colours.index(number % 2))
    return Annotations("choices", {id: Media(id) for id in questions}, questions)


def _vector(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape).astype(np.float16)


def media_rows(id, clips=3, frames=2):
    """Every fourth video has no detections, and every third no tags."""
    number = int(id[1:])
    colour = COLOURS[number % 2]
    mask = np.zeros((4, clips), bool)
    mask[: number % 4] = True
    mask[1, 1:] = False
    return {
        "appearance": {"features": _vector(colour, 12) + _vector(id, clips, frames, 12) / 4},
        "motion": {"features": _vector(colour, 10) + _vector(id, clips, 10) / 4},
        "objects": {
            "features": (_vector(colour, 12) + _vector(id, 4, clips, 12) / 4) * mask[..., None],
            "motion": (_vector(colour, 10) + _vector(id, 4, clips, 10) / 4) * mask[..., None],
            "boxes": np.float32([0.1, 0.2, 0.6, 0.9]) * mask[..., None],
            "categories": np.where(mask.any(1), np.arange(4), -1),
            "mask": mask,
        },
        "tags": {"features": _vector(id, 2, 6), "names": tag_names("cup_1", "person_1")}
        if number % 3
        else Absent("it has no tags"),
    }


def tag_names(*names):
    return np.array([list(name.encode().ljust(32, b"\0")) for name in names], np.uint8)


def text_rows(text):
    words = list(re.finditer(r"\S+", text.joined))
    offsets = np.int32([word.span() for word in words])
    asked = len(text.question.split())
    return {
        "text": {
            "features": np.stack([_vector(word[0], 8) for word in words]),
            "offsets": offsets,
            "spans": np.int32([[0, asked], [asked, len(words)]]),
        },
        "parses": {"edges": np.hstack([offsets, np.roll(offsets, 1, 0)])},
    }


def write_choices(location, annotations=None, stages=STAGES, edit=None, **sizes):
    """`edit(stage, row)` may return another row."""
    annotations = annotations or choice_annotations()
    rows = {id: media_rows(id, **sizes) for id in annotations.media}
    texts = {text.id: text_rows(text) for text in annotations.texts()}
    with DatasetWriter(Store.create(location), "choices", annotations) as writer:
        for stage in stages:
            reads = "text" if stage in ("text", "parses") else "media"
            writer.add_stage(stage, {"generated": stage}, reads, {"labels": LABELS})
            for id, found in (texts if reads == "text" else rows).items():
                writer.add(stage, id, edit(stage, found[stage]) if edit else found[stage])
    return location


def train(store, out, model="hga", **settings):
    return train_model(model, store, "choices", out, settings={**QUICK, **settings}, report=False)
