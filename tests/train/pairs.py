"""A small generated dataset in PACS's shape. Each object's features show its material."""

import zlib
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.cli.commands import app
from reelcache.pipelines.training import train_model
from reelcache.train.data.batches import Batches
from reelcache.train.data.plan import InputPlan
from reelcache.train.registry import create_model
from reelcache.train.runs.folder import Run

MATERIALS = ("glass", "metal", "wood")
QUICK = {"epochs": 2, "width": 16, "lr": 0.01, "holdout": 0.1, "probe": False, "device": "cpu"}


def pair_annotations(kind="pacs", sizes=(40, 12, 6)):
    """Objects in rings, so that all of a split's pairs are connected. Test QA rows lack labels."""
    media, questions = {}, {}
    for split, size in zip(("train", "val", "test"), sizes, strict=True):
        ids = [f"object{len(media) + number:04d}" for number in range(size)]
        media |= {id: Media(id, id, labels=(MATERIALS[n % 3],)) for n, id in enumerate(ids)}
        for pair in zip(ids, ids[1:] + ids[:1], strict=True):
            materials = [media[id].labels[0] for id in pair]
            for answer, material in enumerate(materials if len(set(materials)) > 1 else ()):
                for type in ("qa", "material") if kind == "pacs" else ("",):
                    id = f"{'_'.join(pair)}/{type}{answer}"
                    text = f"Which item is probably made of {material}?"
                    label = None if (split, type) == ("test", "qa") else answer
                    questions[id] = Question(id, split, text, pair, (), label, type)
    return Annotations(kind, media, questions)


def _showing(material, name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.1, shape)
    return (noise + np.eye(shape[-1])[MATERIALS.index(material)]).astype(np.float16)


def object_row(stage, media):
    material, name = media.labels[0], f"{stage} {media.id}"
    row = {"features": _showing(material, name, (3, 5) if stage == "motion" else (6,))}
    if stage == "audio":
        row["windows"] = _showing(material, name, (1 + int(media.id[-1]) % 3, 6))
    return row


def text_row(question):
    material = question.text.split()[-1].rstrip("?")
    return {"features": _showing(material, question.text, (len(material), 4))}


def write_pairs(
    location, annotations=None, stages=("image", "motion", "audio", "text"), gaps=None, info=None
):
    """`gaps` maps (stage, id) to Absent, to the reason of a failure, or to another row."""
    annotations = annotations or pair_annotations()
    with DatasetWriter(Store.create(location), "pairs", annotations, replace=True) as writer:
        for stage in stages:
            reads = "text" if stage.endswith("text") else "media"
            writer.add_stage(stage, {"generated": stage}, reads, (info or {}).get(stage))
            items = annotations.questions if reads == "text" else annotations.media
            for id, item in items.items():
                row = text_row(item) if reads == "text" else object_row(stage, item)
                row = (gaps or {}).get((stage, id), row)
                if isinstance(row, str):
                    writer.fail(stage, id, row)
                else:
                    writer.add(stage, id, row)
    return location


def train(store, out, model="late-fusion", seeds=1, **settings):
    settings = {**QUICK, **settings}
    return train_model(model, store, "pairs", out, settings=settings, seeds=seeds, report=False)


def built(store, name, values, as_batches=False):
    """A fresh network, nine of its questions, and a function that makes a batch of any."""
    data = Store.open(store).dataset("pairs")
    model = create_model(name, {"width": 16, **values}, "pacs")
    read = InputPlan.of(model, data)
    questions = model.questions(data.annotations)[:9]

    def batches(rows):
        return Batches(rows, read.inputs, data, read.index, torch.device("cpu"))

    if as_batches:
        return batches(questions)
    torch.manual_seed(0)
    network = model.build(batches(questions).shapes, read.shown)
    network.prepare(batches(questions).in_order(4))
    return network, questions, lambda rows: next(batches(rows).load([np.arange(len(rows))], True))


def outcome(folder):
    run = Run.open(folder)
    weights = {name: array.tolist() for name, array in load_file(run.weights_path).items()}
    curves = [(epoch["lr"], epoch["losses"], epoch["accuracy"]) for epoch in run.history]
    return weights, curves, run.result, run.scored().scores.tolist()


@contextmanager
def stopped_after(writes):
    """Ctrl-C comes once a run has written so many files."""
    allowed, write = iter(range(writes)), Run.write_bytes

    def write_or_stop(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with patch.object(Run, "write_bytes", write_or_stop), pytest.raises(KeyboardInterrupt):
        yield


def in_process(*arguments, status=0):
    """What `reelcache ...` prints."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout
