"""Generated labelled clips, and open questions on them. A clip's features show its class."""

import numpy as np

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model

CLASSES = ("<b>bark", "purr", "roar")


def labelled_clips(kind="classification", train=30, val=12):
    """Half of the clips purr. An open question asks for the class, or for its capitals."""
    questions = {}
    for number in range(train + val):
        id, label, text = f"c{number}", CLASSES[(1, 0, 1, 2)[number % 4]], ""
        if kind == "open":
            label, text = (label.upper(), "shout it") if number % 8 < 4 else (label, "say it")
        split = "train" if number < train else "val"
        questions[id] = Question(id, split, text, (id,), label=label)
    return Annotations(kind, {id: Media(id) for id in questions}, questions)


def showing(question, shape=(2, 8), noise=0.1):
    rng = np.random.default_rng([int(question.media[0][1:]), *shape])
    place = CLASSES.index(question.label.lower()) if question.label.lower() in CLASSES else 0
    return {"features": (np.eye(shape[-1])[place] + rng.normal(0, noise, shape)).astype("f2")}


def write_labelled(location, annotations=None, stages=None):
    """`stages` maps each name to a function from a question to its clip's row."""
    annotations = annotations or labelled_clips()
    with DatasetWriter(Store.create(location), "clips", annotations) as writer:
        for stage, make_row in (stages or {"appearance": showing}).items():
            writer.add_stage(stage, {"generated": stage})
            for id, question in {q.media[0]: q for q in annotations.questions.values()}.items():
                writer.add(stage, id, make_row(question))
        if texts := list(annotations.texts()):
            writer.add_stage("text", {"generated": "text"}, "text")
            for text in texts:
                tokens = np.full((2, 4), text.question == "say it", "f2")
                writer.add("text", text.id, {"features": tokens})
    return location


def train(store, out, model="probe", report=False, **settings):
    return train_model(model, store, "clips", out, settings=settings, report=report)
