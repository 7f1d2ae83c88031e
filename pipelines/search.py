"""`search`: the items, or the stretches of them, that fit a text, an example or spoken words."""

import heapq
import math
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from reelcache.features.annotations import Annotations, Media, MediaFiles, Source
from reelcache.features.captions import Caption, captions_from_row, holds_captions
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.media_files import AUDIO_EXTENSIONS, extension
from reelcache.features.common.progress import notify, progress
from reelcache.features.common.rows import Absent, Array
from reelcache.features.store import Dataset, Feature, Store
from reelcache.pipelines.similarity import Stretch, has_vectors, scan, stretches
from reelcache.train.probe.zero_shot import has_text_tower

Match: TypeAlias = dict[str, Any]

_TIME = r"(?:\d+:){0,2}\d*\.?\d+"  # seconds, or as the matches are printed
_STRETCH = re.compile(rf"(.+)#t=({_TIME})?(?:,({_TIME}))?", re.DOTALL)
_SPACED = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff]"  # a letter of a script that parts words by spaces


class _Example(NamedTuple):
    """An item of the dataset, or else a file; whole, or a stretch of it."""

    name: str
    is_stored: bool
    start: float | None = None
    end: float | None = None


def search(
    store: str | Path,
    dataset: str,
    *,
    text: str | None = None,
    like: str | Path | None = None,
    said: str | None = None,
    moments: bool = False,
    stage: str | None = None,
    top: int = 10,
    out: str | Path | None = None,
    videos: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """The `top` matches, best first: items with the `time` of their best moment or, with `moments`,
    stretches with a `start` and an `end`. `out` is an HTML page of them.

    `like` is an item's id or a file, and may end in "#t=START,END". `settings` may say where the
    stage's model lies now, as "<stage>.weights".
    """
    queries = [str(query) for query in (text, like, said) if query is not None]
    if len(queries) != 1 or not queries[0].strip():
        raise UsageError(
            "Give either --text or --said with some words, or --like with an item's id or a file."
        )
    if top < 1:
        raise UsageError(f"--top must be 1 or more, not {top}.")
    data = Store.open(store).dataset(dataset)
    if out:
        from reelcache.pipelines.pages.moments import MatchesPage

        page = MatchesPage(out, data, videos)
    if said is None:
        example = None if like is None else _example(data, like)
        stage = stage or (_stage_for_example(data, example) if example else _stage_for_text(data))
        query_D = _query(data, stage, example or queries[0], dict(settings or {}), code)
        matches, searched = _nearest(data, stage, query_D, example, moments, top)
    else:
        names = _stages_of_words(data, stage)
        matches, searched = _saying(data, names, said, moments)
        stage = ",".join(names)
    result = {"matches": list(islice(matches, top)), "stage": stage, "searched": searched}
    if out:
        page.write(queries[0], result)
    return result | ({"page": str(out)} if out else {})


def _example(data: Dataset, like: str | Path) -> _Example:
    """An id comes first, so a file of that name is written ./name, or given as a `Path`."""

    def is_id(name: str) -> bool:
        is_known = name in data.catalog.media or any(name in data[s] for s in data.stages)
        return is_known and isinstance(like, str)

    name, start, end = str(like), None, None
    if not is_id(name) and (parts := _STRETCH.fullmatch(name)):
        name, start, end = (
            parts[1],
            _seconds(parts[2] or "0"),
            _seconds(parts[3]) if parts[3] else None,
        )
        if end is not None and end <= start:
            raise UsageError(f"The stretch {like} does not end after it starts.")
    if not (is_id(name) or user_path(name).exists()):
        raise unknown("item or file", name, data.catalog.media)
    return _Example(name, is_id(name), start, end)


def _seconds(time: str) -> float:
    return sum(float(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))


def _query(
    data: Dataset,
    stage: str,
    query: _Example | str,
    settings: dict[str, Any],
    code: Sequence[str | Path],
) -> Array:
    """A unit vector."""
    feature = _moments(data, stage)
    _check_stage(data, stage, feature)
    if others := settings.keys() - {f"{stage}.weights"}:
        raise UsageError(f"The only setting of this search is {stage}.weights, not {some(others)}.")
    if isinstance(query, str):
        from reelcache.pipelines.text_embedding import embed_texts

        vectors = embed_texts(data.stages[stage], [query], settings.get(f"{stage}.weights"))
        if vectors.shape[-1] != feature.shape[-1]:
            raise UsageError(f"The rows of {stage} are not in the space of its model's texts.")
    elif query.is_stored:
        vectors = feature[query.name].reshape(-1, feature.shape[-1] or 1)
        if query.start is not None:
            times_M = _needed_times(data, feature, query.name)
            vectors = vectors[(query.start <= times_M) & (times_M <= (query.end or math.inf))]
            if not len(vectors):
                raise UsageError(
                    f"No moment of {query.name!r} is stored in that stretch. Give a longer one, or "
                    "the file's own path, such as ./name.mp4#t=4,9."
                )
    else:
        vectors = _extracted(data, feature, query, settings, code)
    query_D: Array = vectors.reshape(-1, vectors.shape[-1]).sum(0, dtype=np.float32)
    if not query_D.any():
        raise UsageError(f"The {stage} of the query is empty or all zeros. Try another --stage.")
    return query_D / float(np.linalg.norm(query_D))


def _extracted(
    data: Dataset,
    feature: Feature,
    example: _Example,
    settings: Mapping[str, Any],
    code: Sequence[str | Path],
) -> Array:
    from reelcache.pipelines.new_items import Extraction, rebuild_stages
    from reelcache.train.loop.machine import find_device

    name, _, start, end = example
    if data.stages[feature.stage].per != "media":
        raise UsageError(f"{feature.stage} is of texts, and {name} is a file.")
    stages = rebuild_stages(data.name, data.stages, [feature.stage], settings, code)
    annotations = Annotations("media", {name: Media(name, start=start, end=end)})
    found = Source(annotations, {name: MediaFiles(user_path(name))}, Path())
    row = Extraction(stages, {}, str(find_device("auto"))).rows(found)[feature.stage][name]
    if isinstance(row, Absent):
        raise UsageError(f"{name} has no {feature.stage}: {row.reason}. Try another --stage.")
    return row[feature.array]


def _nearest(
    data: Dataset, stage: str, query_D: Array, example: _Example | None, moments: bool, top: int
) -> tuple[Iterable[Match], int]:
    """Every row is compared. An example is no match of its own."""
    feature, own = _moments(data, stage), example if example and example.is_stored else None
    hidden = own.name if own and not (moments and own.start is not None) else None
    lengths = feature.lengths(feature.ids).tolist()
    ids = [id for id, length in zip(feature.ids, lengths, strict=True) if length and id != hidden]
    if moments and ids:
        _needed_times(data, feature, ids[0])
    if data.stages[stage].per == "media":
        _note_unsearched(data, len(feature), stage)
    also_whole, scores, cosines = bool(example) and not moments, [np.zeros(0, np.float32)], []
    with progress("Searching", len(ids), "items", transient=True) as advance:
        for means_BD, starts_B, cosines_M in scan(feature, ids, query_D, also_whole):
            best_B = np.maximum.reduceat(cosines_M, starts_B)
            scores.append(np.maximum(best_B, means_BD @ query_D) if also_whole else best_B)
            cosines += np.split(cosines_M, starts_B[1:]) if moments else []
            advance(len(best_B))
    scores_N = np.concatenate(scores).clip(-1, 1)
    order = np.argsort(-scores_N, kind="stable").tolist()
    if moments and ids:
        usual = float(np.quantile(np.concatenate(cosines), 0.25, overwrite_input=True))
        ranked = ((ids[n], cosines[n]) for n in order)
        return _apart(data, _best_stretches(data, feature, ranked, usual), own), len(ids)
    return [
        {"id": ids[n], "score": float(scores_N[n]), "time": _time(data, feature, ids[n], query_D)}
        for n in order[:top]
    ], len(ids)


def _note_unsearched(data: Dataset, searched: int, needed: str) -> None:
    if (left_out := len(data.catalog.media) - searched) > 0:
        notify(
            f"Not searched, for lack of {needed}: {left_out:,} of {left_out + searched:,} items."
        )


def _best_stretches(
    data: Dataset, feature: Feature, ranked: Iterable[tuple[str, Array]], usual: float
) -> Iterator[tuple[str, Stretch]]:
    """The items come best first, so one's times are read only when it is due."""
    begun: list[tuple[float, str, Stretch, Iterator[Stretch]]] = []  # a heap

    def advance(id: str, rest: Iterator[Stretch]) -> None:
        if stretch := next(rest, None):
            heapq.heappush(begun, (-stretch.score, id, stretch, rest))

    def down_to(score: float) -> Iterator[tuple[str, Stretch]]:
        while begun and begun[0][2].score >= score:
            _, id, stretch, rest = heapq.heappop(begun)
            yield id, stretch
            advance(id, rest)

    for id, cosines_M in ranked:
        yield from down_to(cosines_M.max())
        start = data.annotations.media[id].start or 0.0
        advance(id, stretches(cosines_M, _needed_times(data, feature, id), start, usual))
    yield from down_to(-math.inf)


def _apart(
    data: Dataset, found: Iterable[tuple[str, Stretch]], own: _Example | None
) -> Iterator[Match]:
    """Segments of one file may overlap. No match overlaps a better one, or the example."""
    media, taken = data.annotations.media, dict[str, list[tuple[float, float]]]()
    if own and (item := media.get(own.name)):
        start, end = (item.start, item.end) if own.start is None else (own.start, own.end)
        taken[item.path or item.id] = [(start or 0, end or math.inf)]
    for id, (score, start, end) in found:
        end = min(end, media[id].end or math.inf)
        spans = taken.setdefault(media[id].path or id, [])
        if not any(start < other_end and other_start < end for other_start, other_end in spans):
            spans.append((start, end))
            yield {"id": id, "score": score, "start": start, "end": end}


def _stages_of_words(data: Dataset, stage: str | None) -> list[str]:
    names = [name for name in data.stages if holds_captions(data.arrays(name))]
    if not names:
        raise UsageError(
            f"{data.name!r} has no transcript or captions. Extract them with --recipe modern "
            "--stages transcript, or import subtitles."
        )
    if stage and stage not in names:
        raise unknown("stage of words", stage, names)
    return [stage] if stage else names


def _saying(
    data: Dataset, stages: Sequence[str], said: str, moments: bool
) -> tuple[Iterable[Match], int]:
    """The words in their order score 1, also across lines; in any order in one line, 0.5."""
    if not (words := re.findall(r"\w+", _folded(said))):
        raise UsageError("Give --said some words.")
    patterns = [re.compile(_whole(part)) for part in (r"\W*".join(words), *words)]
    matches: list[Match] = []
    searched = set()
    for stage in stages:
        arrays = {name: data[f"{stage}.{name}"] for name in data.arrays(stage)}
        for id in data[stage].ids:
            searched.add(id)
            lines = captions_from_row({name: array[id] for name, array in arrays.items()})
            for score, own in _lines_with(patterns, lines):
                item, text = data.annotations.media[id], " ".join(line.text for line in own)
                start, end = own[0].start or item.start or 0.0, own[-1].end or item.end
                when = {"start": start, "end": end} if moments else {"time": start}
                matches.append({"id": id, "score": score, **when, "text": text})
    _note_unsearched(data, len(searched), " or ".join(stages))
    distinct: dict[object, Match] = {}
    for match in sorted(matches, key=lambda match: -match["score"]):
        distinct.setdefault((match["id"], match.get("start")), match)
    return distinct.values(), len(searched)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _whole(pattern: str) -> str:
    """Not as a part of a longer word."""
    edge = f"(?:(?<!{_SPACED})|(?!{_SPACED}))"
    return f"{edge}{pattern}{edge}"


def _lines_with(
    patterns: Sequence[re.Pattern[str]], lines: Sequence[Caption]
) -> Iterator[tuple[float, Sequence[Caption]]]:
    """`patterns` are the phrase and then each word."""
    texts, found = [_folded(line.text) for line in lines], set[int]()
    ends = list(accumulate(len(text) + 1 for text in texts))
    for phrase in patterns[0].finditer("\n".join(texts)):
        first, last = (bisect_right(ends, at) for at in (phrase.start(), phrase.end() - 1))
        found.update(range(first, last + 1))
        yield 1.0, lines[first : last + 1]
    for at, text in enumerate(texts):
        if at not in found and all(word.search(text) for word in patterns[1:]):
            yield 0.5, lines[at : at + 1]


def _moments(data: Dataset, stage: str) -> Feature:
    """A sound's main array is its mean, and its moments are its windows."""
    main = data[stage]
    return data[f"{stage}.windows"] if "windows" in data.arrays(stage) else main


def _stage_for_text(data: Dataset) -> str:
    for stage in _by_preference(data):
        if has_text_tower(data.stages[stage]) and len(data[stage]):
            return stage
    paths = [item.path or item.id for item in data.annotations.media.values()]
    is_sound = AUDIO_EXTENSIONS.issuperset(map(extension, paths))
    recipe, stage = ("pacs", "clap") if is_sound else ("modern", "appearance")
    where = "under another --name" if stage in data.stages else "under the same --name"
    has_words = any(holds_captions(data.arrays(name)) for name in data.stages)
    raise UsageError(
        f"No stage of {data.name!r} is from an image or sound model that also reads text, as "
        f"SigLIP, CLIP and CLAP do. Extract it with --recipe {recipe} --stages {stage} {where}, "
        f"or search {'its words with --said' if has_words else 'with --like'}."
    )


def _stage_for_example(data: Dataset, example: _Example) -> str:
    id, stages = example.name, _by_preference(data)
    if example.is_stored:
        stages = [stage for stage in stages if id in data[stage]]
    elif extension(id) in AUDIO_EXTENSIONS:
        stages.sort(key=lambda stage: data.stages[stage].modalities != ["audio"])
    for stage in stages:
        if has_vectors(_moments(data, stage)):
            return stage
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


def _time(data: Dataset, feature: Feature, id: str, query_D: Array) -> float | None:
    if (times_M := _times(data, feature, id)) is None:
        return None
    [batch] = scan(feature, [id], query_D)
    return round(float(times_M[batch.cosines_M.argmax()]), 3)


def _needed_times(data: Dataset, feature: Feature, id: str) -> Array:
    if (times_M := _times(data, feature, id)) is None:
        raise UsageError(
            f"The rows of {feature.stage} have no times, so they have no stretches. Name another "
            "--stage, or search whole items."
        )
    return times_M


def _times(data: Dataset, feature: Feature, id: str) -> Array | None:
    """Of each moment, in seconds from the start of the file. A clip or a sound has its middle."""
    if "times" not in data.arrays(feature.stage):
        return None
    times = data[f"{feature.stage}.times"][id].astype(np.float64)
    moments = (*feature.lengths([id]).tolist(), *(size or 0 for size in feature.shape[1:]))[:-1]
    if times.shape == (*moments, 2):
        times = times.mean(-1)
    elif times.shape == moments[1:] != ():  # one entry for each object, at each time
        times = np.broadcast_to(times, moments)
    return times.ravel() if times.size == math.prod(moments) else None
