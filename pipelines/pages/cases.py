"""One answered question: its frames, each choice's scores, and what the method attended to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import Span
from reelcache.features.annotations import Box, Question
from reelcache.features.common.rows import Absent, Failure, Row
from reelcache.pipelines.pages.rendering import page_path, write_page
from reelcache.pipelines.pages.stills import Still, Strip, causal_stills, clip_stills, plain_stills
from reelcache.train.runs.folder import Run

_EFFECTS = ("visual", "audiovisual", "factual", "counterfactual", "debiased")  # CF-PACR's scores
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
    objects: Sequence[Mapping[str, Any]]
    strips: list[Strip]

    @property
    def predicted(self) -> int:
        return int(np.argmax(list(self.columns.values())[-1]))


def among_likeliest(
    question: Question, classes: Sequence[str], scores: Sequence[float]
) -> tuple[Question, list[float]]:
    """A question over classes as one with a few choices: the likeliest, and the right one."""
    places = np.argsort(scores)[::-1][:_CLASSES_SHOWN].tolist()
    answer = question.answer
    if answer is not None and answer >= 0:
        places += [answer] * (answer not in places)
        answer = places.index(answer)
    choices = tuple(classes[place] for place in places)
    return question._replace(choices=choices, answer=answer), [scores[place] for place in places]


def make_case(
    pool: DecoderPool,
    question: Question,
    scores: Sequence[float],
    explanation: Mapping[str, Any],
    clips: Mapping[str, ShownVideo],
) -> Case:
    names = question.choices or question.media
    keywords = explanation.get("keywords", ())
    keywords = keywords if len(keywords) == len(names) else [()] * len(names)
    effects = {name: explanation[name] for name in _EFFECTS if name in explanation}
    count = _STILLS if len(question.media) == 1 else 1

    def strip(id: str, clip: ShownVideo) -> Strip:
        return Strip(pool, id, clip.file, _stills(clip, explanation, count), span=clip.span)

    return Case(
        question,
        [_in_pieces(name, ranges) for name, ranges in zip(names, keywords, strict=True)],
        effects or {"score": list(scores)},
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
    if isinstance(run, Run) and run.record.classes:
        posed, scores = among_likeliest(question, run.record.classes, scores)
    with DecoderPool() as pool:
        case = make_case(pool, posed, scores, prediction["explanation"], clips)
        notices = run.result["warnings"] if isinstance(run, Run) and run.is_finished else []
        write_page(page, "answer.html", run=run, case=case, notices=notices)


def _stills(clip: ShownVideo, explanation: Mapping[str, Any], count: int) -> list[Still]:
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
