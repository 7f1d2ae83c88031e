"""`blend=true`: a network's scores with a probe's added, weighted as held-out rows bear out.

The two are fitted apart. The network trains as it would alone, and chooses its own epoch.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from reelcache.features.annotations import Annotations, Kind
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.train.data.batches import stage_of
from reelcache.train.interface import Batch, Input, Network, Shapes, Stages
from reelcache.train.model import Model, TrainingData
from reelcache.train.probe.model import TEXT, Probe
from reelcache.train.runs.folder import PROBE_INPUTS, Result
from reelcache.train.scored import Scored, estimate

PARTS = ("alone", "probe")  # the outputs that are added
# Until held-out rows say otherwise: the probe is calibrated, and a network is too sure.
_USUAL_WEIGHTS = (0.25, 1.0)
_CONTENDERS = 10  # of a question's candidates; how the others rank does not matter

_Value = TypeVar("_Value")


def blend_inputs(
    kind: Kind, own: Mapping[str, Input], stages: Stages, reads_text: bool = True
) -> dict[str, Input]:
    """The probe sees and hears only what the network does, so that `blind` stays blind."""
    read = {stage_of(n) for spec in own.values() if not spec.training_only for n in spec.arrays}
    # `lm` reads the words themselves. An encoder that was tuned on the rows would win unfairly.
    if reads_text and TEXT in stages and not stages[TEXT].info.get("tuned_on"):
        read.add(TEXT)
    shown = {name: record for name, record in stages.items() if stage_of(name) in read}
    probe = Probe({"plain": True}, kind)
    inputs = {
        name: replace(spec, may_be_absent=name != TEXT)
        for name, spec in probe.pooled(shown).items()
        if name in shown
    }
    return (
        {PROBE_INPUTS + name: spec for name, spec in inputs.items()}
        if probe.suffice(inputs)
        else {}
    )


def probe_part(named: Mapping[str, _Value]) -> dict[str, _Value]:
    """The probe's inputs, shapes or tensors, under its own names for them."""
    return {
        name.removeprefix(PROBE_INPUTS): x
        for name, x in named.items()
        if name.startswith(PROBE_INPUTS)
    }


class Blend(nn.Module):
    weights_2: Tensor

    def __init__(self, kind: Kind, shapes: Shapes) -> None:
        super().__init__()
        classes = {"classes": shapes["classes"]} if "classes" in shapes else {}
        self.probe = Probe({"plain": True}, kind).build(probe_part(shapes) | classes, {})
        self.register_buffer("weights_2", torch.tensor(_USUAL_WEIGHTS))

    def forward(self, batch: Batch, alone_BK: Tensor) -> dict[str, Tensor]:
        probe_BK = self.probe({**batch, **probe_part(batch)})
        scores_BK = self.weights_2[0] * alone_BK + self.weights_2[1] * probe_BK
        return {"scores": scores_BK, "alone": alone_BK, "probe": probe_BK}

    def calibrate(self, selection: Scored) -> Array:
        """Take the weights under which the held-out answers are likeliest. Returns the scores."""
        alone, probe = (selection.by_output(name).scores for name in PARTS)
        usual_NK = _USUAL_WEIGHTS[0] * alone + _USUAL_WEIGHTS[1] * probe
        best_NC = np.argsort(-usual_NK, axis=1)[:, :_CONTENDERS]
        right_NC = best_NC == np.array([[question.answer] for question in selection.questions])
        valid_NC = np.isfinite(np.take_along_axis(usual_NK, best_NC, 1))
        parts_NC2 = np.stack(
            [np.take_along_axis(selection.outputs[name], best_NC, 1) for name in PARTS], -1
        )

        def loss(weights_2: Array) -> float:
            scores_NC = np.where(valid_NC, parts_NC2 @ weights_2, -np.inf)
            log_p_NC = scipy.special.log_softmax(scores_NC, axis=1)
            return float(np.square(weights_2 - _USUAL_WEIGHTS).sum() - log_p_NC[right_NC].sum())

        found = scipy.optimize.minimize(loss, _USUAL_WEIGHTS, bounds=[(0, None), (0.01, None)])
        self.weights_2.copy_(torch.tensor(found.x))
        scores_NK: Array = np.stack([selection.outputs[name] for name in PARTS], -1) @ found.x
        return scores_NK


class BlendableNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.blend: Blend | None = None

    def blended(self, batch: Batch, scores_BK: Tensor) -> dict[str, Tensor]:
        return self.blend(batch, scores_BK) if self.blend else {"scores": scores_BK}

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        return self.blended(batch, self(batch))

    def calibrate(self, selection: Scored) -> Scored:
        if self.blend is None:
            return selection
        self.blend.calibrate(selection)
        return selection.by_output("alone")


class BlendableModel(Model):
    """It asks for a blend by adding `blend_inputs` to its own."""

    kind: Kind

    @abstractmethod
    def build_alone(self, shapes: Shapes, stages: Stages) -> BlendableNetwork: ...

    def build(self, shapes: Shapes, stages: Stages) -> BlendableNetwork:
        network = self.build_alone(shapes, stages)
        network.task = task_of(self.kind)
        network.blend = Blend(self.kind, shapes) if probe_part(shapes) else None
        return network

    def initial_network(self, rows: TrainingData, seed: int) -> Network:
        network = super().initial_network(rows, seed)
        if isinstance(network.blend, Blend):
            own = rows.batches(rows.splits.train, probe_part(rows.plan.inputs), torch.device("cpu"))
            network.blend.probe.solve(own, rows.data.split_groups)
        return network

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> Result:
        if not (isinstance(network.blend, Blend) and scored.is_labelled):
            return {}
        weights = network.blend.weights_2.tolist()
        return {
            "alone": estimate([scored.by_output("alone")]),
            "blend": {name: round(x, 2) for name, x in zip(PARTS, weights, strict=True)},
        }
