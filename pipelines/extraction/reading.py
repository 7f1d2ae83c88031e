"""Before any work: how a source was understood, and whether its times fit its files."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from reelcache.features.annotations import Source
from reelcache.features.common.errors import MediaError, UsageError, some
from reelcache.features.datasets import dataset_kind

_SAMPLED_FILES = 9
_CUT_TOLERANCE = 0.5  # seconds: a clip that was cut at key frames is a little off
_Span = tuple[float, float]


def describe(source: Source) -> Iterator[str]:
    """The task, the columns, the splits, the classes or choices, and one row."""
    annotations = source.annotations
    kind, rows = dataset_kind(annotations.kind), list(annotations.questions.values())
    title, files = f"{kind.title}, " * bool(kind.title), len(annotations.media)
    found = f", {len(source.files):,} found" * bool(source.columns or source.files)
    yield f"Task:    {title}{kind.task.description} ({files:,} items{found})"
    if source.columns:
        pairs = (ours if ours == its else f"{ours}={its}" for ours, its in source.columns)
        yield f"Columns: {', '.join(pairs)}"
    if splits := Counter(row.split or "yet to be split" for row in rows):
        yield f"Rows:    {', '.join(f'{count:,} {split}' for split, count in splits.items())}"
    classes = Counter(name for row in rows for name in row.labels or (row.label,) if name)
    if classes:
        commonest = (f"{name[:40]!r} ({count:,})" for name, count in classes.most_common())
        yield f"Classes: {len(classes):,}: {some(commonest)}"
    if numbers := [row.target for row in rows if row.target is not None]:
        yield f"Targets: from {min(numbers):g} to {max(numbers):g}"
    if counts := sorted({len(row.choices) for row in rows} - {0}):
        right = Counter(row.answer for row in rows)
        answers = ", ".join(f"{right[place]:,}" for place in range(counts[-1]))
        yield f"Choices: {' or '.join(map(str, counts))}; right at each position: {answers}"
    for row in (rows or annotations.unlisted())[:1]:
        cells = row.cells(annotations.media)
        if row.answer is not None:
            cells["answer"] = (row.choices or row.media)[row.answer]
        yield f"First:   {', '.join(f'{name}={value!r:.200}' for name, value in cells.items())}"


def check_times(source: Source) -> None:
    """Refuses times that cannot be meant as seconds within these files. It opens only a few."""
    spans: dict[Path, set[_Span]] = defaultdict(set)
    for id, found in source.files.items():
        if found.video and (item := source.annotations.media[id]).end:
            spans[found.video].add((item.start or 0, item.end))
    headings = dict(source.columns)

    lone = {path: min(each) for path, each in spans.items() if len(each) == 1 and min(each)[0]}
    if fact := _true_of_most(lone, _is_cut):
        options = "--column segment=" if "segment" in headings else "--column start= --column end="
        raise UsageError(
            f"{fact} So the files seem to be cut already. Take them whole with {options} "
            "(if they are not cut, correct the ends that lie beyond them)."
        )
    middle = {path: sorted(each)[(len(each) - 1) // 2] for path, each in spans.items()}
    whole = {path: (a, b) for path, (a, b) in middle.items() if a % 1 == b % 1 == 0 and b - a > 99}
    if fact := _true_of_most(whole, _is_in_milliseconds):
        names = [name for name in ("start", "end", "duration") if name in headings]
        options = " ".join(f"--column '{name}={{{headings[name]}}}ms'" for name in names)
        raise UsageError(
            f"{fact} Times are read as seconds, so these lie outside it. If they are milliseconds, "
            f"as pandas writes durations to JSON, give {options or 'each its unit, as in 500ms'}."
        )


def _is_cut(seconds: float, start: float, end: float) -> bool:
    return abs(seconds - (end - start)) <= min(_CUT_TOLERANCE, start / 4)


def _is_in_milliseconds(seconds: float, start: float, end: float) -> bool:
    return 20 * seconds < end and start < 1000 * seconds


def _true_of_most(spans: Mapping[Path, _Span], holds: Callable[[float, float, float], bool]) -> str:
    """An example, if it holds of most files in an even sample."""
    paths = list(spans)[:: math.ceil(len(spans) / _SAMPLED_FILES) or 1]
    lengths = {path: seconds for path in paths if (seconds := _duration(path))}
    found = [path for path, seconds in lengths.items() if holds(seconds, *spans[path])]
    if 2 * len(found) <= len(lengths):
        return ""
    start, end = spans[path := found[0]]
    return f"{path.name} lasts {lengths[path]:.2f} s, and its row says {start:.10g} to {end:.10g}."


def _duration(path: Path) -> float | None:
    """As its header says. A file that cannot be opened gets its reason when it is decoded."""
    from reelcache.extract.media.container import ffmpeg_errors, open_media

    with suppress(MediaError), ffmpeg_errors(), open_media(path) as container:
        return container.duration and container.duration / 1e6
    return None
