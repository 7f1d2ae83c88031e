"""Recordings cut into windows for `predict`, and the windows' answers merged into events."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelcache.extract.media.container import ffmpeg_errors
from reelcache.extract.media.packets import NoStreamError, PacketIndex
from reelcache.extract.media.pool import usable_cores
from reelcache.extract.media.readers.opening import open_reader
from reelcache.extract.media.sampling import Rate
from reelcache.extract.stages import Stage
from reelcache.features.annotations import Media, MediaFiles, Source
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.media_files import AUDIO_EXTENSIONS, extension
from reelcache.features.common.rows import Absent, Array, Failure
from reelcache.train.data.batches import Stored

_SHORTEST, _MAX_WINDOWS = 0.01, 100_000  # seconds; of one recording
_SLACK = 0.1  # of a window: a rest that is shorter gets none of its own
_MIN_FRAMES = 4  # of a window, for zero-shot


@dataclass(frozen=True)
class Windows:
    length: float
    hop: float

    def __post_init__(self) -> None:
        if not all(_SHORTEST <= seconds < math.inf for seconds in (self.length, self.hop)):
            raise UsageError(f"--window and --hop are seconds, and at least {_SHORTEST}.")

    @property
    def fps(self) -> float:
        """The lowest rate from 1 at which windows have enough frames, and share them."""
        step = min(self.hop, self.length)
        return min(math.ceil(step * max(1, _MIN_FRAMES / self.length) - 1e-9) / step, 240)

    def spans(self, start: float, end: float) -> list[tuple[float, float]]:
        """The last ends with the recording, and may be shorter."""
        last = end - _SLACK * self.length
        count = min(last - start - self.length + self.hop, last - start) / self.hop
        return [
            (round(begins, 6), round(min(begins + self.length, end), 6))
            for begins in (start + self.hop * np.arange(max(math.ceil(count), 1))).tolist()
        ]


class Window(NamedTuple):
    recording: Media
    start: float
    end: float


class Timeline:
    """A source's items as windows: each a segment, as a table would name it."""

    def __init__(self, found: Source, windows: Windows) -> None:
        self._found, self._windows, annotations = found, windows, found.annotations
        self.windows: dict[str, Window] = {}  # by the segment's id
        self.failures: dict[str, str] = {}  # by question
        self.by_recording: dict[str, list[str]] = {}  # the ids of each question's windows
        with ThreadPoolExecutor(usable_cores()) as pool:
            files = dict.fromkeys(found.files.values())
            ends = dict(zip(files, pool.map(_end_of, files), strict=True))
        questions, media = {}, {}
        for question in annotations.questions.values():
            item = annotations.media[question.media[0]]
            spans = self._spans(item, ends.get(found.files.get(item.id, MediaFiles())))
            if isinstance(spans, str):
                self.failures[question.id] = f"{item.id} {spans}"
                continue
            for start, end in spans:
                id = segment_id(item.id, start, end)
                asked = question._replace(id=segment_id(question.id, start, end), media=(id,))
                media[id] = item._replace(id=id, start=start, end=end)
                questions[asked.id], self.windows[id] = asked, Window(item, start, end)
                self.by_recording.setdefault(question.id, []).append(asked.id)
        if not questions:
            raise UsageError(f"{next(iter(self.failures.values()))}.")
        self.source = replace(
            found,
            annotations=replace(annotations, media=media, questions=questions),
            files={id: found.files[window.recording.id] for id, window in self.windows.items()},
        )

    def _spans(self, item: Media, file_end: float | str | None) -> list[tuple[float, float]] | str:
        if not isinstance(file_end, float):
            return file_end or "is not there"
        start, windows = item.start or 0.0, self._windows
        seconds = min(item.end or math.inf, file_end) - start
        if seconds < (1 - _SLACK) * windows.length:
            return (
                f"lasts {max(seconds, 0):.2f} s, less than a window of {windows.length:g} s. Give "
                "a shorter --window, or none to label it whole"
            )
        if seconds / windows.hop > _MAX_WINDOWS:
            return f"would have over {_MAX_WINDOWS:,} windows. Give a longer --hop"
        return windows.spans(start, start + seconds)

    def shared_stages(self, stages: Mapping[str, Stage]) -> dict[str, Rate]:
        """Those whose windows' rows are stretches of the whole recording's, with their rates.

        That holds for single frames at a fixed rate, if every window begins on that grid.
        """
        hop, read = self._windows.hop, {name for s in stages.values() for name in s.inputs}
        return {
            name: Rate(fps)
            for name, stage in stages.items()
            if stage.identity["extractor"] == "appearance" and "source" not in stage.identity
            if (fps := stage.recipe.get("fps")) and name not in read
            if hop <= self._windows.length and math.isclose(hop * fps, round(hop * fps))
        }

    @property
    def recordings(self) -> Source:
        """The items that have windows, whole."""
        media = {window.recording.id: window.recording for window in self.windows.values()}
        annotations = replace(self._found.annotations, media=media, questions={})
        return replace(
            self._found, annotations=annotations, files={i: self._found.files[i] for i in media}
        )


