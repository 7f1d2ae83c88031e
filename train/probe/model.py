"""The probe as a model: which stages it reads, how it pools them, and how it is fitted."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from reelcache.features.annotations import Kind
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.train.data.batches import mean_vector
from reelcache.train.data.splits import Splits
from reelcache.train.interface import Input, Shapes, Stages
from reelcache.train.model import Model, TrainingData
from reelcache.train.probe.network import TEXT, ProbeNetwork
from reelcache.train.runs.checkpoints import save_epoch
from reelcache.train.runs.folder import Epoch, Run
from reelcache.train.settings import TrainSettings, Words

PROBE = "probe"
_ROLES = ("appearance", "motion", "image", "audio")
_NOT_VECTORS = ("objects", "tags")  # these have rows that only pad
_MOST_ANSWERS = 1000  # of an open question's; rarer ones are too rare to learn


class ProbeSettings(TrainSettings):
    """It takes the loop's settings, so that a sweep can set them for every row, and needs none."""

    stages: Words | None = None  # of video or sound; by default `_ROLES`, or else all there are


class Probe(Model):
    settings: ProbeSettings
    settings_type: ClassVar[type[ProbeSettings]] = ProbeSettings

    def __init__(self, values: Mapping[str, Any], kind: Kind) -> None:
        fixed = {"epochs": 1, "holdout": 0, "device": "cpu"}
        self.settings = self.settings_type.parse({**values, **fixed}, "probe")
        self._task = task = task_of(kind)
        self.target, self.has_text = str(task.target), task.has_text

    def inputs(self, stages: Stages) -> dict[str, Input]:
        if not self.suffice(inputs := self.pooled(stages)):
            raise UsageError(
                "probe needs a stage of video or sound features, and this dataset has none. "
                "Add one with `reelcache extract`, or name it with --set stages=NAME."
            )
        return inputs

    def pooled(self, stages: Stages) -> dict[str, Input]:
        own = [
            name
            for name, record in stages.items()
            if record.per == "media" and f"{name}.features" in stages and name not in _NOT_VECTORS
        ]
        names = self.settings.stages
        if names is None:
            names = tuple(name for name in _ROLES if name in own) or tuple(own)
        either = "audio" in names and len(names) > 1  # a file may lack picture or sound, not both
        inputs = {name: Input((name,), convert=mean_vector, may_be_absent=either) for name in names}
        if self.target == "choice":
            arrays = (TEXT, f"{TEXT}.spans") if f"{TEXT}.spans" in stages else (TEXT,)
            return inputs | {TEXT: Input(arrays, "text", _question_and_candidate)}
        if self.has_text and TEXT in stages:
            inputs[TEXT] = Input((TEXT,), "text", mean_vector)
        return inputs

    def suffice(self, inputs: Mapping[str, Input]) -> bool:
        """Whether anything tells the candidates apart."""
        needed = {"choice": {TEXT}, "video": inputs.keys() - {TEXT}}.get(self.target, inputs)
        return not inputs.keys().isdisjoint(needed)

    def build(self, shapes: Shapes, stages: Stages) -> ProbeNetwork:
        classes = shapes.get("classes", (0,))[0]
        fitted = min(classes, _MOST_ANSWERS) if self.has_text else classes
        return ProbeNetwork(shapes, self._task, self.target, fitted)

    def adapt_splits(self, splits: Splits) -> Splits:
        selected_on = f"cross-validation by video within {splits.trained_on}"
        return replace(splits, select=[], selected_on=selected_on)

    def fit(self, rows: TrainingData, seed: int, run: Run | None = None) -> ProbeNetwork:
        """It takes no steps, and the whole fit counts as one epoch."""
        started, network = time.perf_counter(), self.build(rows.shapes, rows.plan.shown)
        found = network.solve(rows.loaded[0], rows.data.split_groups)
        if run:
            if found.accuracy is None:
                notify("Too few videos for cross-validation, so the penalty is the default one.")
            epoch = Epoch(
                epoch=1,
                lr=0,
                loss=found.loss,
                losses={"answer": found.loss},
                accuracy=found.accuracy,
                seconds=time.perf_counter() - started,
                data_wait_seconds=rows.train.wait_seconds,
            )
            save_epoch(run, network, None, [epoch])
        return network


def _question_and_candidate(_: object, row: Array, spans_22: Array | None = None) -> Array:
    """(2, D): the mean token of each. Without their spans, the whole text stands for both."""
    spans = [(0, 0)] * 2 if spans_22 is None or row.ndim == 1 else spans_22.tolist()
    parts = (row[start:end] if end > start else row for start, end in spans)
    return np.array([mean_vector(_, part) for part in parts], row.dtype)
