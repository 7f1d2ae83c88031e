"""What a reader of a result must know about the features behind it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind
from reelcache.features.store import Dataset
from reelcache.train.data.batches import Column, Items, mean_vector
from reelcache.train.data.splits import Fold, NearCopies
from reelcache.train.interface import Input, Stages
from reelcache.train.settings import TrainSettings

_WORDING = 12  # hex digits

_ROLES = ("appearance", "image", "motion", "audio")
_NOT_VECTORS = ("objects", "tags")  # these have rows that only pad
_NEAR = 0.25  # of the usual distance; benchmarks/evidence/near_copies.py measures it
_USUAL_RANK, _BY_CHANCE = 20, 1e-3
_MOST_WIDTH, _MOST_PAIRS = 256, 5e9
_DISTANCES_AT_ONCE = 2**23


def vector_stages(data: Dataset) -> list[str]:
    """The stages that hold vectors of video or sound. The first tells recordings apart best."""
    names = [
        name
        for name, record in data.stages.items()
        if record.per == "media" and name not in _NOT_VECTORS and "features" in data.arrays(name)
    ]
    return [name for name in _ROLES if name in names] + sorted({*names} - {*_ROLES})


def near_copies(stages: Stages, data: Dataset, folds: Sequence[Fold]) -> NearCopies | None:
    """By the first of `stages` that has vectors. None if there is none, or too much to compare."""
    stage = next((name for name in vector_stages(data) if name in stages), None)
    sides = [(_classes_by_item(fold.training), _classes_by_item(fold.held)) for fold in folds]
    if stage is None:
        return None
    if sum(len(known) * len(held) for known, held in sides) > _MOST_PAIRS:
        notify("Near copies are not counted: that would compare over five billion pairs.")
        return None
    ids = sorted({id for side in sides for items in side for id in items})
    vectors = _mean_vectors(data, f"{stage}.features", ids)
    found: dict[str, str] = {}
    for classes, items in sides:
        known, held = ([id for id in side if id in vectors] for side in (classes, items))
        if len(known) > 1 and held:
            known_TD, held_HD = (np.stack([vectors[id] for id in side]) for side in (known, held))
            copies = nearest_copies(known_TD, [classes[id] for id in known], held_HD)
            found |= {held[row]: known[original] for row, original in copies}
    return NearCopies(stage, found)


def nearest_copies(
    known_TD: Array, classes: Sequence[str], held_HD: Array
) -> Iterator[tuple[int, int]]:
    """The held rows whose nearest known row is far nearer than usual, each with that row.

    Encoders and datasets differ in scale, so the usual distance is the row's own: that to its 20th
    neighbour or, if less, that within which it has three quarters of the nearest row's class.
    """
    centre_D, numbers_T = known_TD.mean(0), np.unique(classes, return_inverse=True)[1]
    known_TD, held_HD = (
        rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        for rows in (known_TD - centre_D, held_HD - centre_D)
    )
    rank, step = min(_USUAL_RANK, len(known_TD) // 2), 1 + _DISTANCES_AT_ONCE // len(known_TD)
    # Where few directions vary, strangers come close by chance.
    near = np.clip(_BY_CHANCE ** (2 / max(1, _dimensions(known_TD, numbers_T) - 1)), 1e-3, _NEAR)
    for start in range(0, len(held_HD), step):
        distances_BT = 1 - held_HD[start : start + step] @ known_TD.T
        bounds_B = distances_BT.min(1).clip(1e-5) / near  # below that, rounding decides
        for row in np.flatnonzero((distances_BT <= bounds_B[:, None]).sum(1) <= rank).tolist():
            nearest = int(distances_BT[row].argmin())
            if (
                np.quantile(distances_BT[row, numbers_T == numbers_T[nearest]], 0.75)
                > bounds_B[row]
            ):
                yield start + row, nearest


def _dimensions(rows_TD: Array, numbers_T: Array) -> float:
    """In about how many directions the rows of one class differ: the participation ratio."""
    sums_CD = np.zeros((numbers_T.max() + 1, rows_TD.shape[1]), np.float32)
    np.add.at(sums_CD, numbers_T, rows_TD)
    residuals_TD = rows_TD - (sums_CD / np.bincount(numbers_T)[:, None])[numbers_T]
    scatter_DD = residuals_TD.T @ residuals_TD
    return float(scatter_DD.trace() ** 2 / max(1e-30, np.square(scatter_DD).sum()))


def _classes_by_item(questions: Sequence[Question]) -> dict[str, str]:
    return {id: "" if q.text else q.label for q in questions if q.is_labelled for id in q.media}


def _mean_vectors(data: Dataset, array: str, ids: Sequence[str]) -> dict[str, Array]:
    """Wide ones are projected at random, which keeps their cosines within a few hundredths."""
    gaps, width = data[array].gaps(ids), data[array].shape[-1]
    stored = [id for id in ids if id not in gaps]
    present = list(compress(stored, data[array].lengths(stored)))
    if not (width and present):
        return {}
    items = Items(present, present, present, np.arange(len(present)))
    means = Column(Input((array,), convert=mean_vector), items, data, data.stages)
    blocks = means.blocks(items.positions)
    if width > _MOST_WIDTH:
        axes_DA = np.random.default_rng(0).standard_normal((width, _MOST_WIDTH), np.float32)
        blocks = (means_BD @ axes_DA for means_BD in blocks)
    return dict(zip(present, chain.from_iterable(blocks), strict=True))


def seen_digests(questions: Iterable[Question], annotations: Annotations) -> list[str]:
    """What a tuned encoder records of its questions: each one's wording, and its videos' names."""
    return sorted({_digest(question, annotations) for question in questions})


def _digest(question: Question, annotations: Annotations) -> str:
    words = [" ".join(text.casefold().split()) for text in (question.text, *question.choices)]
    names = sorted(PurePosixPath(annotations.media[id].path or id).stem for id in question.media)
    return digest_json([words[0], sorted(words[1:])])[:_WORDING] + digest_json(names)[:6]


def _saw_any(seen: Sequence[str], annotations: Annotations, split: str) -> bool:
    """A wording that occurs once, there and here, is one question even if its video was renamed."""
    digests = {q.id: _digest(q, annotations) for q in annotations.questions.values()}
    there, here = (Counter(d[:_WORDING] for d in side) for side in (seen, digests.values()))
    asked = {digests[question.id] for question in _answered(annotations, split)}
    return not asked.isdisjoint(seen) or any(
        there[digest[:_WORDING]] == here[digest[:_WORDING]] == 1 for digest in asked
    )


def refuse_tuned_split(stages: Stages, annotations: Annotations, split: str) -> None:
    if stage := tuned_stage(stages, annotations, split):
        raise UsageError(
            f"The encoder of the {stage} stage was tuned on the answers of {split}, so an accuracy "
            f"on {split} would be no result. Report another split, or extract {stage} with an "
            "encoder that has not seen this one."
        )


def refuse_untraceable_tuning(stages: Stages, annotations: Annotations) -> None:
    """Version 0.1 kept one digest of all questions, which says nothing once the file changes."""
    for stage, tuning in _tunings(stages):
        is_own = (
            tuning.get("kind") == annotations.kind
            and not dataset_kind(annotations.kind).is_published
        )
        if is_own and "seen" not in tuning:
            splits = {question.split for question in annotations.questions.values()}
            if tuning.get("ids_digest") not in {_ids_digest(annotations, s) for s in splits}:
                raise UsageError(
                    f"The encoder of the {stage} stage was tuned by reelcache 0.1 on questions "
                    "that are no split of this dataset as it is now, so it may have seen reported "
                    f"ones. Run `reelcache tune-text` again, and extract {stage} with the result."
                )


def tuned_stage(stages: Stages, annotations: Annotations, split: str) -> str | None:
    """The stage whose encoder is known to have seen the answers of `split`."""
    for stage, tuning in _tunings(stages):
        if "seen" in tuning:
            if _saw_any(tuning["seen"], annotations, split):
                return stage
            continue
        is_published = dataset_kind(annotations.kind).is_published
        if tuning.get("ids_digest") == _ids_digest(annotations, split) or (
            is_published and _same_name(tuning, annotations, split)
        ):
            return stage
    return None


def feature_warnings(
    stages: Stages, annotations: Annotations, settings: TrainSettings, split: str
) -> list[str]:
    """For a result on `split`."""
    warnings = [
        f"The {stage} features come from RANDOM weights. This accuracy means nothing."
        for stage, record in stages.items()
        if record.info.get("random_weights")
    ]
    warnings += [
        f"The {stage} encoder was TUNED ON A SPLIT NAMED {split}. If that shared questions with "
        "this one, this accuracy is too high."
        for stage, tuning in _tunings(stages)
        if "seen" not in tuning and _same_name(tuning, annotations, split)
    ]
    selecting = settings.select_split or (settings.holdout and settings.train_split)
    if selecting and (stage := tuned_stage(stages, annotations, selecting)):
        warnings.append(
            f"The {stage} encoder was tuned on the rows of {selecting} that choose the epoch, so "
            f"that choice may be poor. The accuracy on {split} is not inflated by it."
        )
    return warnings


def _ids_digest(annotations: Annotations, split: str) -> str:
    return digest_json(sorted(question.id for question in _answered(annotations, split)))


def _answered(annotations: Annotations, split: str) -> list[Question]:
    return [q for q in annotations.split(split) if q.is_labelled]


def _tunings(stages: Stages) -> Iterator[tuple[str, dict[str, Any]]]:
    """An encoder may have been tuned more than once."""
    for stage, record in stages.items():
        tuning = record.info.get("tuned_on")
        while isinstance(tuning, dict):
            yield stage, tuning
            tuning = tuning.get("earlier")


def _same_name(tuning: dict[str, Any], annotations: Annotations, split: str) -> bool:
    return (tuning.get("kind"), tuning.get("split")) == (annotations.kind, split)
