"""Which questions train, which choose the epoch and which are reported."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import NamedTuple, TypeAlias

import numpy as np

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.rows import Array
from reelcache.features.datasets.splitting import hold_out
from reelcache.train.settings import TrainSettings

# Questions that have one of these in common stay on one side of every split.
SplitGroupsOf: TypeAlias = Callable[[Question], tuple[str, ...]]

# With fewer, the best epoch is mostly the luckiest: on 100, the standard error is 5 points.
_FEWEST_QUESTIONS, _FEWEST_VIDEOS = 100, 20
_ENOUGH_HELD_OUT = 2000  # questions; further folds would change no choice


OUT_OF_FOLD = "val"  # the split that cross-validation reports: each row takes that role once


class Fold(NamedTuple):
    """Rows that are answered, and those that their model learned from. A plain split is one."""

    name: str
    training: list[Question]
    held: list[Question]


class NearCopies(NamedTuple):
    stage: str  # whose features tell
    originals: dict[str, str]  # for a held item, the training item that it nearly copies


@dataclass(frozen=True)
class Splits:
    training: list[Question]  # all labelled rows of the training split
    train: list[Question]  # those of them that steps are taken on
    select: Sequence[Question] = ()  # empty when the last epoch is kept
    scored: dict[str, list[Question]] = field(default_factory=dict)  # all but the training split
    report_split: str = ""
    trained_on: str = ""  # these two are worded for results
    selected_on: str = ""
    folds: Sequence[Fold] = ()  # with them, `train` is all labelled rows, for the kept model


def can_choose(select: Sequence[Question], split_groups: SplitGroupsOf) -> bool:
    videos = {group for question in select for group in split_groups(question)}
    return len(select) >= _FEWEST_QUESTIONS and len(videos) >= _FEWEST_VIDEOS


def by_split(questions: Sequence[Question]) -> dict[str, list[Question]]:
    splits = defaultdict(list)
    for question in questions:
        splits[question.split].append(question)
    return dict(splits)


def labelled(questions: Sequence[Question]) -> list[Question]:
    return [question for question in questions if question.is_labelled]


def pooled(questions: Sequence[Question], settings: TrainSettings) -> list[Question]:
    """With folds, all labelled rows train. The others are kept where they are to be predicted."""
    if not settings.folds:
        return list(questions)
    return [
        question._replace(split=settings.train_split) if question.is_labelled else question
        for question in questions
        if question.is_labelled or question.split != OUT_OF_FOLD
    ]


def check_roles(questions: Sequence[Question], settings: TrainSettings) -> str:
    """Refuse splits that cannot play the roles given to them. Returns the one to report."""
    usable = list(by_split(labelled(questions)))
    if settings.folds and usable:
        if settings.select_split or settings.report_split or settings.holdout:
            raise UsageError(
                "--folds reports every labelled row and keeps the last epoch, "
                "so it takes no select_split, report_split or holdout."
            )
        return OUT_OF_FOLD
    roles = {"train_split": settings.train_split}
    if settings.select_split is not None:
        roles["select_split"] = settings.select_split
    free = [name for name in ("val", "test") if name in usable and name not in roles.values()]
    if report := settings.report_split or next(iter(free), None):
        roles["report_split"] = report
    for role, name in roles.items():
        if name not in usable:
            raise UsageError(
                f"{role} is {name!r}, but the dataset has no labelled question there. Its labelled "
                f"splits: {some(usable) or 'none'}. Name one with --set {role}=NAME."
            )
    if report is None:
        raise UsageError(
            f"No labelled split is left to report: {some(usable)} is the {' and '.join(roles)}. "
            "Give some rows val or test in a split column."
        )
    if len(set(roles.values())) < len(roles):
        given = ", ".join(f"{role}={name}" for role, name in roles.items())
        raise UsageError(
            f"Each role needs a split of its own ({given}), or the reported accuracy would "
            "flatter. Without select_split, a slice of the training split chooses the epoch."
        )
    return report


def make_splits(
    questions: Sequence[Question],
    settings: TrainSettings,
    report_split: str,
    split_groups: SplitGroupsOf,
) -> Splits:
    scored = by_split(questions)
    rows = labelled(scored.pop(settings.train_split))
    if settings.select_split is not None:
        train, select = rows, labelled(scored[settings.select_split])
        selected_on = f"{settings.select_split} ({counted(select)})"
    else:
        train, select = slice_off(rows, settings.holdout, settings.holdout_seed, split_groups)
        train, select = _keeping_every_class(rows, train, select, split_groups)
        selected_on = describe_slice(settings.train_split, select)
    trained_on = f"{settings.train_split} ({counted(train)})"
    if bridges := len(rows) - len(train) - (0 if settings.select_split else len(select)):
        trained_on += f"; {bridges:,} more pair a held-out object with another and are unused"
    if len(train) < 2:
        raise UsageError(f"Training needs at least two labelled questions, not {trained_on}.")
    return Splits(rows, train, select, scored, report_split, trained_on, selected_on)


def _keeping_every_class(
    rows: Sequence[Question],
    train: list[Question],
    held: list[Question],
    split_groups: SplitGroupsOf,
) -> tuple[list[Question], list[Question]]:
    """A class that the slice would take whole goes back, with all that belongs with its rows."""
    lost = {q.label for q in held if not q.text} - {q.label for q in train}
    returned: set[str] = set()
    while back := [q for q in held if q.label in lost or not returned.isdisjoint(split_groups(q))]:
        returned |= {group for question in back for group in split_groups(question)}
        train, held = [*train, *back], [*filterfalse(set(back).__contains__, held)]
    kept = {question.id for question in train}
    return [question for question in rows if question.id in kept], held


def counted(rows: Sequence[Question]) -> str:
    return f"{len(rows):,} {'questions' if rows[0].text else 'items'}"


def describe_slice(split: str, held: Sequence[Question]) -> str:
    if not held:
        return "nothing: the last epoch is kept"
    unit = "object" if len(held[0].media) > 1 else "video"
    return f"a held-out, {unit}-disjoint slice of {split} ({counted(held)})"


def slice_off(
    questions: Sequence[Question], share: float, seed: int, split_groups: SplitGroupsOf
) -> tuple[list[Question], list[Question]]:
    """The rest, and about `share` of the questions, with no video or group in both.

    A question on one held and one other object is in neither. A tiny set is left whole.
    """
    # Seed 0 has made the val split of a CSV without one, and would find nothing left to draw.
    sides = hold_out(list(map(split_groups, questions)), share, seed + 1) if share else []
    if sides.count(False) < 2 or True not in sides:
        return list(questions), []
    rest = [question for question, held in zip(questions, sides, strict=True) if held is False]
    return rest, [question for question, held in zip(questions, sides, strict=True) if held]


def make_folds(
    split_groups: Sequence[tuple[str, ...]], folds: int
) -> Iterator[tuple[Array, Array]]:
    """The numbers of the kept rows and of the held ones, which have no group in common."""
    waiting, count = list(range(len(split_groups))), 0
    for left in range(folds, 0, -1):
        rows = [split_groups[row] for row in waiting]
        sides = hold_out(rows, 1 / left, seed=left) if left > 1 and rows else [True] * len(rows)
        held = [row for row, side in zip(waiting, sides, strict=True) if side]
        waiting = [row for row, side in zip(waiting, sides, strict=True) if side is False]
        taken = {group for row in held for group in split_groups[row]}
        kept = [row for row, own in enumerate(split_groups) if taken.isdisjoint(own)]
        if held and kept:
            yield np.array(kept), np.array(held)
            if (count := count + len(held)) >= _ENOUGH_HELD_OUT:
                return
