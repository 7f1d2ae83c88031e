"""Fits the probe: as a run of its own, or to set its answers beside another model's."""

import time
from collections.abc import Sequence

import torch

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.progress import notify
from reelcache.features.corrections import check_rows
from reelcache.features.store import Dataset
from reelcache.train.data.batches import Batches
from reelcache.train.data.plan import InputPlan
from reelcache.train.data.splits import Links, by_split, links_in
from reelcache.train.interface import Network
from reelcache.train.leakage import tuned_stage
from reelcache.train.loop.fitting import score
from reelcache.train.loop.machine import feature_budget, is_out_of_memory
from reelcache.train.model import Model
from reelcache.train.probe.model import PROBE, Probe
from reelcache.train.probe.network import ProbeNetwork
from reelcache.train.registry import create_model
from reelcache.train.runs.checkpoints import save_epoch
from reelcache.train.runs.folder import Epoch, Run

_CPU = torch.device("cpu")
_latest: dict[str, dict[str, int]] = {}  # so that the seeds and rows of a sweep share one fit


def fit_probe(run: Run, network: Network, rows: Batches, links: Links) -> Network:
    """The whole fit counts as one epoch."""
    assert isinstance(network, ProbeNetwork)
    started = time.perf_counter()
    found = network.solve(rows, links)
    epoch = Epoch(
        epoch=1,
        lr=0,
        loss=found.loss,
        losses={"answer": found.loss},
        accuracy=found.accuracy,
        seconds=time.perf_counter() - started,
        data_wait_seconds=rows.wait_seconds,
    )
    save_epoch(run, network, None, [epoch])
    return network


def probe_predictions(
    model: Model, data: Dataset, training: Sequence[Question], asked: Sequence[Question]
) -> dict[str, int]:
    """As `train probe` would answer, less the stages that have gaps or saw the answers."""
    if isinstance(model, Probe) or not (model.settings.probe and asked):
        return {}
    kind, questions = data.annotations.kind, [*training, *asked]
    probe = create_model(PROBE, {}, kind)
    known = type(probe.settings).model_fields.keys() - {"stages"}
    probe = create_model(PROBE, model.settings.model_dump(include=known), kind)
    assert isinstance(probe, Probe)
    try:
        reading = InputPlan.of(probe, data)
        check_rows(data.name, data.stages, reading.stages)
        inputs = {
            name: spec
            for name, spec in reading.inputs.items()
            if spec.arrays[0] in reading.stages
            and not reading.gaps(questions, {name: spec}, data)[1]
            and not any(
                tuned_stage({name: reading.shown[name]}, data.annotations, split)
                for split in by_split(asked)
            )
        }
        if not probe.suffice(inputs):
            return {}
        links = list(map(links_in(data), training))
        key = str([data.pin(), reading.digest(questions, data), list(inputs), links])
        if key not in _latest:
            rows = Batches(training, inputs, data, reading.index, _CPU, classes=model.classes)
            rows.keep_on_device(feature_budget(_CPU, model.settings.memory_gb))
            network = probe.build(rows.shapes, reading.shown)
            network.solve(rows, links_in(data))
            rows = Batches(asked, inputs, data, reading.index, _CPU, rows.shapes, model.classes)
            _latest.clear()
            _latest[key] = score(network, rows, kind, model.settings.batch_size).predictions
    except Exception as error:
        if not (isinstance(error, UsageError) or is_out_of_memory(error)):
            raise
        notify(f"The result has no probe beside it: {error}")
        return {}
    return _latest[key]
