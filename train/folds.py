"""Cross-validation: each labelled row is answered once, by a model that was fitted without it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import copy

import numpy as np
import torch

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import digest_json
from reelcache.features.datasets import task_of
from reelcache.features.datasets.splitting import stated_splits
from reelcache.features.store import Dataset
from reelcache.features.tasks.measures import Dependence
from reelcache.train.data.plan import InputPlan
from reelcache.train.data.splits import Fold, Splits
from reelcache.train.inference import Predictor
from reelcache.train.model import Model, TrainingData
from reelcache.train.scored import Scored

_FOLDS = 5
_SMALL = 2000  # labelled rows; of more, a fifth gives an interval of under five points


def fold_count(rows: Sequence[Question], data: Dataset) -> int:
    """As many as are published, or else five, or as many as there are groups."""
    return len({row.fold for row in rows} - {""}) or max(2, min(_FOLDS, len(_groups(rows, data))))


def default_fold_count(rows: Sequence[Question], data: Dataset) -> int:
    """0 where the source gives splits, one split is enough, or folds cannot be made."""
    if not rows or any(stated_splits(data.catalog.annotations.questions.values())):
        return 0
    if all(row.fold for row in rows):
        return fold_count(rows, data) * (len({row.fold for row in rows}) > 1)
    if len(rows) > _SMALL or max(map(len, _groups(rows, data))) > len(rows) / 2:
        return 0
    try:
        return len(cross_validation(rows, fold_count(rows, data), data))
    except UsageError:
        return 0


def cross_validation(
    rows: Sequence[Question], count: int, data: Dataset, seed: int = 0
) -> list[Fold]:
    """The folds of labelled rows: those of a `fold` column, or else made ones."""
    if count < 2:
        raise UsageError(f"Cross-validation takes 2 or more folds, not {count}.")
    task, folds = task_of(data.annotations.kind), []
    fold_of = _published(rows, count) or _made(_groups(rows, data), count, data, seed)
    for name in sorted(set(fold_of.values()), key=lambda name: (len(name), name)):
        training = [row for row in rows if fold_of[row.id] != name]
        if len(training) < 2 or not task.is_learnable(task.classes(training)):
            raise UsageError(
                f"Without fold {name}, the rows have one answer, so nothing can be learned. "
                "Label more videos or groups."
            )
        folds.append(Fold(name, training, [row for row in rows if fold_of[row.id] == name]))
    return folds


def _published(rows: Sequence[Question], count: int) -> dict[str, str]:
    names = sorted({row.fold for row in rows} - {""})
    if names and (lacking := [row.id for row in rows if not row.fold]):
        raise UsageError(
            f"Some rows have a fold, and these have none: {some(lacking)}. Give each one."
        )
    if names and len(names) != count:
        raise UsageError(
            f"The dataset's fold column has {len(names)} folds, not {count}: {some(names)}. "
            f"Give --folds {len(names)}, or extract it without that column."
        )
    return {row.id: row.fold for row in rows if row.fold}


def _groups(rows: Sequence[Question], data: Dataset) -> list[list[Question]]:
    """The rows that share a video or a group, directly or through others."""
    groups = defaultdict(list)
    numbers = Dependence.of(list(map(data.split_groups, rows)), ()).group_U
    for number, row in zip(numbers, rows, strict=True):
        groups[number].append(row)
    return list(groups.values())


def _made(groups: list[list[Question]], count: int, data: Dataset, seed: int) -> dict[str, str]:
    """Largest first, each group joins the fold with least of its classes, and then the smallest."""
    if count > len(groups):
        raise UsageError(
            f"{count} folds need as many sets of rows that share no video or group, and "
            f"this dataset has {len(groups)}. Give fewer --folds, or splits of your own."
        )

    def order(group: list[Question]) -> tuple[int, str]:
        first = min(key for row in group for key in data.split_groups(row))
        return -len(group), digest_json([seed, first])

    classes: list[Counter[str]] = [Counter() for _ in range(count)]
    sizes = [0] * count
    fold_of: dict[str, str] = {}
    for group in sorted(groups, key=order):
        labels = [row.label for row in group]
        _, _, fold = min((sum(classes[f][x] for x in labels), sizes[f], f) for f in range(count))
        classes[fold].update(labels)
        sizes[fold] += len(group)
        fold_of |= {row.id: str(fold + 1) for row in group}
    return fold_of


def out_of_fold(
    model: Model, data: Dataset, plan: InputPlan, folds: Sequence[Fold], device: str, seed: int = 0
) -> Scored:
    """The held rows of each fold in turn. A fold's model knows only its own rows' classes."""
    kind, task, pieces = data.annotations.kind, task_of(data.annotations.kind), []
    for _, training, held in folds:
        own = copy(model)
        own.classes = task.classes(training)
        training = task.numbered(training, own.classes)
        rows = TrainingData(own, data, plan, Splits(training, training), torch.device(device))
        predictor = Predictor(own, own.fit(rows, seed), plan, rows.shapes, kind)
        scores_NK = predictor.score(held, data, device).outputs["scores"]
        is_aligned = tuple(own.classes) == tuple(model.classes)
        pieces.append(
            scores_NK if is_aligned else task.realigned(scores_NK, own.classes, model.classes)
        )
    width = max(piece.shape[1] for piece in pieces)
    scores_NK = np.concatenate([np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in pieces])
    questions = [question for fold in folds for question in fold.held]
    groups = {question.id: data.split_groups(question) for question in questions}
    return Scored(kind, questions, {"scores": scores_NK}, model.classes, groups)