class Stretches:
    """The windows' parts of their recordings' rows."""

    def __init__(self, whole: Stored, windows: Mapping[str, Window], rate: Rate) -> None:
        self._whole, self._windows, self._rate = whole, windows, rate
        self._row = lru_cache(1)(lambda id: whole.concatenated([id]))

    def concatenated(self, ids: Sequence[str]) -> Array:
        parts = (self._row(self._windows[id].recording.id)[self._entries(id)] for id in ids)
        return np.concatenate([part.copy() for part in parts])  # a view would keep its whole row

    def lengths(self, ids: Sequence[str]) -> Array:
        return np.array([part.stop - part.start for part in map(self._entries, ids)], np.int64)

    def gaps(self, ids: Iterable[str]) -> dict[str, Absent | Failure]:
        owners = {id: self._windows[id].recording.id for id in ids}
        gaps = self._whole.gaps(set(owners.values()))
        return {id: gaps[owner] for id, owner in owners.items() if owner in gaps}

    def _entries(self, id: str) -> slice:
        recording, start, end = self._windows[id]
        count = int(self._whole.lengths([recording.id])[0])
        first = min(round((start - (recording.start or 0)) * self._rate.fps), count - 1)
        return slice(first, min(first + len(self._rate.moments(start, end)), count))


def segment_id(id: str, start: float, end: float) -> str:
    return f"{id.rpartition('#t=')[0] or id}#t={start:.15g},{end:.15g}"


def main_file(files: MediaFiles) -> Path:
    return files.video or files.audio or files.image or Path()


def _end_of(files: MediaFiles) -> float | str:
    """When the picture ends, or without one the sound; or why that is not known."""
    path = main_file(files)
    try:
        with ffmpeg_errors():
            if extension(path.name) not in AUDIO_EXTENSIONS:
                with suppress(NoStreamError), closing(open_reader(path)) as reader:
                    return float(reader.end)
            index = PacketIndex(path, "audio")
            with index.container, closing(index.read()) as packets:
                deque(packets, maxlen=0)
            return float(index.file_end or 0)
    except MediaError as error:
        return str(error)


def merge_events(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """One recording's windows in order, as runs of one answer. Overlaps are split in the middle."""
    edges = [[row["start"], row["end"]] for row in rows]
    for before, after in pairwise(edges):
        if after[0] < before[1] + 1e-5:
            before[1] = after[0] = round((before[1] + after[0]) / 2, 6)
    runs: dict[str, list[tuple[list[float], list[float]]]] = defaultdict(list)  # span and shares
    for row, (start, end) in zip(rows, edges, strict=True):
        said, shares = (
            row["prediction"],
            dict(zip(row["choices"], row["probabilities"], strict=True)),
        )
        for name in said if isinstance(said, list) else [said]:
            if not (runs[name] and runs[name][-1][0][1] == start):
                runs[name].append(([start, end], []))
            runs[name][-1][0][1] = end
            runs[name][-1][1].append(shares[name])
    about = {key: rows[0][key] for key in ("video", "question") if key in rows[0]}
    events = [
        {
            "id": segment_id(rows[0]["id"], start, end),
            **about,
            "start": start,
            "end": end,
            "prediction": name,
            "probability": round(float(np.mean(own)), 6),
        }
        for name, found in runs.items()
        for (start, end), own in found
    ]
    return sorted(events, key=lambda event: event["start"])
