"""A fitted model, answering stored questions or one that is in no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.common.user_code import trusted_files
from reelcache.features.datasets import task_of
from reelcache.features.gaps import describe_gaps, ids_read
from reelcache.features.store import Dataset
from reelcache.train.data.batches import Batches, Features, GivenArray, stage_of
from reelcache.train.data.plan import InputPlan
from reelcache.train.interface import Batch, Input, Network, Rows, Shapes
from reelcache.train.loop.fitting import score
from reelcache.train.loop.machine import find_device, on_device
from reelcache.train.model import Model
from reelcache.train.registry import restore_model
from reelcache.train.runs.checkpoints import load_best
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored

GivenRows = Mapping[str, Mapping[str, Row | Absent | Failure]]  # stage, then media or text id


class Predictor(NamedTuple):
    model: Model
    network: Network
    plan: InputPlan
    shapes: Shapes
    kind: Kind

    def score(self, questions: Sequence[Question], features: Features, device: str) -> Scored:
        found, lengths_N = find_device(device), self.model.batch_lengths(questions)
        with on_device(found):
            batches = self._batches(questions, self.plan.scoring, features, found)
            network, batch_size = self.network.to(found), self.model.settings.batch_size
            return score(network, batches, self.kind, batch_size, lengths_N)

    @torch.no_grad()
    def predict(self, question: Question, rows: GivenRows) -> dict[str, Any]:
        """Scores for `choices`: the question's own, its two videos, or the task's classes."""
        question = self.model.pose(question)
        batch, present = self._single_batch(question, rows)
        scores_1K = self.network.outputs(batch)["scores"].cpu().numpy()
        names = self.model.classes or question.choices or question.media
        explanation = self.network.explain(batch, question, present)
        return prediction_of(self.kind, names, scores_1K) | {"explanation": explanation}

    @torch.no_grad()
    def explain(self, questions: Sequence[Question], data: Dataset) -> dict[str, Any]:
        """Explanations by question id, made just as `predict` makes them."""
        if type(self.network).explain is Network.explain:
            return {}
        explanations = {}
        for question in dict.fromkeys(questions):
            rows: dict[str, dict[str, Row | Absent]] = {}
            for stage, record in self.plan.stages.items():
                keys, stored = data.keys(stage), data.rows(stage)
                ids = [id for id in ids_read(question, record.per) if keys.get(id) in stored]
                rows[stage] = {id: stored.read(keys[id]) for id in ids}
            batch, present = self._single_batch(question, rows)
            explanations[question.id] = self.network.explain(batch, question, present)
        return explanations

    def _batches(
        self,
        questions: Sequence[Question],
        inputs: Mapping[str, Input],
        features: Features,
        device: torch.device,
    ) -> Batches:
        index, classes = self.plan.index, self.model.classes
        return Batches(questions, inputs, features, index, device, self.shapes, classes)

    def _single_batch(self, question: Question, rows: GivenRows) -> tuple[Batch, Rows]:
        """The question's batch, with those training inputs that are given, and the real rows."""
        features = {
            name: GivenArray(rows.get(stage_of(name), {}), name.partition(".")[2])
            for name in self.plan.index
        }
        usable = {}
        for name, spec in self.plan.inputs.items():
            _, gaps = self.plan.gaps([question], {name: spec}, features)
            if not gaps:
                usable[name] = spec
            elif not spec.training_only:
                raise UsageError(f"The run cannot answer:\n{describe_gaps(gaps)}")
        device = next(self.network.parameters()).device
        [batch] = self._batches([question], usable, features, device).in_order(1)
        present = {
            stage: {id: row for id, row in given.items() if not isinstance(row, Absent | Failure)}
            for stage, given in rows.items()
        }
        return batch, self.plan.by_role({stage: given for stage, given in present.items() if given})


def prediction_of(kind: Kind, names: Sequence[str], scores_1K: Array) -> dict[str, Any]:
    return {
        "choices": list(names),
        "scores": scores_1K[0].tolist(),
        "probabilities": task_of(kind).probabilities(scores_1K)[0].tolist(),
        "explanation": {},
    }


def load_run(run: Run, code: Sequence[str | Path] | None = None) -> Predictor:
    """With the network of the best epoch, on the CPU."""
    model = restore_model(run.record, trusted_files(run.record.code, code or ()))
    plan = InputPlan(model, run.stages, run.record.arrays)
    network = model.build(run.record.shapes, plan.shown)
    load_best(run, network)
    return Predictor(model, network.eval(), plan, run.record.shapes, run.kind)


def predict(
    run: Run, question: Question, rows: GivenRows, code: Sequence[str | Path] | None = None
) -> dict[str, Any]:
    return load_run(run, code).predict(question, rows)
