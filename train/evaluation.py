"""A run scored beside its rivals: once as it finishes, and anew by `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from reelcache.features.annotations import Question
from reelcache.features.common.errors import Error, UsageError, unknown
from reelcache.features.common.progress import notify
from reelcache.features.datasets import task_of
from reelcache.features.store import Dataset
from reelcache.features.tasks.interface import Predictions
from reelcache.train import leakage
from reelcache.train.data.plan import InputPlan, dropped_warning, gaps_error
from reelcache.train.data.splits import (
    OUT_OF_FOLD,
    Fold,
    Splits,
    by_split,
    check_roles,
    labelled,
    pooled,
)
from reelcache.train.folds import out_of_fold
from reelcache.train.inference import Predictor, load_run
from reelcache.train.loop.machine import find_device, is_out_of_memory
from reelcache.train.model import Embed, Model
from reelcache.train.probe.model import PROBE, Probe
from reelcache.train.probe.zero_shot import ZERO_SHOT, zero_shot_rival
from reelcache.train.registry import create_model
from reelcache.train.results import Evaluation, Evaluator, likely_wrong_labels
from reelcache.train.runs import folder as files
from reelcache.train.runs.folder import Result, Run
from reelcache.train.scored import Scored

_EXPLAINED = 12  # of the worst mistakes, and as many other rows
_LISTED = 50  # of the likely wrong labels, in a result
_latest: dict[str, Predictions] = {}  # so that the seeds and rows of a sweep share one probe


def finish(
    run: Run,
    predictor: Predictor,
    data: Dataset,
    splits: Splits,
    dropped: Mapping[str, int],
    warnings: Sequence[str],
) -> None:
    """Write a trained run's scores, predictions, explanations and, last, its result."""
    model, network, annotations = predictor.model, predictor.network, data.annotations
    judged = [s for s in splits.scored if not leakage.tuned_stage(run.stages, annotations, s)]
    asked = [question for split in judged for question in labelled(splits.scored[split])]
    folds, warnings = splits.folds or [Fold("", splits.training, asked)], list(warnings)
    reported = [q for fold in folds for q in fold.held if q.split == splits.report_split]
    rivals = _zero_shot(model, data, reported, warnings) | _probe(run, model, data, folds)
    for name in files.RIVALS:
        run.write(f"{name}.json", rivals.get(name, {}), indent=None)
    copies = leakage.near_copies(run.stages, data, folds)
    evaluator, figures = Evaluator(run, folds, data.split_groups, rivals, copies), {}

    def keep(split: str, scored: Scored) -> None:
        run.write(files.scores_file(split), scored.to_json(), indent=None)
        run.write_predictions(scored, split)

    for split, questions in splits.scored.items():
        keep(split, scored := score_stored(predictor, questions, data, model.settings.device))
        if split in judged:
            own = model.summarise(network, scored, annotations)
            figures[split] = evaluator.figures(scored) | own
        if split == splits.report_split:
            report = scored
    if splits.folds:
        device = str(find_device(model.settings.device))
        report = out_of_fold(model, data, predictor.plan, folds, device, run.settings["seed"])
        keep(splits.report_split, report)
        main = evaluator.figures(report) | _list_mistakes(run, report, folds)
    else:
        _explain(run, predictor, data, splits, report)
        main = figures.pop(splits.report_split)
    result = evaluator.result(splits.report_split, main, dropped, warnings)
    intervals = {group: report.interval(group) for group in main["groups"]}
    run.write(files.RESULT, {**result, "group_intervals": intervals, "splits": figures})


