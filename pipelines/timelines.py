"""Recordings cut into windows for `predict`, and the windows' answers merged into events."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from reelcache.extract.extractors.frames import ReadsClips
from reelcache.extract.items import span_of
from reelcache.extract.media.container import ffmpeg_errors
from reelcache.extract.media.packets import NoStreamError, PacketIndex
from reelcache.extract.media.pool import usable_cores
from reelcache.extract.media.readers.opening import open_reader
from reelcache.extract.media.requests import Span
from reelcache.extract.media.sampling import WINDOW_SLACK, Shared, Windows
from reelcache.extract.media.spans import shared_clips
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.annotations import Media, MediaFiles, Source
from reelcache.features.common.errors import MediaError, UsageError
from reelcache.features.common.media_files import AUDIO_EXTENSIONS, extension
from reelcache.features.common.rows import Absent, Array, Failure
from reelcache.pipelines.extraction.plan import recorded_revisions
from reelcache.train.data.batches import Stored

_SHORTEST, _MAX_WINDOWS = 0.01, 100_000  # seconds; of one recording
_MIN_FRAMES = 4  # of a window, for zero-shot


def checked_windows(length: float, hop: float | None) -> Windows:
    windows = Windows(length, length if hop is None else hop)
    if not all(_SHORTEST <= seconds < math.inf for seconds in (windows.length, windows.hop)):
        raise UsageError(f"--window and --hop are seconds, and at least {_SHORTEST}.")
    return windows


def zero_shot_fps(windows: Windows) -> float:
    """The lowest rate from 1 at which windows have enough frames, and share them."""
    step = min(windows.hop, windows.length)
    return min(math.ceil(step * max(1, _MIN_FRAMES / windows.length) - 1e-9) / step, 240)


class _Clock(NamedTuple):
    end: float  # of the picture, or without one of the sound
    times_T: Array  # of the frames


class Window(NamedTuple):
    recording: Media
    start: float
    end: float


class Timeline:
    """A source's items as windows: each a segment, as a table would name it."""

    def __init__(self, found: Source, windows: Windows) -> None:
        self._found, self._windows, annotations = found, windows, found.annotations
        self.windows: dict[str, Window] = {}  # by the segment's id
        self._failures: dict[str, str] = {}  # by question
        self.by_recording: dict[str, list[str]] = {}  # the ids of each question's windows
        with ThreadPoolExecutor(usable_cores()) as pool:
            files = dict.fromkeys(found.files.values())
            self._clocks = dict(zip(files, pool.map(_clock_of, files), strict=True))
        questions, media = {}, {}
        for question in annotations.questions.values():
            item = annotations.media[question.media[0]]
            spans = self._spans(item, self._clocks.get(found.files.get(item.id, MediaFiles())))
            if isinstance(spans, str):
                self._failures[question.id] = f"{item.id} {spans}"
                continue
            for start, end in spans:
                id = segment_id(item.id, start, end)
                asked = question._replace(id=segment_id(question.id, start, end), media=(id,))
                media[id] = item._replace(id=id, start=start, end=end)
                questions[asked.id], self.windows[id] = asked, Window(item, start, end)
                self.by_recording.setdefault(question.id, []).append(asked.id)
        if not questions:
            raise UsageError(f"{next(iter(self._failures.values()))}.")
        self.source = replace(
            found,
            annotations=replace(annotations, media=media, questions=questions),
            files={id: found.files[window.recording.id] for id, window in self.windows.items()},
        )

    def _spans(self, item: Media, clock: _Clock | str | None) -> list[tuple[float, float]] | str:
        if not isinstance(clock, _Clock):
            return clock or "is not there"
        start, end, windows = item.start or 0.0, min(item.end or math.inf, clock.end), self._windows
        if (seconds := end - start) < (1 - WINDOW_SLACK) * windows.length:
            return (
                f"lasts {max(seconds, 0):.2f} s, less than a window of {windows.length:g} s. Give "
                "a shorter --window, or none to label it whole"
            )
        if seconds / windows.hop > _MAX_WINDOWS:
            return f"would have over {_MAX_WINDOWS:,} windows. Give a longer --hop"
        return windows.spans(start, end)

    def shared_stages(self, stages: Mapping[str, Stage]) -> dict[str, Stage]:
        """Those that read clips, changed so that a recording's row serves all its windows.

        It holds each frame that some window takes, or each clip if the network takes whole clips.
        """
        length, hop = self._windows.length, self._windows.hop
        read, specs = {name for stage in stages.values() for name in stage.inputs}, {}
        for name, stage in stages.items() if hop < length else ():
            is_plain = not (name in read or stage.inputs or "source" in stage.identity)
            if is_plain and isinstance(extractor := stage.extractor(), ReadsClips):
                frames = 1 if extractor.takes_single_frames else extractor.frames
                windows = (length, hop, extractor.frames)
                specs[name] = {**stage.recipe, "frames": frames, "windows": windows}
        return resolve_stages(specs, recorded_revisions(stages.values()), own_code=False)

    def places(self, stage: Stage, recording: Media) -> dict[Span, Array]:
        """Of each window's clips or frames, in the recording's row of a shared stage."""
        shared = cast(Shared, cast(ReadsClips, stage.extractor()).sampling())
        clock = cast(_Clock, self._clocks[self._found.files[recording.id]])
        return shared_clips(shared, span_of(recording), clock.times_T, clock.end)[1]

    def with_failures(self, of_windows: Mapping[str, str]) -> dict[str, str]:
        """A recording all of whose windows fail alike, as a film without sound may, fails once."""
        failures = dict(of_windows)
        for question, ids in self.by_recording.items():
            if all(id in failures for id in ids):
                segments = [self.source.annotations.questions[id].media[0] for id in ids]
                own = zip(ids, segments, strict=True)
                reasons = {failures[id].removeprefix(segment) for id, segment in own}
                if len(reasons) == 1:
                    for id in ids:
                        del failures[id]
                    failures[question] = self.windows[segments[0]].recording.id + reasons.pop()
        return failures | self._failures

    @property
    def recordings(self) -> Source:
        """The items that have windows, whole."""
        return _only(self._found, dict.fromkeys(w.recording.id for w in self.windows.values()))

    def windows_of(self, recordings: Collection[str]) -> Source:
        ids = [id for id, window in self.windows.items() if window.recording.id in recordings]
        return _only(self.source, ids)


