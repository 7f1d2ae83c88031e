"""Using a trained run: on a split of its dataset, or on one question that is in no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.store import Dataset
from reelcache.train.data import coverage
from reelcache.train.data.batches import Batches
from reelcache.train.data.columns import GivenArray, ids_read, stage_of
from reelcache.train.data.splits import by_split, check_roles
from reelcache.train.interface import Batch, Input, Model, Network, Stages
from reelcache.train.loop.fitting import score
from reelcache.train.loop.machine import find_device, on_device
from reelcache.train.registry import restore_model, trusted_files
from reelcache.train.runs import cautions
from reelcache.train.runs.checkpoints import load_best
from reelcache.train.runs.folder import Run, best_epoch

GivenRows = Mapping[str, Mapping[str, Row | Absent | Failure]]  # stage, then media or text id


def predict(
    run: Run, question: Question, rows: GivenRows, code: Sequence[str | Path] | None = None
) -> dict[str, Any]:
    """Scores for `choices`, which are the question's own, its two videos, or the task's classes."""
    model, network = load_run(run, code)
    question = model.pose(question)
    batch, present = _single_batch(run, network, model.inputs(_stages(run)), question, rows)
    with torch.no_grad():
        scores_K = network(batch)[0]
        explanation = network.explain(batch, question, present)
    return {
        "choices": list(question.choices or question.media),
        "scores": scores_K.tolist(),
        "explanation": explanation,
    }


def evaluate_run(
    run: Run,
    data: Dataset,
    split: str | None = None,
    *,
    device: str = "auto",
    code: Sequence[str | Path] | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    """Score the best checkpoint anew. With `out`, write its predictions there."""
    model, network = load_run(run, code)
    settings, annotations, stages = model.settings, data.annotations, _stages(run)
    rows = model.questions(annotations)
    split, questions = split or check_roles(rows, settings), by_split(rows)
    if split not in questions:
        raise unknown("split", split, questions)
    cautions.refuse_tuned_split(run.stages, annotations, split)
    warnings = cautions.feature_warnings(run.stages, annotations, settings, split)
    warnings += model.warnings(stages)
    if split in (settings.train_split, settings.select_split):
        role = "TRAINED" if split == settings.train_split else "CHOSE ITS EPOCH"
        warnings.append(f"The run {role} on {split}, so this accuracy is not a final one.")
    if not run.is_finished:
        warnings.append(f"The run stopped after {len(run.history)} of {settings.epochs} epochs.")

    inputs = coverage.for_scoring(model.inputs(stages))
    complete, gaps = coverage.find_gaps(questions[split], inputs, data, stages)
    dropped = {split: len(questions[split]) - len(complete)} if gaps else {}
    # Rows that were there in training and have since been lost must not go unnoticed.
    if not complete or any(
        gaps[stage].keys() - run.record.missing.get(stage, {}) for stage in gaps
    ):
        raise coverage.gaps_error(dropped, gaps, can_skip=False)
    if gaps:
        warnings.append(coverage.dropped_warning(dropped, gaps))

    found = find_device(device)
    with on_device(found):
        batches = Batches(complete, inputs, data, stages, found, run.record.shapes)
        scored = score(network.to(found), batches, run.kind, settings.batch_size)
    if out is not None:
        model.write_predictions(scored, out, split)
    return {
        "model": run.model,
        "seed": settings.seed,
        "split": split,
        **scored.summary(),
        **model.summarise(network, scored, annotations),
        "epoch": best_epoch(run.history),
        "selected_on": run.record.selected_on,
        "trained_on": run.record.trained_on,
        "dropped": dropped,
        "warnings": warnings,
    }


def load_run(run: Run, code: Sequence[str | Path] | None = None) -> tuple[Model, Network]:
    """The run's model, and its network at the best epoch, on the CPU and ready to score."""
    files = trusted_files(run.record.code, code or ())
    model = restore_model(run.record, files)
    network = model.build(run.record.shapes, _stages(run))
    load_best(run, network)
    return model, network.eval()


def explain_stored(
    run: Run,
    network: Network,
    inputs: Mapping[str, Input],
    questions: Sequence[Question],
    data: Dataset,
) -> dict[str, Any]:
    """Explanations by question id, made just as `predict` makes them."""
    if type(network).explain is Network.explain:
        return {}
    explanations = {}
    for question in dict.fromkeys(questions):
        rows: dict[str, dict[str, Row | Absent]] = {}
        for stage, record in run.stages.items():
            keys, stored = data.keys(stage), data.rows(stage)
            ids = [id for id in ids_read(question, record.per) if keys.get(id) in stored]
            rows[stage] = {id: stored.read(keys[id]) for id in ids}
        batch, present = _single_batch(run, network, inputs, question, rows)
        with torch.no_grad():
            explanations[question.id] = network.explain(batch, question, present)
    return explanations


def _stages(run: Run) -> Stages:
    return coverage.stage_index(run.stages, run.record.arrays)


def _single_batch(
    run: Run, network: Network, inputs: Mapping[str, Input], question: Question, rows: GivenRows
) -> tuple[Batch, dict[str, dict[str, Row]]]:
    """The question's batch, with those training inputs that are given, and the rows that exist."""
    stages = _stages(run)
    features = {
        name: GivenArray(rows.get(stage_of(name), {}), name.partition(".")[2]) for name in stages
    }
    usable = {}
    for name, spec in inputs.items():
        _, gaps = coverage.find_gaps([question], {name: spec}, features, stages)
        if not gaps:
            usable[name] = spec
        elif not spec.training_only:
            raise UsageError(f"{run.model} cannot answer:\n{coverage.describe_gaps(gaps)}")
    device = next(network.parameters()).device
    [batch] = Batches([question], usable, features, stages, device, run.record.shapes).in_order(1)
    present = {
        stage: {id: row for id, row in given.items() if not isinstance(row, Absent | Failure)}
        for stage, given in rows.items()
    }
    return batch, {stage: given for stage, given in present.items() if given}