def _explain(run: Run, predictor: Predictor, data: Dataset, splits: Splits, report: Scored) -> None:
    model, network = predictor.model, predictor.network
    select = predictor.score(splits.select, data, model.settings.device) if splits.select else None
    analysis = model.analyse(network, report, select, splits.training, data.annotations)
    run.write(files.ANALYSIS, analysis)
    spread = range(0, len(report.questions), -(-len(report.questions) // _EXPLAINED))
    shown = [report.questions[row] for row in (*report.worst_mistakes(_EXPLAINED), *spread)]
    shown += [q for q in report.questions if q.id in analysis.get("cases", ())]
    run.write(files.EXPLANATIONS, predictor.explain(shown, data))


def _list_mistakes(run: Run, scored: Scored, folds: Sequence[Fold]) -> Result:
    mistakes, text = likely_wrong_labels(scored, folds), scored.task.text
    videos = {question.id: question.media[0] for question in scored.questions}
    run.write_mistakes(
        (m["id"], videos[m["id"]], text(m["label"]), text(m["prediction"])) for m in mistakes
    )
    return {"likely_wrong_labels": mistakes[:_LISTED]}


def evaluate_run(
    run: Run,
    data: Dataset,
    split: str | None = None,
    *,
    device: str = "auto",
    code: Sequence[str | Path] | None = None,
    out: Path | None = None,
    embed: Embed | None = None,
) -> Evaluation:
    """Score the best checkpoint anew. With `out`, write its predictions there.

    That of a cross-validated run has seen every row, so its folds' stored answers are given.
    """
    if run.settings["folds"] and split in (None, OUT_OF_FOLD):
        stored = Evaluation.of(run)
        warnings = [*stored.result["warnings"], *data.check_rows(run.stages, refuse=False)]
        stored.result["warnings"] = list(dict.fromkeys(warnings))
        if out is not None:
            stored.scored.write_predictions(out, OUT_OF_FOLD)
        return stored
    predictor = load_run(run, code)
    model, plan, annotations = predictor.model, predictor.plan, data.annotations
    settings, model.embed = model.settings, embed
    rows = task_of(run.kind).numbered(pooled(model.questions(annotations), settings), model.classes)
    split, questions = split or check_roles(rows, settings), by_split(rows)
    if split not in questions:
        raise unknown("split", split, questions)
    leakage.refuse_tuned_split(run.stages, annotations, split)
    warnings = leakage.feature_warnings(run.stages, annotations, settings, split)
    warnings += model.warnings(plan.shown)
    warnings += data.check_rows(run.stages, refuse=False)
    if split in (settings.train_split, settings.select_split):
        role = "TRAINED" if split == settings.train_split else "CHOSE ITS EPOCH"
        warnings.append(f"The run {role} on {split}, so this accuracy is not a final one.")
    if not run.is_finished:
        warnings.append(f"The run stopped after {len(run.history)} of {settings.epochs} epochs.")

    complete, gaps = plan.gaps(questions[split], plan.scoring, data)
    dropped = {split: len(questions[split]) - len(complete)} if gaps else {}
    # Rows that were there in training and have since been lost must not go unnoticed.
    if not complete or any(
        gaps[stage].keys() - run.record.missing.get(stage, {}) for stage in gaps
    ):
        raise gaps_error(dropped, gaps, can_skip=False)
    if gaps:
        warnings.append(dropped_warning(dropped, gaps))

    scored = score_stored(predictor, complete, data, device)
    if out is not None:
        scored.write_predictions(out, split)
    skipped = {id for reasons in run.record.missing.values() for id in reasons}
    trained = [
        question
        for question in labelled(questions[settings.train_split])
        if skipped.isdisjoint((*question.media, *(text.id for text in question.texts)))
    ]
    rivals, folds = run.rival_predictions, [Fold("", trained, labelled(complete))]
    if split != settings.train_split and PROBE not in rivals:
        rivals |= _probe(run, model, data, folds)
    if not rivals.get(ZERO_SHOT, {}).keys() >= {question.id for question in folds[0].held}:
        rivals |= _zero_shot(model, data, folds[0].held, warnings)
    copies = None if split == settings.train_split else leakage.near_copies(run.stages, data, folds)
    evaluator = Evaluator(run, folds, data.split_groups, rivals, copies)
    figures = evaluator.figures(scored) | model.summarise(predictor.network, scored, annotations)
    return Evaluation(evaluator.result(split, figures, dropped, warnings), scored, rivals)


def score_stored(
    predictor: Predictor, questions: Sequence[Question], data: Dataset, device: str
) -> Scored:
    """With what the splits keep together, so that intervals group alike."""
    scored = predictor.score(questions, data, device)
    return replace(scored, split_groups={q.id: data.split_groups(q) for q in questions})


def _zero_shot(
    model: Model, data: Dataset, asked: Sequence[Question], warnings: list[str]
) -> dict[str, Predictions]:
    """Why there is none, although a stage has a text tower, is added to `warnings`."""
    kind = data.annotations.kind
    if not (model.embed and model.settings.zero_shot and asked and task_of(kind).has_names):
        return {}
    # Choices are about one item, though a row of PACS's materials also names a second.
    asked = [q._replace(media=q.media[:1]) if q.choices else q for q in asked]
    try:
        scored = zero_shot_rival(model.embed, data.stages, data, kind, asked, model.classes)
    except Error as error:
        warnings.append(f"The result has no zero-shot beside it: {error}")
        return {}
    return {ZERO_SHOT: scored.predictions} if scored else {}


def _probe(run: Run, model: Model, data: Dataset, folds: Sequence[Fold]) -> dict[str, Predictions]:
    if run.model == PROBE or not (model.settings.probe and folds[0].held):
        return {}
    try:
        said = _probe_predictions(model, data, folds)
    except Exception as error:
        if not (isinstance(error, UsageError) or is_out_of_memory(error)):
            raise
        notify(f"The result has no probe beside it: {error}")
        return {}
    return {PROBE: said} if said else {}


def _probe_predictions(model: Model, data: Dataset, folds: Sequence[Fold]) -> Predictions:
    """As `train probe` would answer, less the stages that have gaps or saw the answers."""
    training, asked = folds[0].training, [question for fold in folds for question in fold.held]
    kind, questions = data.annotations.kind, [*training, *asked]
    known = type(create_model(PROBE, {}, kind).settings).model_fields.keys() - {"stages"}
    probe = cast(Probe, create_model(PROBE, model.settings.model_dump(include=known), kind))
    probe.classes, plan = model.classes, InputPlan.of(probe, data)
    probe.embed = model.embed
    data.check_rows(plan.stages)
    inputs = {
        name: spec
        for name, spec in plan.inputs.items()
        if spec.arrays[0] in plan.stages
        and not plan.gaps(questions, {name: spec}, data)[1]
        and not any(
            leakage.tuned_stage({name: plan.shown[name]}, data.annotations, split)
            for split in by_split(asked)
        )
    }
    if not probe.suffice(inputs):
        return {}
    groups = list(map(data.split_groups, training))
    key = str(
        [data.pin(), plan.digest(questions, data), list(inputs), groups, probe.settings.clips]
    )
    if key not in _latest:
        _latest.clear()
        _latest[key] = out_of_fold(probe, data, plan.with_inputs(inputs), folds, "cpu").predictions
    return _latest[key]
