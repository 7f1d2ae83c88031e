"""What a reader of a result must know about the features behind it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import digest_json
from reelcache.features.datasets import dataset_kind
from reelcache.train.interface import Stages
from reelcache.train.settings import TrainSettings

_WORDING = 12  # hex digits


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
