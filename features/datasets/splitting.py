"""Splits questions so that no content and no group is on both sides, and names splits."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.documents import loose, whole_number
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import DIGEST_LENGTH, digest_bytes
from reelcache.features.common.media_files import names, without_extension
from reelcache.features.keys import Digests
from reelcache.features.tables.answers import read_labels
from reelcache.features.tables.files import TABLE_SUFFIXES
from reelcache.features.tables.table import Table

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # of Hugging Face's folders
_RECORDING = re.compile(r"(?:^|/)(v_[A-Za-z]+_g\d\d)_c\d\d(?:\.\w+)?$")  # UCF101
_VAL_SHARE = 0.2


def split_in_name(path: Path) -> str | None:
    """The split that a name such as nextqa_val.csv or bert_ft_val.h5 gives away."""
    words = re.findall("[a-z]+", path.stem.lower())
    named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return named.pop() if len(named) == 1 else None


def split_files(folder: Path) -> list[Path]:
    """A folder's train.csv, val.csv and test.csv, or those in another format of tables."""
    named = [name for name in names(folder) if name.lower().startswith(tuple(SPLIT_NAMES))]
    for suffix in TABLE_SUFFIXES:
        wanted = [stem + suffix for stem in SPLIT_NAMES]
        if found := [name for name in named if _unsharded(name) in wanted]:
            found.sort(key=lambda name: (name.lower().startswith("test"), name.lower()))
            return [folder / name for name in found]
    return []


def file_split_of(path: Path) -> str | None:
    """The split of val.csv, or of a file such as train_qa.json that lies beside val_qa.json.

    Alone, train.csv or test_run.csv may well be all that its owner has, and is split as any file.
    """
    split = split_in_name(path)
    if split is None:
        return folder_split(path.parent, is_dataset=path.name in METADATA) or None
    if split != "train" and _unsharded(path.stem) in SPLIT_NAMES:
        return split
    siblings = (name for name in names(path.parent) if _unsplit(name) == _unsplit(path.name))
    return split if any(split_in_name(Path(name)) != split for name in siblings) else None


def folder_split(folder: Path, is_dataset: bool = False) -> str:
    """That of a folder such as val/ beside train/. Alone, `test` may be someone's trial."""
    split = SPLIT_NAMES.get(folder.name.lower(), "")
    if not split or (is_dataset and split != "train"):
        return split
    beside = {SPLIT_NAMES.get(name.lower(), split) for name in names(folder.parent)}
    return split if len(beside) > 1 else ""


def recording_of(path: str) -> str:
    """The group of a clip whose name says what it was cut from."""
    return found[1] if (found := _RECORDING.search(path)) else ""


def _unsplit(name: str) -> str:
    return re.sub(
        "[a-z]+", lambda word: "*" if word[0] in SPLIT_NAMES else word[0], _unsharded(name)
    )


def _unsharded(name: str) -> str:
    """In lower case, without the numbers of Hugging Face's train-00000-of-00002.parquet."""
    return re.sub(r"-\d{5}-of-\d{5}(-[0-9a-f]{16})?", "", name.lower())


def parse_split(option: str | None) -> tuple[str, dict[str, str | None]]:
    """`--split`: one for every row, or what split cells mean. None leaves their rows out."""

    def named(word: str) -> str:
        if word.strip().lower() not in SPLIT_NAMES:
            raise UsageError(
                f"--split takes train, val or test, or what a split column's cells mean, as in "
                f"1=train,2=test,0= (which leaves the rows with 0 out). It got {option!r}."
            )
        return SPLIT_NAMES[word.strip().lower()]

    if option is None or "=" not in option:
        return "" if option is None else named(option), {}
    pairs = (pair.partition("=") for pair in option.split(","))
    return "", {a.strip().lower(): named(b) if b or not sign else None for a, sign, b in pairs}


def given_splits(table: Table, file_split: str | None, option: str | None) -> list[str | None]:
    """Each record's split: None to leave it out, and empty if `with_splits` is to make it."""
    stated, meanings = parse_split(option)
    if "split" not in table.columns:
        if meanings:
            raise UsageError(f"--split {option} needs a column. Give --column split=HEADING.")
        return [stated or file_split or ""] * len(table.records)
    known = SPLIT_NAMES | meanings
    words = [word.lower() for word in read_labels(table, "split")]
    for record, word in zip(table.records, words, strict=True):
        if word not in known:
            raise table.error(
                record,
                f"its split is {record.cells['split']!r}. Write train, val or test, or say what "
                f"it means, as in --split {word}=test.",
            )
    return [known[word] for word in words]


def with_stated_split(annotations: Annotations, option: str | None) -> Annotations:
    """Every row in the one split that `--split` names, if it does."""
    if not (split := parse_split(option)[0]):
        return annotations
    rows = list(annotations.questions.values()) or annotations.unlisted()
    if other := next((row for row in rows if row.split not in ("", split)), None):
        raise UsageError(
            f"--split {option} contradicts the source, which puts {other.id} in {other.split}. "
            "Leave out --split, or leave out a split column with --column split="
        )
    return replace(annotations, questions={row.id: row._replace(split=split) for row in rows})


