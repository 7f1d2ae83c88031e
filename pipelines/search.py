"""`search`: a dataset's items that best fit a text or an example. Every row is compared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.progress import notify, progress
from reelcache.features.common.rows import Array
from reelcache.features.store import Dataset, Feature, Store
from reelcache.pipelines.similarity import directions, has_vectors, scan
from reelcache.train.probe.zero_shot import has_text_tower


def search(
    store: str | Path,
    dataset: str,
    *,
    text: str | None = None,
    like: str | None = None,
    stage: str | None = None,
    top: int = 10,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The `top` matches, best first, each with its cosine and the time of its best moment.

    A text is compared with every moment. An example is also compared with each item as a whole.
    `settings` may say where the stage's model lies now, as "<stage>.weights".
    """
    if (text is None) == (like is None) or not (text or like or "").strip():
        raise UsageError("Give either --text with some words, or --like with an item's id.")
    if top < 1:
        raise UsageError(f"--top must be 1 or more, not {top}.")
    data = Store.open(store).dataset(dataset)
    stage = stage or (_stage_for_text(data) if like is None else _stage_for_example(data, like))
    feature = _moments(data, stage)
    _check_stage(data, stage, feature)
    settings = dict(settings or {})
    moved_to = settings.pop(f"{stage}.weights", None)
    if settings:
        raise UsageError(
            f"The only setting of this search is {stage}.weights, not {some(settings)}."
        )
    if like is None:
        from reelcache.pipelines.text_embedding import embed_texts

        [query_D] = embed_texts(data.stages[stage], [str(text)], moved_to)
        query_D = query_D / np.linalg.norm(query_D)
        if len(query_D) != feature.shape[-1]:
            raise UsageError(f"The rows of {stage} are not in the space of its model's texts.")
    else:
        if data.stages[stage].per == "media" and like not in data.catalog.media:
            raise unknown("item", like, data.catalog.media)
        [query_D] = directions(feature, [like])
        if not query_D.any():
            raise UsageError(f"The {stage} of {like!r} is empty or all zeros. Try another --stage.")

    lengths = feature.lengths(feature.ids).tolist()
    ids = [id for id, length in zip(feature.ids, lengths, strict=True) if length and id != like]
    scores_N = _scores(feature, ids, query_D, also_whole=like is not None)
    matches = [
        {"id": ids[n], "score": float(scores_N[n]), "time": _time(data, feature, ids[n], query_D)}
        for n in np.argsort(-scores_N, kind="stable")[:top]
    ]
    if data.stages[stage].per == "media" and (left_out := len(data.catalog.media) - len(feature)):
        notify(f"{left_out:,} items have no {stage}, and were not searched.")
    return {"matches": matches, "stage": stage, "searched": len(ids)}


def _moments(data: Dataset, stage: str) -> Feature:
    """A sound's main array is its mean, and its moments are its windows."""
    main = data[stage]
    return data[f"{stage}.windows"] if "windows" in data.arrays(stage) else main


def _stage_for_text(data: Dataset) -> str:
    for stage in _by_preference(data):
        if has_text_tower(data.stages[stage]) and len(data[stage]):
            return stage
    raise UsageError(
        f"No stage of {data.name!r} is from a model that also reads text, as SigLIP, CLIP and "
        "CLAP do. Extract it with --recipe modern under another --name, or search with --like."
    )


def _stage_for_example(data: Dataset, id: str) -> str:
    for stage in _by_preference(data):
        if id in data[stage] and has_vectors(_moments(data, stage)):
            return stage
    if id not in data.catalog.media:
        raise unknown("item", str(id), data.catalog.media)
    reasons = [gap.reason for s in _by_preference(data) for gap in data[s].gaps([id]).values()]
    raise UsageError(f"{id!r} has no features: {some(dict.fromkeys(reasons)) or 'no stage fits'}.")


def _by_preference(data: Dataset) -> list[str]:
    stages = [stage for stage, record in data.stages.items() if record.per == "media"]
    return sorted(stages, key=lambda stage: stage != "appearance")


def _check_stage(data: Dataset, stage: str, feature: Feature) -> None:
    record = data.stages[stage]
    if (
        not (len(feature) and has_vectors(feature))
        or record.recipe.get("extractor") == "detections"
    ):
        raise UsageError(f"The stage {stage} holds no feature vectors. Name another with --stage.")
    if record.info.get("random_weights"):
        notify(f"{stage} is from RANDOM WEIGHTS, so its matches mean little.")
    for warning in data.check_rows([stage]):
        notify(warning)


def _scores(feature: Feature, ids: list[str], query_D: Array, also_whole: bool) -> Array:
    scores = [np.zeros(0, np.float32)]
    with progress("Searching", len(ids), "items", transient=True) as advance:
        for means_BD, starts_B, cosines_M in scan(feature, ids, query_D):
            best_B = np.maximum.reduceat(cosines_M, starts_B)
            scores.append(np.maximum(best_B, means_BD @ query_D) if also_whole else best_B)
            advance(len(best_B))
    return np.concatenate(scores).clip(-1, 1)


def _time(data: Dataset, feature: Feature, id: str, query_D: Array) -> float | None:
    """In seconds from the start of the file. The middle, where a moment is a stretch."""
    if "times" not in data.arrays(feature.stage):
        return None
    [batch] = scan(feature, [id], query_D)
    times = data[f"{feature.stage}.times"][id].astype(np.float64)
    moments = (*feature.lengths([id]).tolist(), *(size or 0 for size in feature.shape[1:]))[:-1]
    if times.shape == (*moments, 2):
        times = times.mean(-1)
    elif times.shape == moments[1:] != ():  # one entry for each object, at each time
        times = np.broadcast_to(times, moments)
    if times.size != len(batch.cosines_M):
        return None
    return round(float(times.flat[batch.cosines_M.argmax()]), 3)