def _only(source: Source, ids: Iterable[str]) -> Source:
    media = {id: source.annotations.media[id] for id in ids}
    annotations = replace(source.annotations, media=media, questions={})
    return replace(source, annotations=annotations, files={id: source.files[id] for id in media})


class SharedRows:
    """The windows' rows, from their recordings'. Where one of those failed, they are `alone`."""

    def __init__(self, timeline: Timeline, stage: Stage, whole: Stored, alone: Stored) -> None:
        self._windows, self._alone = timeline.windows, alone
        self._gaps = whole.gaps({window.recording.id for window in self._windows.values()})
        self._row = lru_cache(1)(lambda id: whole.concatenated([id]))
        self._places = lru_cache(1)(lambda recording: timeline.places(stage, recording))

    def concatenated(self, ids: Sequence[str]) -> Array:
        return np.concatenate([self._read(id) for id in ids])

    def lengths(self, ids: Sequence[str]) -> Array:
        return np.array([self._length(id) for id in ids], np.int64)

    def gaps(self, ids: Iterable[str]) -> Mapping[str, Absent | Failure]:
        return self._alone.gaps(id for id in ids if self._windows[id].recording.id in self._gaps)

    def _length(self, id: str) -> int:
        recording, start, end = self._windows[id]
        if recording.id in self._gaps:
            return int(self._alone.lengths([id])[0])
        return len(self._places(recording)[start, end])

    def _read(self, id: str) -> Array:
        recording, start, end = self._windows[id]
        if recording.id in self._gaps:
            return self._alone.concatenated([id])
        row, places = self._row(recording.id), self._places(recording)[start, end]
        own: Array = row[places, 0] if places.ndim == 2 else row[places]  # frames, or clips
        return own


def segment_id(id: str, start: float, end: float) -> str:
    return f"{id.rpartition('#t=')[0] or id}#t={start:.15g},{end:.15g}"


def main_file(files: MediaFiles) -> Path:
    return files.video or files.audio or files.image or Path()


def _clock_of(files: MediaFiles) -> _Clock | str:
    """Or why it is not known."""
    path = main_file(files)
    try:
        with ffmpeg_errors():
            if extension(path.name) not in AUDIO_EXTENSIONS:
                with suppress(NoStreamError), closing(open_reader(path)) as reader:
                    return _Clock(float(reader.end), reader.times)
            index = PacketIndex(path, "audio")
            with index.container, closing(index.read()) as packets:
                deque(packets, maxlen=0)
            return _Clock(float(index.file_end or 0), np.zeros(0))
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
