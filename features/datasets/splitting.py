"""Splits rows so that no video is on both sides, and names splits."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from reelcache.features.common.documents import loose
from reelcache.features.common.hashing import DIGEST_LENGTH, digest_bytes
from reelcache.features.datasets.files import without_extension
from reelcache.features.tasks.table import Record, Table

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_VAL_SHARE = 0.2


def split_in_name(path: Path) -> str | None:
    """The split that a name such as nextqa_val.csv or bert_ft_val.h5 gives away."""
    words = re.findall("[a-z]+", path.stem.lower())
    named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return named.pop() if len(named) == 1 else None


def assign_splits(
    table: Table, videos: Sequence[tuple[str, ...]], file_split: str | None
) -> tuple[list[str | None], list[str]]:
    """Each record's split, or None if it fits neither side, and what the user should hear."""
    if "split" in table.columns:
        return [_written_split(table, record) for record in table.records], []
    if file_split:
        return [file_split] * len(videos), []
    # `clip` and `Clip.mp4` may well be one file.
    sides = hold_out(
        [tuple(loose(without_extension(v)) for v in row) for row in videos], _VAL_SHARE
    )
    note = f"{table.path.name} has no split column, so it is split by video: "
    note += f"{sides.count(False):,} questions to train and {sides.count(True):,} to val."
    if None in sides:
        note += f" {sides.count(None):,} more pair a video of each side, and are left out."
    elif True not in sides:
        note += " Its questions share too many videos to hold any out."
    return [None if side is None else "val" if side else "train" for side in sides], [note]


def _written_split(table: Table, record: Record) -> str:
    written = record.cells["split"]
    if written.lower() not in SPLIT_NAMES:
        raise table.error(record, f"its split is {written!r}. Write train, val or test.")
    return SPLIT_NAMES[written.lower()]


def hold_out(rows: Sequence[tuple[str, ...]], share: float, seed: int = 0) -> list[bool | None]:
    """For each row's videos: True if held out, False if kept, None if they fall on both sides.

    A video's own hash decides its side, so it stays there when rows are added or reordered. That
    yields only where the held share would stray by over half, which small datasets risk.
    """
    rows_of: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        for video in set(row):
            rows_of[video].append(index)
    draws = {video: _draw(video, seed) for video in rows_of}
    groups = sorted(_linked_groups(rows, rows_of), key=lambda group: draws[min(group)])
    sizes = [len({index for video in group for index in rows_of[video]}) for group in groups]

    target = share * len(rows)
    held: set[str] = set()
    held_rows = 0
    for group, size in zip(groups, sizes, strict=True):
        wanted = draws[min(group)] < share or held_rows < target / 2
        if wanted and held_rows + size <= target * 1.5:
            held |= group
            held_rows += size
    if held_rows < target / 2 and groups:
        free = [(size, i) for i, size in enumerate(sizes) if not groups[i] <= held]
        if len(free) > 1 and min(free)[0] + held_rows <= len(rows) / 2:
            held |= groups[min(free)[1]]
        else:
            held |= _cut(groups[max(free)[1]], rows, rows_of, draws, share)
    sides = [{video in held for video in row} for row in rows]
    return [side.pop() if len(side) == 1 else None for side in sides]


def _draw(video: str, seed: int) -> float:
    digest = digest_bytes(f"{seed} {video}".encode(errors="backslashreplace"))
    return int(digest, 16) / (1 << 4 * DIGEST_LENGTH)


def _linked_groups(
    rows: Sequence[tuple[str, ...]], rows_of: dict[str, list[int]]
) -> list[set[str]]:
    """Videos that pairs connect, directly or through others."""
    groups: list[set[str]] = []
    seen: set[str] = set()
    for start in rows_of:
        if start in seen:
            continue
        group, waiting = {start}, [start]
        while waiting:
            partners = {video for index in rows_of[waiting.pop()] for video in rows[index]} - group
            group |= partners
            waiting += partners
        seen |= group
        groups.append(group)
    return groups


def _cut(
    group: set[str],
    rows: Sequence[tuple[str, ...]],
    rows_of: dict[str, list[int]],
    draws: dict[str, float],
    share: float,
) -> set[str]:
    """Part of a connected group. It grows by the most tightly linked video, to lose few rows."""
    untouched = {index for video in group for index in rows_of[video]}
    held: set[str] = set()
    held_rows = 0
    links: dict[str, int] = defaultdict(int)
    start = min(group, key=draws.__getitem__)
    frontier = [(0.0, draws[start], start)]
    while frontier and held_rows < share * (held_rows + len(untouched)):
        video = heapq.heappop(frontier)[2]
        if video in held:
            continue
        held.add(video)
        for index in rows_of[video]:
            untouched.discard(index)
            partners = set(rows[index]) - held
            held_rows += not partners
            for partner in partners:
                links[partner] += 1
                tightness = links[partner] / len(rows_of[partner])
                heapq.heappush(frontier, (-tightness, draws[partner], partner))
    return held if untouched else set()
