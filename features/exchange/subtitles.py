"""Reads SubRip and WebVTT files, with FFmpeg, as the transcripts of their videos."""

import html
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from unicodedata import normalize

from reelcache.features.annotations import Source
from reelcache.features.captions import TRANSCRIPT, Caption, captions_to_row
from reelcache.features.common.documents import read_text
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.media_files import (
    SUBTITLE_EXTENSIONS,
    extension,
    is_media,
    names,
    without_extension,
)
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.datasets.files import walk
from reelcache.features.exchange.captions import FileNames, file_of, segment_picker
from reelcache.features.exchange.incoming import Arrival, Incoming, StagePlan

_IDENTITY = {"imported": "subtitles"}

_CLOCK = r"\d+:\d\d?[:.]\d[\d:.,]*"
_TIMING = re.compile(rf"\s*-?{_CLOCK}\s*(?:-->|\S{{0,3}}\s*{_CLOCK})|.*-->\s*{_CLOCK}")
_MARK = re.compile("\x1f(\\d+)\x1f")
_STYLING = re.compile(
    r"<rt>[^<]*|</?(?:[ibuscv]|br|font|lang|ruby|rt|span)(?:[ ./][^<>]*)?>"
    r"|<\d+:[\d:.]+>|\{\\[^{}]*\}",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&#?\w+;")
_NAME_TAG = re.compile(r"[A-Za-z]{2,}(?:[-_]\w+)*")  # en, pt-BR, English, forced
_INSTANT = 0.05  # seconds
_OVERRUN = 1.0  # seconds by which a line may begin after the file's end


def find(paths: Iterable[Path]) -> dict[Path, str]:
    """The subtitle files among these and below these folders, with their names from there."""
    found: dict[Path, str] = {}
    for path in paths:
        below = {path / name: name for name in walk(path).others} if path.is_dir() else {}
        found = (below or {path: path.name}) | found
    return {path: name for path, name in found.items() if extension(name) in SUBTITLE_EXTENSIONS}


def read(
    files: Mapping[Path, str],
    source: Source,
    language: str | None,
    end_of: Callable[[Path], float | None],
) -> Incoming:
    """A segment gets the lines that overlap it. An item without a file keeps what it has."""
    owned, ignored = _by_video(files, source, language)
    if not owned:
        raise UsageError(
            f"No subtitles{f' in the language {language}' * bool(language)} belong to a video of "
            f"the source ({some(source.annotations.media, 3)}); there are "
            f"{some(sorted(files.values()), 3)}. Those of film.mp4 are named film.srt or "
            "film.en.vtt, and lie beside it or in a folder of their own that is given as FILES."
        )
    items = defaultdict(list)
    for id, item in source.annotations.media.items():
        items[file_of(item)].append((id, item))
    chosen = {file: _only(file, paths) for file, paths in owned.items()}

    def arrivals() -> Iterator[Arrival]:
        for file, own in items.items():
            if file not in chosen:
                lack = Absent("it has no subtitles")
                yield from (Arrival(TRANSCRIPT, id, lack) for id, _ in own)
                continue
            video = source.files[own[0][0]].video if own[0][0] in source.files else None
            try:
                pick = segment_picker(_within(chosen[file], end_of(video) if video else None))
            except UsageError as error:
                yield from (Arrival(TRANSCRIPT, id, Failure(str(error))) for id, _ in own)
            else:
                yield from (Arrival(TRANSCRIPT, id, captions_to_row(pick(m))) for id, m in own)

    plan = StagePlan("media", _IDENTITY, {}, list(source.annotations.media))
    left_out = f"Subtitles of no video of the source are left out: {some(ignored, 3)}."
    notes = [left_out] if ignored else []
    return Incoming(Path("subtitles"), {TRANSCRIPT: plan}, arrivals(), [], notes, is_partial=True)


def _by_video(
    files: Mapping[Path, str], source: Source, language: str | None
) -> tuple[dict[str, list[Path]], list[str]]:
    """Each video's files, and the names of those that belong to none."""
    real, by_name = cache(os.path.realpath), FileNames(source.annotations)
    beside = defaultdict(set)
    for id, located in source.files.items():
        if video := located.video:
            for name in _spellings(video.name):
                beside[real(video.parent), name].add(file_of(source.annotations.media[id]))
    media_in = cache(
        lambda folder: {s for n in names(folder) if is_media(n) for s in _spellings(n)}
    )

    def owners(path: Path, name: str) -> tuple[set[str], list[str]]:
        """And the tags between the video's name and the extension."""
        name, tags = normalize("NFC", name.rpartition(".")[0]), list[str]()
        while True:
            last, neighbours = name.rpartition("/")[2], media_in(path.parent)
            found = beside.get((real(path.parent), last), set())
            if not (found or neighbours) and len(found := by_name.named(name)) > 1:
                raise UsageError(
                    f"{path} could be for any of {some(sorted(found))}. Move it there."
                )
            name, dot, tag = name.rpartition(".")
            if found or last in neighbours or not (dot and _NAME_TAG.fullmatch(tag)):
                return found, tags
            tags.append(tag.lower().replace("_", "-"))

    ranked: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    ignored, wanted = [], (language or "").lower().replace("_", "-")
    for path, name in sorted(files.items()):
        videos, tags = owners(path, name)
        ignored += [] if videos else [name]
        fits = [not wanted or tags == [wanted], any(f"{t}-".startswith(f"{wanted}-") for t in tags)]
        for file in videos if any(fits) or not tags else ():
            ranked[file][[*fits, True].index(True)].append(path)
    return {video: by_rank[min(by_rank)] for video, by_rank in ranked.items()}, ignored


def _spellings(name: str) -> set[str]:
    return {normalize("NFC", each) for each in (name, without_extension(name))}


def _only(video: str, paths: list[Path]) -> Path:
    if any(read_lines(path) != read_lines(paths[0]) for path in paths[1:]):
        raise UsageError(
            f"{video} has different subtitles: {some([path.name for path in paths])}. Choose with "
            "--language, as in --language en, or name the files to import."
        )
    return paths[0]


def _within(path: Path, end: float | None) -> list[Caption]:
    lines = read_lines(path)
    if end is None:
        return lines
    if late := [line.start for line in lines if (line.start or 0) > end + _OVERRUN]:
        raise UsageError(
            f"{path} has a line at {late[-1]:.1f} s, but its video ends at {end:.1f} s. It may be "
            f"for another cut; if not, remove the last {len(late):,} of its {len(lines):,} lines."
        )
    return lines


def read_lines(path: Path) -> list[Caption]:
    """Without styling. Automatic subtitles scroll, and what they repeat for that is left out."""
    lines: list[Caption] = []
    shown, shown_until = list[str](), -1.0
    for start, end, payload in _cues(path):
        plain = _STYLING.sub(lambda tag: "\n" * tag[0].lower().startswith("<br"), payload)
        plain = _ENTITY.sub(lambda entity: html.unescape(entity[0]), plain)
        new = rows = [" ".join(row.split()) for row in plain.split("\n") if row.strip()]
        if abs(start - shown_until) <= _INSTANT:
            most = len(rows) if end - start <= _INSTANT else len(rows) - 1
            new = rows[max((n for n in range(1, most + 1) if rows[:n] == shown[-n:]), default=0) :]
        shown, shown_until = rows, end
        if new and end > start and (line := Caption(" ".join(new), start, end)) not in lines[-1:]:
            lines.append(line)
    return lines


def _cues(path: Path) -> list[tuple[float, float, str]]:
    """FFmpeg passes over what it cannot read. So each cue is marked, and must come back."""
    import av

    is_web, cues = extension(path.name) == ".vtt", []
    rows = re.split("\r*\n|\r", read_text(path).replace("\x1f", "").replace("\ufeff", ""))
    if "\0" in rows[0]:
        raise UsageError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    unread = {number for number, row in enumerate(rows, 1) if _TIMING.match(row)}
    if not unread and not rows[0].startswith("WEBVTT"):
        raise UsageError(
            f"{path} has no subtitles, with times such as 00:00:01.000 --> 00:00:02.500."
        )
    marked = (f"{row}\n\x1f{n}\x1f" if n in unread else row for n, row in enumerate(rows, 1))
    text = io.BytesIO("\n".join([*marked, ""]).lstrip().encode())
    with av.open(text, "r", format="webvtt" if is_web else "srt") as file:
        for packet in file.demux():
            payload, duration = bytes(packet).decode(errors="replace"), packet.duration or 0
            if (mark := _MARK.match(payload)) and packet.pts is not None:
                unread -= {int(mark[1])} if min(packet.pts, duration) >= 0 else set()
                start, end = packet.pts / 1000, (packet.pts + duration) / 1000
                cues.append((start, end, payload[mark.end() :]))
    if unread:
        form = "00:00:01.000 --> 00:00:02.500" if is_web else "00:00:01,000 --> 00:00:02,500"
        raise UsageError(
            f"{path}, line {min(unread)}: cannot read {rows[min(unread) - 1][:60]!r}. Write a "
            f"start and a later end as {form}, with empty lines between subtitles only."
        )
    return cues
