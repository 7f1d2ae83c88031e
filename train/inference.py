"""Using a trained run: on a split of its dataset, or on one question that is in no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.common.user_code import trusted_files
from reelcache.features.corrections import check_rows
from reelcache.features.datasets import task_of
from reelcache.features.gaps import describe_gaps, ids_read
from reelcache.features.store import Dataset
from reelcache.train import leakage
from reelcache.train.data.batches import Batches, Features, GivenArray, stage_of
from reelcache.train.data.plan import InputPlan, dropped_warning, gaps_error
from reelcache.train.data.splits import by_split, check_roles, labelled, links_in
from reelcache.train.evaluation import probe_predictions
from reelcache.train.interface import Batch, Network
from reelcache.train.loop.fitting import score
from reelcache.train.loop.machine import find_device, on_device
from reelcache.train.model import Model
from reelcache.train.registry import restore_model
from reelcache.train.results import Evaluator
from reelcache.train.runs.checkpoints import load_best
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored

GivenRows = Mapping[str, Mapping[str, Row | Absent | Failure]]  # stage, then media or text id


def predict(
    run: Run, question: Question, rows: GivenRows, code: Sequence[str | Path] | None = None
) -> dict[str, Any]:
    """Scores for `choices`, which are the question's own, its two videos, or the task's classes."""
    model, network = load_run(run, code)
    question = model.pose(question)
    batch, present = _single_batch(run, network, input_plan(run, model), question, rows)
    with torch.no_grad():
        scores_K = network.outputs(batch)["scores"][0]
        explanation = network.explain(batch, question, present)
    return {
        "choices": list(model.classes or question.choices or question.media),
        "scores": scores_K.tolist(),
        "probabilities": scores_K.softmax(0).tolist(),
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
    settings, annotations, read = model.settings, data.annotations, input_plan(run, model)
    rows = task_of(run.kind).numbered(model.questions(annotations), model.classes)
    split, questions = split or check_roles(rows, settings), by_split(rows)
    if split not in questions:
        raise unknown("split", split, questions)
    leakage.refuse_tuned_split(run.stages, annotations, split)
    warnings = leakage.feature_warnings(run.stages, annotations, settings, split)
    warnings += model.warnings(read.shown)
    try:
        warnings += check_rows(run.dataset, run.stages | run.record.upstream, run.stages)
    except UsageError as error:
        warnings.append(f"{error} Then train anew.")
    if split in (settings.train_split, settings.select_split):
        role = "TRAINED" if split == settings.train_split else "CHOSE ITS EPOCH"
        warnings.append(f"The run {role} on {split}, so this accuracy is not a final one.")
    if not run.is_finished:
        warnings.append(f"The run stopped after {len(run.history)} of {settings.epochs} epochs.")

    complete, gaps = read.gaps(questions[split], read.scoring, data)
    dropped = {split: len(questions[split]) - len(complete)} if gaps else {}
    # Rows that were there in training and have since been lost must not go unnoticed.
    if not complete or any(
        gaps[stage].keys() - run.record.missing.get(stage, {}) for stage in gaps
    ):
        raise gaps_error(dropped, gaps, can_skip=False)
    if gaps:
        warnings.append(dropped_warning(dropped, gaps))

    scored = score_stored(run, model, network, complete, data, device)
    if out is not None:
        scored.write_predictions(out, split)
    skipped = {id for reasons in run.record.missing.values() for id in reasons}
    trained = [
        question
        for question in labelled(questions[settings.train_split])
        if skipped.isdisjoint((*question.media, *(text.id for text in question.texts)))
    ]
    probe = run.probe_predictions
    if split != settings.train_split and not probe:
        probe = probe_predictions(model, data, trained, labelled(complete))
    judge = Evaluator(run, trained, links_in(data), probe)
    figures = judge.figures(scored) | model.summarise(network, scored, annotations)
    return judge.result(split, figures, dropped, warnings)


def score_stored(
    run: Run,
    model: Model,
    network: Network,
    questions: Sequence[Question],
    data: Features,
    device: str,
) -> Scored:
    read, found = input_plan(run, model), find_device(device)
    with on_device(found):
        shapes, classes = run.record.shapes, run.record.classes
        batches = Batches(questions, read.scoring, data, read.index, found, shapes, classes)
        lengths_N = model.batch_lengths(questions)
        return score(network.to(found), batches, run.kind, model.settings.batch_size, lengths_N)


def load_run(run: Run, code: Sequence[str | Path] | None = None) -> tuple[Model, Network]:
    """The run's model, and its network at the best epoch, on the CPU and ready to score."""
    files = trusted_files(run.record.code, code or ())
    model = restore_model(run.record, files)
    network = model.build(run.record.shapes, input_plan(run, model).shown)
    load_best(run, network)
    return model, network.eval()


def explain_stored(
    run: Run,
    network: Network,
    read: InputPlan,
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
        batch, present = _single_batch(run, network, read, question, rows)
        with torch.no_grad():
            explanations[question.id] = network.explain(batch, question, present)
    return explanations


def input_plan(run: Run, model: Model) -> InputPlan:
    return InputPlan(model, run.stages, run.record.arrays)


def _single_batch(
    run: Run, network: Network, read: InputPlan, question: Question, rows: GivenRows
) -> tuple[Batch, dict[str, dict[str, Row]]]:
    """The question's batch, with those training inputs that are given, and the rows that exist."""
    features = {
        name: GivenArray(rows.get(stage_of(name), {}), name.partition(".")[2])
        for name in read.index
    }
    usable = {}
    for name, spec in read.inputs.items():
        _, gaps = read.gaps([question], {name: spec}, features)
        if not gaps:
            usable[name] = spec
        elif not spec.training_only:
            raise UsageError(f"{run.model} cannot answer:\n{describe_gaps(gaps)}")
    device = next(network.parameters()).device
    shapes, classes = run.record.shapes, run.record.classes
    [batch] = Batches([question], usable, features, read.index, device, shapes, classes).in_order(1)
    present = {
        stage: {id: row for id, row in given.items() if not isinstance(row, Absent | Failure)}
        for stage, given in rows.items()
    }
    return batch, read.by_role({stage: given for stage, given in present.items() if given})
