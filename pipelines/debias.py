"""`reelcache debias`: CF-PACR around the frozen scores of any two models."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import new_folder
from reelcache.features.datasets import read_questions, task_of
from reelcache.features.datasets.splitting import SPLIT_NAMES, split_groups
from reelcache.features.tasks.predictions import read_scores
from reelcache.train.data.splits import by_split, describe_slice, labelled, slice_off
from reelcache.train.pacs import effects, tasks
from reelcache.train.pacs.settings import EffectSettings, QuestionSet
from reelcache.train.scored import Scored, candidate_count

Files: TypeAlias = str | Path | Sequence[str | Path]
Scores: TypeAlias = Mapping[str, list[float]]

_FIT_SHARE = 0.5  # of the reported split, when the files score no other labelled one


def debias(
    source: str | Path,
    visual: Files,
    audiovisual: Files,
    *,
    out: str | Path | None = None,
    split: str = "val",
    fit_split: str | None = None,
    labels: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Fit d and τ on rows that are not reported, then report `split` and predict every split."""
    parsed = EffectSettings.parse(settings or {}, "debias")
    data = read_questions(source, labels).annotations
    if task_of(data.kind).videos != 2:
        raise UsageError(
            f"debias needs PACS or a CSV of pairs of objects, and {source} is neither."
        )
    branches = _read_logits(visual, "--visual"), _read_logits(audiovisual, "--audiovisual")
    task = _task_of(branches[0], data)
    every_row = by_split(tasks.task_questions(data, task))
    splits = _scored_rows(every_row, *branches)
    split = SPLIT_NAMES.get(split.lower(), split)
    fit, report, selected_on = _roles(splits, split, fit_split, data)

    def logits(questions: Sequence[Question]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [[branch[question.id] for question in questions] for branch in branches]
        logits_2NK = torch.tensor(rows, dtype=torch.float64)
        return logits_2NK[0], logits_2NK[1]

    d = effects.fit_d(*logits(fit), parsed.fusion)

    def factual(questions: Sequence[Question]) -> Scored:
        outputs = effects.effect_outputs(*logits(questions), d, 0, parsed.fusion)
        return Scored(data.kind, questions, {name: t.numpy() for name, t in outputs.items()})

    tau = effects.best_tau(factual(fit)) if parsed.tau is None else parsed.tau
    reported = effects.with_tau(factual(report), tau)
    dropped = {name: len(every_row[name]) - len(rows) for name, rows in splits.items()}
    result = {
        "model": "cfpacr",
        "form": "paper",
        "task": task,
        "split": split,
        **reported.figures(),
        **(effects.material_figures(reported, data) if task == "material" else {}),
        **effects.effect_figures(reported, tau, "audiovisual"),
        "d": d.tolist(),
        "settings": parsed.model_dump(),
        "selected_on": selected_on,
        "dropped": {name: count for name, count in dropped.items() if count},
        "warnings": _warnings(dropped.get(split, 0), split, fit),
    }
    if out is not None:
        training = every_row.get("train", [])
        figures = effects.analyse_effects(reported, factual(fit), tau, training, data)
        with new_folder(Path(out)) as folder:
            for name, rows in splits.items():
                effects.with_tau(factual(rows), tau).write_predictions(folder, name)
            document = json.dumps({**result, "analysis": figures}, indent=1)
            (folder / "debias.json").write_text(document, encoding="utf-8")
    return result


def _read_logits(files: Files, option: str) -> dict[str, list[float]]:
    logits: dict[str, list[float]] = {}
    for file in [files] if isinstance(files, str | Path) else files:
        scores = read_scores(Path(file))
        if not scores:
            raise UsageError(f"{file} holds no scores.")
        if all(min(row) >= 0 and abs(sum(row) - 1) < 0.02 for row in scores.values()):
            raise UsageError(
                f"{file} holds probabilities: every row sums to 1. CF-PACR fails on those, so "
                "save the model's scores before its softmax."
            )
        if repeated := sorted(scores.keys() & logits.keys()):
            raise UsageError(
                f"{file} scores rows that another {option} file has: {some(repeated)}."
            )
        logits |= scores
    if not logits:
        raise UsageError(f"Give {option} a file of scores.")
    return logits


def _task_of(scores: Scores, data: Annotations) -> QuestionSet:
    if strays := [id for id in scores if id not in data.questions]:
        raise UsageError(
            f"--visual scores {len(strays):,} unknown questions: {some(strays)}. "
            f"The questions have ids such as {next(iter(data.questions))}."
        )
    types = {data.questions[id].type for id in scores} if tasks.has_materials(data) else {"qa"}
    if len(types) > 1:
        raise UsageError("--visual scores both QA and material rows. Debias one task at a time.")
    if types == {"qa"}:
        return "qa"
    return "material" if len(next(iter(scores.values()))) > 2 else "binary-material"


def _scored_rows(
    splits: Mapping[str, list[Question]], visual: Scores, audiovisual: Scores
) -> dict[str, list[Question]]:
    if lone := sorted(visual.keys() ^ audiovisual.keys()):
        raise UsageError(
            f"--visual and --audiovisual must score the same rows, and {len(lone):,} are in only "
            f"one of them: {some(lone)}."
        )
    rows = [question for split in splits.values() for question in split if question.id in visual]
    for option, scores in (("--visual", visual), ("--audiovisual", audiovisual)):
        for question in rows:
            if len(scores[question.id]) != candidate_count(question):
                raise UsageError(
                    f"{option} has {len(scores[question.id])} scores for {question.id}, "
                    f"which has {candidate_count(question)} candidates."
                )
    return by_split(rows)


def _roles(
    splits: Mapping[str, list[Question]], split: str, fit_split: str | None, data: Annotations
) -> tuple[list[Question], list[Question], str]:
    """The rows that fit d and τ, those that are reported, and the former in words."""
    usable = {name: labelled(rows) for name, rows in splits.items() if labelled(rows)}
    fit_split = fit_split and SPLIT_NAMES.get(fit_split.lower(), fit_split)
    for name in filter(None, (split, fit_split)):
        if name not in usable:
            raise unknown("labelled and scored split", name, usable)
    if fit_split == split:
        raise UsageError(f"τ may not be chosen on {split}, which is reported. Drop --fit-split.")
    # Not train: models score their own training rows too well for those to show a bias.
    if fit_split is None and split != "val" and "val" in usable:
        fit_split = "val"
    if fit_split is not None:
        fit = usable[fit_split]
        return fit, usable[split], f"{fit_split} ({len(fit):,} questions)"
    report, fit = slice_off(usable[split], _FIT_SHARE, 0, lambda q: split_groups(q, data.media, {}))
    if not fit:
        raise UsageError(f"{split} is too small to hold rows out for τ. Name a --fit-split.")
    return fit, report, describe_slice(split, fit)


def _warnings(unscored: int, split: str, fit: Sequence[Question]) -> list[str]:
    warnings = [f"The files have no scores for {unscored:,} {split} questions."] * bool(unscored)
    if fit[0].split == "train":
        warnings.append("If the two models were trained on these train rows, τ will be too small.")
    return warnings