def video_identity(item: Media, files: Mapping[str, str]) -> str:
    """What is equal for the same video: for copies of a file, and for its boxes and segments.

    `files` are its digests by role. Without any, its name tells: `clip` may well be `Clip.mp4`.
    """
    return (
        files.get("video")
        or min(files.values(), default="")
        or loose(without_extension(item.path or item.id))
    )


def split_groups(
    question: Question, media: Mapping[str, Media], digests: Digests
) -> tuple[str, ...]:
    """Questions belong on one side of a split if they share one of these: a group, or a video."""
    videos = tuple(video_identity(media[id], digests.get(id) or {}) for id in question.media)
    if not question.group:
        return videos
    number = whole_number(question.group)  # `Ann` is `ann`, and 12.0 is 12
    # The space sorts it first, so that it is the one which `hold_out` draws.
    return f" group {loose(question.group) if number is None else number}", *videos


def stated_splits(questions: Collection[Question]) -> list[str]:
    """Tables whose names tell them apart, as x_train.csv and x_val_v2.csv, have those splits."""
    named = {name: split_in_name(Path(name)) or "" for name in {q.origin for q in questions}}
    splits = [question.split or named[question.origin] for question in questions]
    return splits if len(set(splits) - {""}) > 1 else [question.split for question in questions]


def with_splits(annotations: Annotations, digests: Digests, as_in_0_2: bool = False) -> Annotations:
    """Give train or val to each question without a split. Leaves out pairs that fit neither.

    No val is made beside one that is stated, except `as_in_0_2` for the runs of that time.
    """
    questions = list(annotations.questions.values())
    if all(question.split for question in questions):
        return annotations
    rows = [split_groups(question, annotations.media, digests) for question in questions]
    splits = [question.split for question in questions] if as_in_0_2 else stated_splits(questions)
    has_val = "val" in splits and not as_in_0_2
    # What belongs with questions that have a split follows them.
    rows_of = _rows_of(rows)
    for group in _linked_groups(rows, rows_of) if any(splits) else ():
        members = {index for video in group for index in rows_of[video]}
        given = {splits[index] for index in members} - {""}
        for index in members:
            splits[index] = splits[index] or min(given & {"train"} or given, default="")
    free = [index for index, split in enumerate(splits) if not split]
    sides = [False] * len(free) if has_val else hold_out([rows[i] for i in free], _VAL_SHARE)
    for index, side in zip(free, sides, strict=True):
        splits[index] = {True: "val", False: "train", None: ""}[side]
    placed = {q.id: q._replace(split=s) for q, s in zip(questions, splits, strict=True) if s}
    return replace(annotations, questions=placed)


def split_notes(annotations: Annotations, digests: Digests) -> list[str]:
    """What the user should hear of the splits of annotations as they were read."""
    notes, placed = [], with_splits(annotations, digests).questions
    questions = annotations.questions.values()
    stated = stated_splits(questions)
    free = [question for question, split in zip(questions, stated, strict=True) if not split]
    if free and "val" in stated:
        notes.append(f"The dataset states its val, so {len(free):,} rows without a split train.")
    elif free:
        counts = Counter(placed[q.id].split if q.id in placed else "" for q in free)
        notes.append(
            "The source names no splits, so it is split by video: "
            f"{counts['train']:,} rows to train and {counts['val']:,} to val."
        )
        if counts[""]:
            notes[0] += f" {counts['']:,} more link the two sides, and are left out."
        elif not counts["val"]:
            notes[0] += " Its rows share too many videos or groups to hold any out."
        elif not any(stated):
            notes[0] += " Cross-validation, the probe's default on few rows, uses them all instead."
        if (named_as := split_in_name(Path(free[0].origin))) in ("val", "test"):
            notes[0] += f" If all of {free[0].origin} is {named_as}, give --split {named_as}."
    splits_of, shown = defaultdict(set), {}
    for question in {(q.media, q.group, q.split): q for q in placed.values()}.values():
        named = [f"group {question.group}"] * bool(question.group) + list(question.media)
        groups = split_groups(question, annotations.media, digests)
        for group, name in zip(groups, named, strict=True):
            splits_of[group].add(question.split)
            shown[group] = name
    if shared := [shown[group] for group, splits in splits_of.items() if len(splits) > 1]:
        notes.append(
            f"Videos or groups in two splits, which flatters scores ({len(shared):,}): "
            f"{some(shared)}."
        )
    return notes


def hold_out(rows: Sequence[tuple[str, ...]], share: float, seed: int = 0) -> list[bool | None]:
    """For each row's `split_groups`: True if held out, False if kept, None if both.

    A video's or group's own hash decides its side, so it stays there when rows are added or
    reordered. That yields only where the held share would stray by over half, as in small datasets.
    """
    rows_of = _rows_of(rows)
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


def _rows_of(rows: Sequence[tuple[str, ...]]) -> dict[str, list[int]]:
    rows_of = defaultdict(list)
    for index, row in enumerate(rows):
        for video in set(row):
            rows_of[video].append(index)
    return rows_of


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
    ties: dict[str, int] = defaultdict(int)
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
                ties[partner] += 1
                tightness = ties[partner] / len(rows_of[partner])
                heapq.heappush(frontier, (-tightness, draws[partner], partner))
    return held if untouched else set()
