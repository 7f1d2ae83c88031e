"""One answered question: its frames, each choice's scores, and what the method attended to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Span
from reelcache.features.annotations import Box, Question
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.features.datasets import task_of
from reelcache.features.tasks.interface import Task
from reelcache.pipelines.pages.rendering import page_path, write_page
from reelcache.pipelines.pages.stills import Still, Strip, causal_stills, clip_stills, plain_stills
from reelcache.train.runs.folder import Explanation, ObjectVerdict, Run

_EFFECTS: Final = ("visual", "audiovisual", "factual", "counterfactual", "debiased")  # of CF-PACR
_STILLS, _MOST_CLIPS = 4, 16
_CLASSES_SHOWN = 5


class ShownVideo(NamedTuple):
    """One of a question's videos."""

    file: Path | Absent
    rows: Mapping[str, Row]
    box: Box | None = None
    span: Span | None = None


@dataclass(frozen=True)
class Case:
    question: Question
    choices: list[list[tuple[str, bool]]]  # each in pieces, true for a keyword
    columns: dict[str, list[float]]  # scores by name; the last decides
    right: list[int]  # places among the choices
    chosen: list[int]
    objects: Sequence[ObjectVerdict]
    strips: list[Strip]


def _among_likeliest(
    question: Question, scores: Sequence[float], task: Task, classes: Sequence[str]
) -> tuple[list[str], dict[str, list[float]], list[int], list[int]]:
    """A few classes as choices, their scores, and the places of the right and the chosen ones."""

    def names(answer: Any) -> list[str]:
        return answer if isinstance(answer, list) else [str(answer)]

    said = names(task.answer(np.array(scores), classes)["prediction"])
    true = names(task.truth(question)) if question.is_labelled else []
    if task.has_names:
        score_of = dict(zip(classes, scores, strict=True))
        ranked = sorted(classes, key=lambda name: -score_of[name])
        shown = [n for at, n in enumerate(ranked) if at < _CLASSES_SHOWN or n in said or n in true]
        columns = {"score": [score_of[name] for name in shown]}
    else:
        shown, columns = list(dict.fromkeys(true + said)), {}
    right, chosen = ([at for at, n in enumerate(shown) if n in side] for side in (true, said))
    return shown, columns, right, chosen


def make_case(
    pool: DecoderPool,
    question: Question,
    scores: Sequence[float],
    explanation: Explanation,
    clips: Mapping[str, ShownVideo],
    task: Task,
    classes: Sequence[str],
) -> Case:
    if classes:
        names, columns, right, chosen = _among_likeliest(question, scores, task, classes)
    else:
        names = list(question.choices or question.media)
        columns = {str(name): explanation[name] for name in _EFFECTS if name in explanation}
        columns = columns or {"score": list(scores)}
        right = [] if question.answer is None else [question.answer]
        chosen = [int(np.argmax(list(columns.values())[-1]))]
    keywords = explanation.get("keywords", ())
    keywords = keywords if len(keywords) == len(names) else [[]] * len(names)
    count = _STILLS if len(question.media) == 1 else 1

    def strip(id: str, clip: ShownVideo) -> Strip:
        return Strip(pool, id, clip.file, _stills(clip, explanation, count), span=clip.span)

    return Case(
        question,
        [_in_pieces(name, ranges) for name, ranges in zip(names, keywords, strict=True)],
        columns,
        right,
        chosen,
        explanation.get("objects", ()),
        [strip(id, clips[id]) for id in question.media],
    )


def write_answer(
    out: str | Path,
    run: Run | str,
    question: Question,
    prediction: Mapping[str, Any],
    videos: Mapping[str, Path],
    rows: Mapping[str, Mapping[str, Row | Absent | Failure]],
    boxes: Mapping[str, Box | None] | None = None,
) -> None:
    """The page for one question, answered by a run or by the untrained model of that name.

    `prediction` is what `predict` made of `rows`, by stage and id.
    """
    page, clips = page_path(out), {}
    for id in question.media:
        given = ((stage, by_id.get(id)) for stage, by_id in rows.items())
        timed = {stage: row for stage, row in given if isinstance(row, Mapping) and "frames" in row}
        clips[id] = ShownVideo(videos[id], timed, (boxes or {}).get(id))
    posed, scores = question._replace(choices=tuple(prediction["choices"])), prediction["scores"]
    task, classes = (
        (task_of(run.kind), run.record.classes) if isinstance(run, Run) else (Task(), ())
    )
    with DecoderPool() as pool:
        case = make_case(pool, posed, scores, prediction["explanation"], clips, task, classes)
        notices = run.result["warnings"] if isinstance(run, Run) and run.is_finished else []
        write_page(page, "answer.html", run=run, case=case, notices=notices)


def _stills(clip: ShownVideo, explanation: Explanation, count: int) -> list[Still]:
    if "objects" in explanation and "objects" in clip.rows:
        return causal_stills(clip.rows["objects"], explanation["objects"], count)
    if "clips" in explanation and "appearance" in clip.rows:
        return clip_stills(clip.rows["appearance"], _MOST_CLIPS, explanation["clips"])
    return plain_stills(count, clip.box)


def _in_pieces(text: str, keywords: Sequence[Sequence[int]]) -> list[tuple[str, bool]]:
    def is_keyword(at: int) -> bool:
        return any(start <= at < end for start, end in keywords)

    runs = groupby(range(len(text)), is_keyword)
    return [("".join(text[at] for at in places), marked) for marked, places in runs]
