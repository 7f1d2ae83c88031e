"""`show`: a dataset's coverage and failures, and a close look at some of its videos."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelcache.extract.items import span_of
from reelcache.extract.media.pool import DecoderPool
from reelcache.features.annotations import Question
from reelcache.features.captions import Caption, captions_from_row, holds_captions
from reelcache.features.common.errors import StoreError, UsageError, unknown
from reelcache.features.datasets import task_of
from reelcache.features.store import Dataset, Feature, StageRecord, Store
from reelcache.pipelines.pages.rendering import page_path, well_formed, write_page
from reelcache.pipelines.pages.stills import (
    Still,
    Strip,
    VideoFolder,
    clip_stills,
    detection_stills,
    plain_stills,
    stored_row,
    stored_rows,
)
from reelcache.pipelines.similarity import directions, scan

_READ_BYTES = 2**29  # of one stage; past this, an even sample of its videos is searched


class Neighbours(NamedTuple):
    searched: int
    total: int
    nearest: dict[str, list[tuple[str, float]]]  # for each id that has a row


def find_neighbours(feature: Feature, ids: Sequence[str], count: int) -> Neighbours:
    ids = [id for id in ids if id in feature]
    if not ids:
        return Neighbours(0, len(feature), {})
    item_bytes = max(feature.nbytes // len(feature), 1)
    searched = min(len(feature), max(_READ_BYTES // item_bytes, count + 1))
    candidates = [feature.ids[at * len(feature) // searched] for at in range(searched)]
    queries_QD = directions(feature, ids)
    cosines_QN = np.hstack([queries_QD @ batch.means_BD.T for batch in scan(feature, candidates)])
    nearest = {}
    for id, cosines_N in zip(ids, cosines_QN, strict=True):
        best = np.argsort(-cosines_N, kind="stable")[: count + 1]
        others = [(candidates[at], float(cosines_N[at])) for at in best if candidates[at] != id]
        nearest[id] = others[:count]
    return Neighbours(searched, len(feature), nearest)


_MOST_VIDEOS, _STILLS, _NEIGHBOURS = 100, 8, 3


class Coverage(NamedTuple):
    stage: str
    record: StageRecord
    shape: tuple[int | None, ...]
    size: int  # bytes
    counts: dict[str, int]  # stored, absent, failed, missing


def show(
    store: str | Path,
    dataset: str,
    out: str | Path,
    *,
    ids: Sequence[str] | None = None,
    count: int = 6,
    videos: str | Path | None = None,
) -> dict[str, Any]:
    """Write the page, for the media `ids` or else for `count` spread over the dataset."""
    page, data = page_path(out), Store.open(store).dataset(dataset)
    shown, folder = _choose(data, ids, count), VideoFolder(data, videos)
    with well_formed(f"dataset {dataset!r}"), DecoderPool() as pool:

        def strip(id: str, stills: list[Still], **options: Any) -> Strip:
            span = span_of(data.annotations.media[id])
            return Strip(pool, id, folder.find(id), stills, span=span, **options)

        strips = [strip(id, _stills(data, id), sound=True) for id in shown]
        neighbours, notices = _neighbours(data, shown)
        lists = (nearest for found in neighbours.values() for nearest in found.nearest.values())
        thumbnails = {
            id: strip(id, plain_stills(1), longest=128)
            for id in {id for nearest in lists for id, _ in nearest}
        }
        write_page(
            page,
            "dataset.html",
            data=data,
            asks=task_of(data.annotations.kind).has_text,
            notices=_random_weights(data) + notices,
            splits=Counter(question.split for question in data.annotations.questions.values()),
            coverage=[_coverage(data, stage) for stage in data.stages],
            failures=_failures(data),
            strips=strips,
            captions={id: _captions(data, id) for id in shown},
            questions=_questions(data, shown),
            neighbours=neighbours,
            thumbnails=thumbnails,
        )
    return {"page": str(page), "shown": shown}


def _choose(data: Dataset, ids: Sequence[str] | None, count: int) -> list[str]:
    ids = [ids] if isinstance(ids, str) else list(dict.fromkeys(ids or ()))
    if not 0 <= (len(ids) or count) <= _MOST_VIDEOS:
        raise UsageError(f"A page shows 0 to {_MOST_VIDEOS} videos, not {len(ids) or count}.")
    for id in ids:
        if id not in data.annotations.media:
            raise unknown("video", str(id), data.annotations.media)
    count = min(count, len(data.ids))
    return ids or [data.ids[at * len(data.ids) // count] for at in range(count)]


def _stills(data: Dataset, id: str) -> list[Still]:
    rows, box = stored_rows(data, id), data.annotations.media[id].box
    if "detections" in rows and "boxes" in rows["detections"]:
        labels = data.stages["detections"].info.get("labels", ())
        return detection_stills(rows["detections"], labels, _STILLS)
    if "appearance" in rows and box is None:
        return clip_stills(rows["appearance"], _STILLS)
    return plain_stills(_STILLS // 2, box)


def _captions(data: Dataset, id: str) -> dict[str, list[Caption]]:
    rows = {s: stored_row(data, s, id) for s in data.stages if holds_captions(data.arrays(s))}
    return {stage: captions_from_row(row) for stage, row in rows.items() if row}


def _neighbours(data: Dataset, ids: Sequence[str]) -> tuple[dict[str, Neighbours], list[str]]:
    neighbours, notices = {}, []
    for stage, record in data.stages.items():
        if record.per == "media" and data.arrays(stage)[:1] == ["features"]:
            try:
                neighbours[stage] = find_neighbours(data[stage], ids, _NEIGHBOURS)
            except StoreError as error:
                notices.append(str(error))
    return neighbours, notices


def _random_weights(data: Dataset) -> list[str]:
    return [
        f"The {stage} features come from RANDOM weights. They are for benchmarks only."
        for stage, record in data.stages.items()
        if record.info.get("random_weights")
    ]


def _coverage(data: Dataset, stage: str) -> Coverage:
    annotations, record, feature = data.annotations, data.stages[stage], data[stage]
    texts = (len(q.choices) or 1 for q in annotations.questions.values() if q.text)
    total = len(annotations.media) if record.per == "media" else sum(texts)
    rows, keys = data.rows(stage), data.keys(stage).values()
    absent = rows.absent.keys() - rows.numbers.keys() if rows.absent else ()
    counts = {"stored": len(feature), "absent": sum(map(absent.__contains__, keys))}
    counts["failed"] = len(data.failures(stage))
    counts["missing"] = total - sum(counts.values())
    size = sum(data[f"{stage}.{array}"].nbytes for array in data.arrays(stage))
    return Coverage(stage, record, feature.shape if len(feature) else (), size, counts)


def _failures(data: Dataset) -> list[tuple[str, str, list[str]]]:
    """Each id and reason, with the stages that it stopped."""
    stages = defaultdict(list)
    for stage in data.stages:
        for id, reason in data.failures(stage).items():
            stages[id, reason].append(stage)
    return [(id, reason, stopped) for (id, reason), stopped in sorted(stages.items())]


def _questions(data: Dataset, ids: Sequence[str]) -> dict[str, list[Question]]:
    asked: dict[str, list[Question]] = {id: [] for id in ids}
    for question in data.annotations.questions.values():
        for id in question.media:
            if id in asked:
                asked[id].append(question)
    return asked
