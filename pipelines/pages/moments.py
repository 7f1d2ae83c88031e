"""Pages of what happens when: a timeline of classes, and the matches of a search."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from reelcache.extract.items import span_of
from reelcache.extract.media.pool import DecoderPool
from reelcache.features.annotations import Media
from reelcache.features.common.rows import Absent
from reelcache.features.store import Dataset
from reelcache.pipelines.pages.rendering import page_path, write_page
from reelcache.pipelines.pages.stills import Strip, VideoFolder, plain_stills

_MAX_RECORDINGS, _MAX_LANES, _MAX_EVENTS = 20, 12, 200
_FILM_STILLS, _MATCH_STILLS, _MAX_MATCHES = 8, 4, 100


class Recording(NamedTuple):
    file: Path
    windows: Sequence[Mapping[str, Any]]  # as `predict` writes them
    events: Sequence[Mapping[str, Any]]


class Lane(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # seconds, and heights from 0 to 1
    range: str = ""


def write_timeline(
    page: Path, model: str, recordings: Sequence[Recording], notices: Sequence[str]
) -> None:
    if len(recordings) > _MAX_RECORDINGS:
        notices = [*notices, f"These are the first {_MAX_RECORDINGS} of {len(recordings):,}."]
    with DecoderPool() as pool:
        shown = []
        for file, windows, events in recordings[:_MAX_RECORDINGS]:
            span, id = (windows[0]["start"], windows[-1]["end"]), windows[0]["video"]
            strip = Strip(pool, id, file, plain_stills(_FILM_STILLS), longest=240, span=span)
            question, link = windows[0].get("question"), _link(page, file)
            shown.append((strip, question, link, span, _lanes(windows, events), events))
        values = {"model": model, "recordings": shown, "max_events": _MAX_EVENTS}
        write_page(page, "timeline.html", **values, notices=notices)


class MatchesPage:
    """Making one refuses a wrong name or folder, before anything is searched."""

    def __init__(self, out: str | Path, data: Dataset, videos: str | Path | None) -> None:
        self._page, self._data, self._folder = page_path(out), data, VideoFolder(data, videos)

    def write(self, query: str, result: Mapping[str, Any]) -> None:
        notices = [f"These are the best {_MAX_MATCHES}."] * (len(result["matches"]) > _MAX_MATCHES)
        with DecoderPool() as pool:
            shown = []
            for match in result["matches"][:_MAX_MATCHES]:
                id, start = match["id"], match.get("start", match.get("time"))
                file, item = self._folder.find(id), self._data.annotations.media.get(id, Media(id))
                span, count = span_of(item), _MATCH_STILLS
                if "start" in match:
                    span = start, match["end"]
                elif start:  # the one frame of its best moment
                    span, count = (start, start + 0.01), 1
                strip = Strip(pool, id, file, plain_stills(count), span=span)
                shown.append((match, start, strip, _link(self._page, file)))
            values = {"query": query, "dataset": self._data.name, "result": result}
            write_page(self._page, "matches.html", **values, matches=shown, notices=notices)


def _link(page: Path, file: Path | Absent) -> str:
    """From the page's folder, so that the two can move together. A folder of frames has none."""
    if isinstance(file, Absent) or not file.is_file():
        return ""
    return "./" + quote(os.fsencode(os.path.relpath(file.resolve(), page.parent.resolve())))


def _lanes(windows: Sequence[Mapping[str, Any]], events: Sequence[Mapping[str, Any]]) -> list[Lane]:
    """The classes that have the most time, then the likeliest. A number has one lane."""
    middles = [(row["start"] + row["end"]) / 2 for row in windows]
    if "choices" not in windows[0]:
        values = [row["prediction"] for row in windows]
        low, high = min(values), max(values)
        heights = [(value - low) / (high - low or 1) for value in values]
        return [
            Lane("prediction", list(zip(middles, heights, strict=True)), f"{low:g} to {high:g}")
        ]
    shares = [dict(zip(row["choices"], row["probabilities"], strict=True)) for row in windows]
    ranks: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for name, share in (pair for own in shares for pair in own.items()):
        ranks[name][1] = max(ranks[name][1], share)
    for event in events:
        ranks[event["prediction"]][0] += event["end"] - event["start"]
    return [
        Lane(name, [(at, own.get(name, 0)) for at, own in zip(middles, shares, strict=True)])
        for name in sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MAX_LANES]
    ]
